// How numbers are stored, and the functions of expressions. All arithmetic is in float32.

// Two numbers as bfloat16, each rounded to the nearest, and in a tie to the even one.
__device__ inline unsigned narrowed(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    auto half = [](float value) {
        unsigned bits = __float_as_int(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return half(low) | half(high) << 16;
#endif
}

// The upper half of a float32.
struct bfloat16 {
    unsigned short bits;

    bfloat16() = default;
    __device__ bfloat16(float value) : bits(narrowed(value, 0)) {}
    __device__ operator float() const { return __int_as_float(unsigned(bits) << 16); }
};

// What a number would be after a trip through bfloat16.
__device__ inline float rounded(float value) { return __int_as_float(narrowed(0, value)); }

// N neighbours in memory, which move in accesses of up to 16 bytes. N is a power of two.
template <typename T, int N, bool PAIRED = sizeof(T) == 2 && (N > 1)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T values[N];

    __device__ float operator[](int i) const { return values[i]; }

    __device__ static Pack of(const float (&numbers)[N]) {
        Pack pack;
#pragma unroll
        for (int i = 0; i < N; ++i) pack.values[i] = numbers[i];
        return pack;
    }
};

// Two bfloat16 numbers share a register, and one instruction rounds both.
template <typename T, int N>
struct alignas(2 * N) Pack<T, N, true> {
    unsigned words[N / 2];

    __device__ float operator[](int i) const {
        return __int_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }

    __device__ static Pack of(const float (&numbers)[N]) {
        Pack pack;
#pragma unroll
        for (int i = 0; i < N; i += 2) pack.words[i / 2] = narrowed(numbers[i], numbers[i + 1]);
        return pack;
    }
};

using byte = unsigned char;

// Four bytes share a register.
template <int N>
struct alignas(N) Bytes {
    unsigned words[N / 4];
};
template <>
struct Bytes<2> {
    unsigned short words[1];
};
template <>
struct Bytes<1> {
    byte words[1];
};

template <int N>
struct Pack<byte, N, false> : Bytes<N> {
    __device__ float operator[](int i) const { return this->words[i / 4] >> i % 4 * 8 & 0xff; }

    __device__ static Pack of(const float (&numbers)[N]) {
        Pack pack = {};
#pragma unroll
        for (int i = 0; i < N; ++i) pack.words[i / 4] |= unsigned(numbers[i]) << i % 4 * 8;
        return pack;
    }
};

// `place` counts packs.
template <int N, typename T>
__device__ inline Pack<T, N> load(const T* numbers, unsigned place) {
    return reinterpret_cast<const Pack<T, N>*>(numbers)[place];
}

template <int N, typename T>
__device__ inline void store(T* numbers, unsigned place, const float (&values)[N]) {
    reinterpret_cast<Pack<T, N>*>(numbers)[place] = Pack<T, N>::of(values);
}

// Up to 8 neighbouring bits. They are shifted only when used, so that nothing waits for the read.
struct Bits {
    unsigned word, first;

    __device__ float operator[](int i) const { return word >> first & 1 << i ? 1.f : 0.f; }
};

template <int N>
__device__ inline Bits load_bits(const byte* bytes, unsigned place) {
    return {bytes[place / (8 / N)], place % (8 / N) * N};
}

// Only whole bytes, since two threads cannot write to one.
__device__ inline void store_bits(byte* bytes, unsigned place, const float (&values)[8]) {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) word |= unsigned(values[i] != 0) << i;
    bytes[place] = word;
}

// One for each member of expressions.Function, as NumPy defines it.
namespace function {
__device__ inline float add(float a, float b) { return a + b; }
__device__ inline float subtract(float a, float b) { return a - b; }
__device__ inline float multiply(float a, float b) { return a * b; }
__device__ inline float divide(float a, float b) { return a / b; }
__device__ inline float power(float a, float b) { return powf(a, b); }
// Unlike fmaxf and fminf, these pass a NaN on.
__device__ inline float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}
__device__ inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
__device__ inline float negative(float a) { return -a; }
__device__ inline float absolute(float a) { return fabsf(a); }
__device__ inline float exp(float a) { return expf(a); }
__device__ inline float expm1(float a) { return expm1f(a); }
__device__ inline float log(float a) { return logf(a); }
__device__ inline float log1p(float a) { return log1pf(a); }
__device__ inline float sqrt(float a) { return sqrtf(a); }
__device__ inline float tanh(float a) { return tanhf(a); }
__device__ inline float erf(float a) { return erff(a); }
__device__ inline float sin(float a) { return sinf(a); }
__device__ inline float cos(float a) { return cosf(a); }
__device__ inline float trunc(float a) { return truncf(a); }
__device__ inline float floor(float a) { return floorf(a); }
__device__ inline float greater(float a, float b) { return a > b; }
__device__ inline float greater_equal(float a, float b) { return a >= b; }
__device__ inline float equal(float a, float b) { return a == b; }
__device__ inline float not_equal(float a, float b) { return a != b; }
__device__ inline float isfinite(float a) { return ::isfinite(a); }
__device__ inline float where(float test, float a, float b) { return test != 0 ? a : b; }
}  // namespace function
