// Gather and ScatterAdd on (outer, entries, inner) tensors. A thread moves WIDTH neighbours at
// once, and `packs` counts those along the inner axis. There are `picks` indices.

// The entry that an index names, or `entries` if there is none.
__device__ inline unsigned entry_of(float index, unsigned entries) {
    return index > -1 && index < entries ? unsigned(int(index)) : entries;
}

// A thread for each pack of y.
KERNEL gather(const float* __restrict__ x, const float* __restrict__ indices, float* __restrict__ y,
              unsigned count, Divisor picks, Divisor packs, unsigned entries) {
    unsigned place = thread_index(), outer = place;
    if (place >= count) return;
    unsigned column = packs.split(outer), entry = entry_of(indices[picks.split(outer)], entries);
    Pack<float, WIDTH> pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pack.values[i] = __int_as_float(0x7fffffff);
    if (entry < entries) pack = load<WIDTH>(x, (outer * entries + entry) * packs.value + column);
    store(y, place, pack.values);
}

// ScatterAdd sorts the picks by their entries, and then adds up each run. The sort is by digits,
// lowest first, with a thread of each block for each digit. It is stable, so every sum has one order.

struct alignas(8) Pick {
    unsigned entry, row;
};

// One pass of the sort. Each block has a tile of `rounds` * THREADS picks. The first pass, whose
// `unit` is 1, reads the indices, and each other reads what the last has sorted.
struct SortPass {
    unsigned picks, entries, rounds, unit;

    __device__ unsigned place(unsigned round) const {
        return (blockIdx.x * rounds + round) * THREADS + threadIdx.x;
    }

    __device__ Pick read(const float* indices, const Pick* sorted, unsigned place) const {
        return unit == 1 ? Pick{entry_of(indices[place], entries), place} : sorted[place];
    }

    __device__ unsigned digit(Pick pick) const { return pick.entry / unit % THREADS; }
};

// `counts` gets a row for each tile. Integers add up to the same in any order.
KERNEL count_digits(const float* __restrict__ indices, const Pick* __restrict__ sorted,
                    unsigned* __restrict__ counts, SortPass pass) {
    __shared__ unsigned found[THREADS];
    found[threadIdx.x] = 0;
    __syncthreads();
    for (unsigned round = 0; round < pass.rounds && pass.place(round) < pass.picks; ++round) {
        atomicAdd(&found[pass.digit(pass.read(indices, sorted, pass.place(round)))], 1u);
    }
    __syncthreads();
    counts[thread_index()] = found[threadIdx.x];
}

// One block works out where each tile's picks of each digit start.
KERNEL place_digits(const unsigned* __restrict__ counts, unsigned* __restrict__ starts,
                    unsigned tiles) {
    __shared__ unsigned totals[THREADS];
    unsigned self = threadIdx.x, total = 0, start = 0;
#pragma unroll 8
    for (unsigned tile = 0; tile < tiles; ++tile) total += counts[tile * THREADS + self];
    totals[self] = total;
    __syncthreads();
    for (unsigned lower = 0; lower < self; ++lower) start += totals[lower];
#pragma unroll 8
    for (unsigned tile = 0; tile < tiles; ++tile) {
        starts[tile * THREADS + self] = start;
        start += counts[tile * THREADS + self];
    }
}

KERNEL sort_by_digit(const float* __restrict__ indices, const Pick* __restrict__ sorted,
                     const unsigned* __restrict__ starts, Pick* __restrict__ out, SortPass pass) {
    __shared__ unsigned digits[THREADS], places[THREADS];
    // `next` is where this tile's next pick goes, of those that have this thread's digit.
    unsigned self = threadIdx.x, next = starts[thread_index()];
    for (unsigned round = 0; round < pass.rounds; ++round) {
        bool is_inside = pass.place(round) < pass.picks;
        Pick pick = is_inside ? pass.read(indices, sorted, pass.place(round)) : Pick{};
        digits[self] = is_inside ? pass.digit(pick) : THREADS;
        __syncthreads();
#pragma unroll 8
        for (unsigned i = 0; i < THREADS; ++i) {
            if (digits[i] == self) places[i] = next++;
        }
        __syncthreads();
        if (is_inside) out[places[self]] = pick;
    }
}

// A thread takes one pack of each row in a chunk of CHUNK sorted picks, however common an entry is.
// It adds to y the runs that begin in its chunk, which no other thread of the launch does. What it
// has of a run that began earlier is its row of `rest`, and `rest_picks` says whose that is. Those
// are sorted too, and the next launch takes them as its x.
KERNEL add_runs(const float* __restrict__ x, const Pick* __restrict__ sorted, float* __restrict__ y,
                float* __restrict__ rest, Pick* __restrict__ rest_picks, unsigned count,
                Divisor chunks, Divisor packs, unsigned picks, unsigned entries) {
    unsigned place = thread_index(), outer = place;
    if (place >= count) return;
    unsigned column = packs.split(outer), chunk = chunks.split(outer);
    unsigned at = chunk * CHUNK, stop = min(at + CHUNK, picks);
    bool goes_on = at > 0 && sorted[at - 1].entry == sorted[at].entry;
    if (outer == 0 && column == 0) rest_picks[chunk] = {goes_on ? sorted[at].entry : entries, chunk};
    while (at < stop) {
        unsigned entry = sorted[at].entry;
        if (entry == entries) {
            ++at, goes_on = false;
            continue;
        }
        float sums[WIDTH] = {};
        for (; at < stop && sorted[at].entry == entry; ++at) {
            auto pack = load<WIDTH>(x, (outer * picks + sorted[at].row) * packs.value + column);
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) sums[i] += pack[i];
        }
        if (goes_on) {
            store(rest, place, sums);
            goes_on = false;
        } else {
            unsigned target = (outer * entries + entry) * packs.value + column;
            auto before = load<WIDTH>(y, target);
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) sums[i] += before[i];
            store(y, target, sums);
        }
    }
}
