// Maps and sums that work row by row. A team of neighbouring threads takes a row. rows.py defines:
//   WIDTH       the neighbours that a thread reads or writes at once: a pack
//   TURNS       the packs of each tensor that a thread holds at once
//   LONG        whether a row has more than that. If not, it stays in registers throughout.
//   PARAMETERS  the tensors and constants, each followed by a comma
//   ROW         the statements for one row, which use the three loops below
//   SUMS        the number of sums down the columns, which `sums` gathers. A LONG row has none.
//   FINISH      writes the `totals` of `column`

#define UNROLLED _Pragma("unroll")

#if LONG
#define EACH_ROUND for (unsigned base = member; base < limit; base += team * TURNS)
#else
#define EACH_ROUND if ([[maybe_unused]] unsigned base = member; true)
#endif

#define EACH_PACK \
    UNROLLED for (unsigned turn = 0; turn < TURNS; ++turn) \
        if (unsigned place = base + turn * team; place < limit)

#define EACH_ELEMENT UNROLLED for (int i = 0; i < WIDTH; ++i)

// Combines a team's values in a fixed order, for all its members. The whole block must call it.
template <float (*COMBINE)(float, float)>
__device__ inline float across(unsigned team, float value) {
    constexpr unsigned WARP = 32;
    for (unsigned distance = (team < WARP ? team : WARP) / 2; distance > 0; distance /= 2) {
        value = COMBINE(value, __shfl_xor_sync(~0u, value, distance));
    }
    if (team <= WARP) return value;
    __shared__ float warps[THREADS / WARP];
    __syncthreads();  // Others may still be reading the last call's.
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    unsigned first = (threadIdx.x & ~(team - 1)) / WARP;
    value = warps[first];
    for (unsigned next = 1; next < team / WARP; ++next) value = COMBINE(value, warps[first + next]);
    return value;
}

// `team` is a power of two. Each block leaves its own sums in `partial`.
KERNEL row_loop(PARAMETERS float* partial, unsigned rows, unsigned packs, unsigned team) {
    unsigned member = threadIdx.x % team, teams = THREADS / team;
    [[maybe_unused]] float sums[SUMS + !SUMS][TURNS][WIDTH] = {};
    for (unsigned first = blockIdx.x * teams; first < rows; first += gridDim.x * teams) {
        // A spare team has no packs, but still meets the block's barriers.
        unsigned own = first + threadIdx.x / team, row = own < rows ? own : rows - 1;
        unsigned limit = own < rows ? packs : 0;
        [[maybe_unused]] unsigned start = row * packs;
        [[maybe_unused]] bool leads = own < rows && member == 0;
        ROW
    }
#if SUMS
    ThreadTeams down = {teams, false};
    UNROLLED for (int sum = 0; sum < SUMS; ++sum) {
        UNROLLED for (unsigned turn = 0; turn < TURNS; ++turn) {
            EACH_ELEMENT sums[sum][turn][i] = down.sum(sums[sum][turn][i]);
            unsigned place = member + turn * team;
            if (threadIdx.x < team && place < packs) {
                store(partial, (blockIdx.x * SUMS + sum) * packs + place, sums[sum][turn]);
            }
        }
    }
#endif
}

#if SUMS

KERNEL add_columns(PARAMETERS float* partial, unsigned parts, unsigned length, ThreadTeams teams) {
    unsigned column = teams.result();
    float totals[SUMS] = {};
    for (unsigned part = teams.member(); part < parts && column < length; part += teams.size) {
        UNROLLED for (int sum = 0; sum < SUMS; ++sum) {
            totals[sum] += partial[(part * SUMS + sum) * length + column];
        }
    }
    UNROLLED for (int sum = 0; sum < SUMS; ++sum) totals[sum] = teams.sum(totals[sum]);
    if (column < length && teams.member() == 0) {
        FINISH
    }
}

#endif
