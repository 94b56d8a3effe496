// Philox4x64-10 (Salmon and others, 2011), as numpy.random.Philox runs it.

using Word = unsigned long long;

struct Block {
    Word a, b, c, d;
};

__device__ inline Block philox(Block x, Word key0, Word key1) {
    const Word multiplier0 = 0xD2E7470EE14C6C93, multiplier1 = 0xCA5A826395121157;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        x = {__umul64hi(multiplier1, x.c) ^ x.b ^ key0, multiplier1 * x.c,
             __umul64hi(multiplier0, x.a) ^ x.d ^ key1, multiplier0 * x.a};
        key0 += 0x9E3779B97F4A7C15;
        key1 += 0xBB67AE8584CAA73B;
    }
    return x;
}

__device__ inline float unit(unsigned bits) { return (bits >> 8) * (1.0f / (1 << 24)); }

// A thread makes eight numbers. `key` holds the seed, the step and the shard. If the shards are
// `joined`, each skips the numbers of those before it, and so may begin within a thread's eight.
KERNEL uniform(float* out, unsigned count, const Word* key, Word stream, unsigned joined) {
    Word before = joined ? key[2] * count : 0;
    long long first = 8LL * thread_index() - static_cast<long long>(before % 8);
    if (first >= count) return;
    // NumPy advances the counter before its first use.
    Word counter = before / 8 + thread_index() + 1;
    Block x = philox({counter, 0, joined ? 0 : key[2], key[1]}, key[0], stream);
    float v[8] = {unit(x.a), unit(x.a >> 32), unit(x.b), unit(x.b >> 32),
                  unit(x.c), unit(x.c >> 32), unit(x.d), unit(x.d >> 32)};
    bool is_whole = first >= 0 && first + 8 <= count;
    if (is_whole && reinterpret_cast<Word>(out + first) % sizeof(float4) == 0) {
        float4* vectors = reinterpret_cast<float4*>(out + first);
        vectors[0] = make_float4(v[0], v[1], v[2], v[3]);
        vectors[1] = make_float4(v[4], v[5], v[6], v[7]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (first + i >= 0 && first + i < count) out[first + i] = v[i];
    }
}

// A bit for each of a counter's eight numbers.
__device__ inline unsigned reaching(float least, Block x) {
    const Word words[4] = {x.a, x.b, x.c, x.d};
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) mask |= unsigned(unit(words[i / 2] >> i % 2 * 32) >= least) << i;
    return mask;
}

// Whether each of those numbers is at least `least`, in 1 or 8 `bits`. A thread writes eight
// answers, which in a joined draw may come from two counters.
KERNEL uniform_mask(byte* out, unsigned count, const Word* key, Word stream, unsigned joined,
                    unsigned bits, float least) {
    unsigned first = 8 * thread_index();
    if (first >= count) return;
    Word before = joined ? key[2] * count : 0;
    Block counter = {before / 8 + thread_index() + 1, 0, joined ? 0 : key[2], key[1]};
    unsigned mask = reaching(least, philox(counter, key[0], stream));
    if (before % 8) {
        ++counter.a;
        mask = (mask | reaching(least, philox(counter, key[0], stream)) << 8) >> before % 8;
    }
    if (bits == 1) {
        out[thread_index()] = mask;
    } else if (first + 8 <= count) {
        float answers[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) answers[i] = mask >> i & 1;
        store(out, thread_index(), answers);
    } else {
        for (unsigned i = 0; first + i < count; ++i) out[first + i] = mask >> i & 1;
    }
}
