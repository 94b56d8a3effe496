// Maps and sums over one extent, on tensors of any strides. strided.py defines:
//   PARAMETERS              the tensors and constants, each followed by a comma
//   OPERANDS, AXES          the number of offsets, and the most axes in a Walk
//   WIDTH, TURNS            a thread takes TURNS packs at a time, each of WIDTH neighbours
//   MAPS, SUMS              how many of each there are
//   INPUTS                  the members of a structure that holds what one turn reads
//   LOAD(in, at)            reads those, given each operand's offset
//   COMPUTE(in, i, values, sums)   works out element i of the pack
//   STORE(values, at)       writes the maps' packs
// and, if there are sums:
//   LANES                   WIDTH if a pack's elements go to different results, and otherwise 1
//   LOAD_FIXED(in, at)      reads what is the same for all of a result's terms
//   START, COMBINE(a, b)    a sum's, or a maximum's
//   FINISH(totals, at)      writes one result of each sum

struct Offsets {
    int of[OPERANDS];
};

// Some axes, the fastest first, with each operand's stride along them.
struct Walk {
    unsigned count, rank;
    Divisor lengths[AXES];
    Offsets strides[AXES];

    // Unrolled, so that the structure is read from the parameters and never copied.
    __device__ Offsets advance(Offsets at, unsigned index) const {
#pragma unroll
        for (unsigned axis = 0; axis < AXES; ++axis) {
            if (axis >= rank) break;
            int position = axis + 1 == rank ? index : lengths[axis].split(index);
#pragma unroll
            for (int operand = 0; operand < OPERANDS; ++operand) {
                at.of[operand] += position * strides[axis].of[operand];
            }
        }
        return at;
    }
};

struct Inputs {
    INPUTS
};

// A thread reads for all of its turns before it writes, so that the reads overlap. The compiler
// cannot arrange that, since an output may be one of the inputs.
#define TAKE_TURNS(walk, start, first, step, sums)                                  \
    [[maybe_unused]] Inputs in[TURNS];                                              \
    Offsets at[TURNS];                                                              \
    _Pragma("unroll") for (int turn = 0; turn < TURNS; ++turn) {                    \
        if (first + turn * step >= walk.count) continue;                            \
        at[turn] = walk.advance(start, first + turn * step);                        \
        LOAD(in[turn], at[turn].of)                                                 \
    }                                                                               \
    _Pragma("unroll") for (int turn = 0; turn < TURNS; ++turn) {                    \
        if (first + turn * step >= walk.count) continue;                            \
        [[maybe_unused]] float values[MAPS + 1][WIDTH];                             \
        _Pragma("unroll") for (int i = 0; i < WIDTH; ++i) {                         \
            COMPUTE(in[turn], i, values, sums)                                      \
        }                                                                           \
        STORE(values, at[turn].of)                                                  \
    }

// `within` has each operand's stride within a pack.
#if SUMS == 0

KERNEL map(PARAMETERS Offsets within, Walk walk) {
    unsigned first = blockIdx.x * TURNS * THREADS + threadIdx.x;
    TAKE_TURNS(walk, {}, first, THREADS, none)
}

#else

// Each row of the grid sums its part of the terms, into a row of each output of its own.
// Bit k of `accumulate` says that sum k is added to its output.
KERNEL reduce(PARAMETERS Offsets within, Walk results, Walk terms, ThreadTeams teams, float divisor,
              int accumulate) {
    bool active = teams.result() < results.count;
    Offsets start = results.advance({}, active ? teams.result() : 0);
    [[maybe_unused]] Inputs fixed;
    LOAD_FIXED(fixed, start.of)
    float sums[LANES][SUMS];
#pragma unroll
    for (int k = 0; k < LANES * SUMS; ++k) sums[k / SUMS][k % SUMS] = START;
    unsigned step = gridDim.y * teams.size;
    for (unsigned term = blockIdx.y * teams.size + teams.member(); active && term < terms.count;
         term += TURNS * step) {
        TAKE_TURNS(terms, start, term, step, sums[i % LANES])
    }
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
#pragma unroll
        for (int k = 0; k < SUMS; ++k) {
            sums[lane][k] =
                teams.reduce(sums[lane][k], [](float a, float b) { return COMBINE(a, b); }) / divisor;
        }
        Offsets at = start;
#pragma unroll
        for (int operand = 0; operand < OPERANDS; ++operand) {
            at.of[operand] += blockIdx.y * results.count * LANES + lane * within.of[operand];
        }
        if (active && teams.member() == 0) {
            FINISH(sums[lane], at.of)
        }
    }
}

#endif
