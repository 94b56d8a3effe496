// What lies between attention's matrix products, where cuDNN has no fused kernel. A team takes each
// row of the (samples, heads, queries, keys) scores. REAL is the type of the products' operands.
// If that is float, a result may overwrite the array that it is made from.

struct Layout {
    unsigned rows, heads, queries, keys;
    unsigned bias_strides[3];
    unsigned has_bias, causal, drops;
};

// One row's softmax. The whole block must construct it.
struct Row {
    const float *scores, *bias;
    const byte* kept;
    float scale, gain, largest, share;
    unsigned start, first, seen;

    __device__ Row(const float* all_scores, const float* all_bias, const byte* all_kept,
                   float scale, float gain, const Layout& layout, ThreadTeams teams)
        : scale(scale), gain(gain) {
        unsigned row = teams.result(), query = row % layout.queries, head = row / layout.queries;
        start = row * layout.keys;
        // A spare team has no keys, but still meets the block's barriers.
        first = row < layout.rows ? teams.member() : layout.keys;
        seen = layout.causal && query < layout.keys ? query + 1 : layout.keys;
        scores = all_scores + start;
        kept = layout.drops ? all_kept + start : nullptr;
        unsigned offset = head / layout.heads * layout.bias_strides[0] +
                          head % layout.heads * layout.bias_strides[1] +
                          query * layout.bias_strides[2];
        bias = layout.has_bias ? all_bias + offset : nullptr;

        const float lowest = -__int_as_float(0x7f800000);
        largest = lowest;
        for (unsigned key = first; key < seen; key += teams.size) {
            largest = fmaxf(largest, score(key));
        }
        largest = teams.reduce(largest, [](float a, float b) { return fmaxf(a, b); });
        if (largest == lowest) largest = 0;

        float total = 0;
        for (unsigned key = first; key < seen; key += teams.size) {
            total += expf(score(key) - largest);
        }
        total = teams.sum(total);
        share = total == 0 ? 0 : 1 / total;
    }

    __device__ float score(unsigned key) const {
        return fmaf(scores[key], scale, bias ? bias[key] : 0.0f);
    }

    __device__ float weight(unsigned key) const {
        return key < seen ? expf(score(key) - largest) * share : 0;
    }

    __device__ float dropout(unsigned key) const { return !kept || kept[key] ? gain : 0; }
};

KERNEL attention_weights(const float* scores, const float* bias, const byte* kept, float scale,
                         float gain, Layout layout, ThreadTeams teams, REAL* weights) {
    Row row(scores, bias, kept, scale, gain, layout, teams);
    for (unsigned key = row.first; key < layout.keys; key += teams.size) {
        weights[row.start + key] = row.weight(key) * row.dropout(key);
    }
}

// Gives the weights again, and the gradient of the product of the queries and the keys.
KERNEL attention_gradients(const float* scores, const float* bias, const byte* kept, float scale,
                           float gain, Layout layout, ThreadTeams teams, REAL* weights,
                           const float* dweights, REAL* dproduct, float* dscores,
                           unsigned has_dscores) {
    Row row(scores, bias, kept, scale, gain, layout, teams);
    float overlap = 0;
    for (unsigned key = row.first; key < row.seen; key += teams.size) {
        overlap += row.weight(key) * row.dropout(key) * dweights[row.start + key];
    }
    overlap = teams.sum(overlap);
    for (unsigned key = row.first; key < layout.keys; key += teams.size) {
        unsigned at = row.start + key;
        float weight = row.weight(key), dropout = row.dropout(key);
        float gradient = weight * (dweights[at] * dropout - overlap);
        weights[at] = weight * dropout;
        dproduct[at] = gradient * scale;
        if (has_dscores) dscores[at] = gradient;
    }
}
