// Finds the races in a kernel that is built with -fsanitize=thread, whatever order it is run in.
// g++ reports each read and write here. Two uses of one byte, of which one is a write, need
//   within a block:  a barrier between them;
//   between blocks:  a fence and then an atomic after the first, and an atomic on the same address
//                    and then a fence before the second. A volatile read needs no fence of its own.

extern "C" {
unsigned long long emulated_accesses;
}

namespace {

struct Byte {
    Moment write, reads[2];
};

struct Watched {
    Range range;
    bool is_shared;
    Byte* bytes;
};

// An atomic, or with no address a fence.
struct Signal {
    Moment moment;
    const void* address;
    Signal* next;
};

struct Signals {
    Signal *fences, *atomics;
};

Watched* watched;
unsigned watched_count, block_count;
Signals* signals_of_block;

// For two moments of one block.
bool precedes(const Moment& a, const Moment& b) {
    if (a.thread == b.thread) return a.time <= b.time;
    bool same_warp = a.thread / WARP == b.thread / WARP;
    return a.block_barriers < b.block_barriers || (same_warp && a.warp_barriers < b.warp_barriers);
}

bool is_fenced(const Moment& from, const Moment& to) {
    for (Signal* fence = signals_of_block[from.block].fences; fence; fence = fence->next) {
        if (precedes(from, fence->moment) && precedes(fence->moment, to)) return true;
    }
    return false;
}

// Why the running thread may not see what another block did at `then`, if there is a reason.
const char* gap_between_blocks(const Moment& then, bool is_volatile) {
    const char* gap = "no atomic orders their blocks";
    for (Signal* sent = signals_of_block[then.block].atomics; sent; sent = sent->next) {
        for (Signal* seen = signals_of_block[now.block].atomics; seen; seen = seen->next) {
            if (sent->address != seen->address || !precedes(seen->moment, now)) continue;
            if (!precedes(then, sent->moment)) {
                gap = "no barrier puts the first before its block's atomic";
            } else if (!is_fenced(then, sent->moment)) {
                gap = "no fence comes between the first and its block's atomic";
            } else if (!is_volatile && !is_fenced(seen->moment, now)) {
                gap = "no fence comes between the second block's atomic and the second";
            } else {
                return nullptr;
            }
        }
    }
    return gap;
}

void require_order(const Moment& then, const Watched& memory, const char* uses, bool is_volatile) {
    const char* gap = nullptr;
    if (then.block == now.block) {
        if (!precedes(then, now)) gap = "no barrier comes between them";
    } else if (then.block && !memory.is_shared) {
        gap = gap_between_blocks(then, is_volatile);
    }
    if (gap) {
        fail("race in %s memory: %s, by threads %u and %u, but %s",
             memory.is_shared ? "shared" : "global", uses, then.thread, now.thread, gap);
    }
}

void note_write(Byte& byte, const Watched& memory) {
    require_order(byte.write, memory, "two writes", false);
    for (Moment& read : byte.reads) require_order(read, memory, "a read and then a write", false);
    byte = {now};
}

// Keeps the last read, and an earlier one that nothing puts before it.
void note_read(Byte& byte, const Watched& memory, bool is_volatile) {
    require_order(byte.write, memory, "a write and then a read", is_volatile);
    const Moment& last = byte.reads[0];
    bool is_apart = last.block == now.block ? !precedes(last, now) : !memory.is_shared;
    if (last.block && is_apart) byte.reads[1] = last;
    byte.reads[0] = now;
}

void note(const char* address, size_t size, bool is_write, bool is_volatile) {
    for (Watched* memory = watched; memory < watched + watched_count; ++memory) {
        size_t offset = address - memory->range.start;
        if (offset >= memory->range.size) continue;
        ++emulated_accesses;
        for (size_t i = offset; i < offset + size && i < memory->range.size; ++i) {
            Byte& byte = memory->bytes[i];
            is_write ? note_write(byte, *memory) : note_read(byte, *memory, is_volatile);
        }
        return;
    }
}

void add_signal(Signal*& list, const void* address) {
    Signal* signal = static_cast<Signal*>(malloc(sizeof(Signal)));
    ++now.time;
    *signal = {now, address, list};
    ++now.time;
    list = signal;
}

void free_signals(Signal* list) {
    for (Signal* next; list; list = next) next = list->next, free(list);
}

}  // namespace

static void begin_search(const Launch& launch) {
    if (!launch.range_count) return;
    watched_count = launch.range_count + 1;
    watched = static_cast<Watched*>(malloc(watched_count * sizeof(Watched)));
    for (unsigned i = 0; i < watched_count; ++i) {
        Range dynamic = {emulated_shared_memory, sizeof emulated_shared_memory};
        Range range = i ? launch.ranges[i - 1] : dynamic;
        watched[i] = {range, i < 2, static_cast<Byte*>(calloc(range.size, sizeof(Byte)))};
    }
    block_count = gridDim.x * gridDim.y * gridDim.z;
    signals_of_block = static_cast<Signals*>(calloc(block_count + 1, sizeof(Signals)));
}

static void end_search() {
    if (!watched_count) return;
    while (watched_count) free(watched[--watched_count].bytes);
    for (unsigned block = 1; block <= block_count; ++block) {
        free_signals(signals_of_block[block].fences), free_signals(signals_of_block[block].atomics);
    }
    free(watched), free(signals_of_block);
}

extern "C" {

void __threadfence() {
    if (watched_count) add_signal(signals_of_block[now.block].fences, nullptr);
}

void emulated_atomic(const void* address) {
    if (watched_count) add_signal(signals_of_block[now.block].atomics, address);
}

void __tsan_init() {}
void __tsan_read_range(const char* at, size_t size) { note(at, size, false, false); }
void __tsan_write_range(const char* at, size_t size) { note(at, size, true, false); }

#define ACCESSES(size)                                                                \
    void __tsan_read##size(const char* at) { note(at, size, false, false); }          \
    void __tsan_write##size(const char* at) { note(at, size, true, false); }          \
    void __tsan_volatile_read##size(const char* at) { note(at, size, false, true); }  \
    void __tsan_volatile_write##size(const char* at) { note(at, size, true, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

}  // extern "C"
