// Expects RULE to name one of the functions below, and HISTORIES to count what it keeps. Each
// updates an element's histories, and gives what to take from its weight.

// A block's piece of a span. The flat buffers may be longer than any blob, hence the 64 bits.
struct Piece {
    long long start, stop;
    float rate_multiplier, decay;
};

// A running mean. The host works out `fresh`, since 1 - kept loses most of its digits in float32.
struct Mean {
    float kept, fresh;

    __device__ float add(float& mean, float value) const {
        return mean = kept * mean + fresh * value;
    }
};

struct Settings {
    float rate, correction, delta;
    Mean first, second;
};

#define UPDATE_RULE(name) \
    __device__ inline float name(const Settings& s, float g, float* history, float* second_history)

UPDATE_RULE(sgd) { return *history = s.first.kept * *history + s.rate * g; }

UPDATE_RULE(nesterov) {
    *history = s.first.kept * *history + s.rate * g;
    return s.first.kept * *history + s.rate * g;
}

UPDATE_RULE(adagrad) {
    *history += g * g;
    return s.rate * g / (sqrtf(*history) + s.delta);
}

UPDATE_RULE(rmsprop) { return s.rate * g / (sqrtf(s.first.add(*history, g * g)) + s.delta); }

UPDATE_RULE(adadelta) {
    float move = g * sqrtf((*second_history + s.delta) / (s.first.add(*history, g * g) + s.delta));
    s.first.add(*second_history, move * move);
    return s.rate * move;
}

UPDATE_RULE(adam) {
    float mean = s.first.add(*history, g), square = s.second.add(*second_history, g * g);
    return s.rate * s.correction * mean / (sqrtf(square) + s.delta);
}

// Where a piece starts in each of the flat buffers.
struct Buffers {
    float *weights, *history, *second_history, *gradient;
};

struct Penalty {
    float decay;
    int l1, decoupled;
};

// Updates pack number `place`.
template <int N>
__device__ inline void update(Buffers at, unsigned place, const Settings& settings, float scale,
                              Penalty penalty, int leaves_update) {
    auto weights = load<N>(at.weights, place), gradient = load<N>(at.gradient, place);
    auto history = load<N>(at.history, place);
    auto second_history = HISTORIES > 1 ? load<N>(at.second_history, place) : history;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        float weight = weights[i], g = scale * gradient[i];
        if (penalty.decay != 0) {
            float term = penalty.decay * (penalty.l1 ? (weight > 0) - (weight < 0) : weight);
            if (penalty.decoupled) {
                weight -= settings.rate * term;
            } else {
                g += term;
            }
        }
        gradient.values[i] = RULE(settings, g, history.values + i, second_history.values + i);
        weights.values[i] = weight - gradient.values[i];
    }
    store(at.weights, place, weights.values);
    if (leaves_update) store(at.gradient, place, gradient.values);
    store(at.history, place, history.values);
    if (HISTORIES > 1) store(at.second_history, place, second_history.values);
}

KERNEL update_weights(float* weights, float* gradient, float* history, float* second_history,
                      const float* schedule, const float* scale, const float* halt,
                      const Piece* pieces, float kept, float fresh, float second_kept,
                      float second_fresh, int l1, int decoupled, int leaves_update, int aligned) {
    if (*halt != 0) return;
    Piece piece = pieces[blockIdx.x];
    Settings settings = {schedule[0] * piece.rate_multiplier, schedule[1], schedule[2],
                         {kept, fresh}, {second_kept, second_fresh}};
    Buffers at = {weights + piece.start, history + piece.start, second_history + piece.start,
                  gradient + piece.start};
    Penalty penalty = {piece.decay, l1, decoupled};
    float gradient_scale = *scale;
    unsigned count = piece.stop - piece.start;
    unsigned packs = aligned && piece.start % 4 == 0 ? count / 4 : 0;
    for (unsigned place = threadIdx.x; place < packs; place += THREADS) {
        update<4>(at, place, settings, gradient_scale, penalty, leaves_update);
    }
    for (unsigned place = 4 * packs + threadIdx.x; place < count; place += THREADS) {
        update<1>(at, place, settings, gradient_scale, penalty, leaves_update);
    }
}
