// TopK on (outer, entries, inner) tensors.

// A team for each of the outer * inner rows. Each turn finds the best that ranks below the last.
KERNEL top_k(const float* __restrict__ x, float* __restrict__ values, float* __restrict__ indices,
             unsigned rows, unsigned entries, unsigned inner, unsigned turns, ThreadTeams teams) {
    const float infinity = __int_as_float(0x7f800000);
    unsigned row = teams.result(), outer = row / inner, column = row % inner;
    unsigned start = outer * entries * inner + column;
    // A spare team has no entries, but still meets the block's barriers.
    unsigned first = row < rows ? teams.member() : entries;
    float last_key = infinity;
    int last_entry = entries;
    for (unsigned turn = 0; turn < turns; ++turn) {
        float best_key = -infinity;
        int best_entry = -1;
        for (unsigned entry = first; entry < entries; entry += teams.size) {
            float key = fminf(x[start + entry * inner], infinity);
            bool is_left = key < last_key || (key == last_key && int(entry) < last_entry);
            if (is_left && key >= best_key) best_key = key, best_entry = entry;
        }
        last_key = teams.reduce(best_key, [](float a, float b) { return fmaxf(a, b); });
        // An entry's number travels as a float's bits, which hold more whole numbers than its value.
        float bits = __int_as_float(best_key == last_key ? best_entry : -1);
        last_entry = __float_as_int(teams.reduce(bits, [](float a, float b) {
            return __int_as_float(max(__float_as_int(a), __float_as_int(b)));
        }));
        if (first == 0) {
            unsigned place = (outer * turns + turn) * inner + column;
            values[place] = x[start + last_entry * inner];
            indices[place] = last_entry;
        }
    }
}
