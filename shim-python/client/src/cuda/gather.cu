// Moves paged blocks between a device's memory and pinned host memory, in one launch. `scripts/build-ptx` makes
// gather.ptx from it. It uses no header and no shared memory, so the tests can compile it for the host too.

typedef unsigned long long u64;
typedef long long i64;

// As in copy/plan.rs.
struct Row {
    u64 pool;
    u64 caller;
    u64 stride;
    u64 piece_bytes;
    u64 first_id;
    u64 start;
    u64 length;
    u64 pattern;
};

// These two are as in strided.rs.
#define AXES 5
struct Axis {
    u64 size;
    u64 pool;
    u64 caller;
    u64 slots;
};

struct Pattern {
    Axis axes[AXES];
    u64 piece_bytes;
    u64 block_tokens;
    u64 block_stride;
    u64 token_stride;
};

// A byte's two addresses. The caller's is 0 if the byte is passed over.
struct Ends {
    u64 pool;
    u64 caller;
};

struct PlainRow {
    Row row;
    const i64 *ids;

    __device__ Ends locate(u64 at) const {
        const u64 block = (row.start + at) / row.piece_bytes;
        const i64 id = ids[row.first_id + block];
        const u64 within = row.start + at - block * row.piece_bytes;
        return {row.pool + at, id < 0 ? 0 : row.caller + id * row.stride + within};
    }
};

// Here `start` and `length` count only the bytes of the pattern's pieces, and `pool` is where its first piece is.
struct StridedRow {
    Row row;
    const i64 *ids;
    const Pattern *pattern;

    __device__ Ends locate(u64 at) const {
        const unsigned byte = row.start + at, piece_bytes = pattern->piece_bytes;
        unsigned rest = byte / piece_bytes;
        Ends ends = {row.pool + byte % piece_bytes, row.caller + byte % piece_bytes};
        u64 id = row.first_id;
        for (const Axis *axis = pattern->axes; rest; axis++) {
            const unsigned size = axis->size, step = rest % size;
            rest /= size;
            ends.pool += step * axis->pool;
            ends.caller += step * axis->caller;
            id += step * axis->slots;
        }
        if (ids[id] < 0) return {0, 0};
        const unsigned slot = ids[id], tokens = pattern->block_tokens;
        ends.caller += slot / tokens * pattern->block_stride + slot % tokens * pattern->token_stride;
        return ends;
    }
};

// A read over the bus takes microseconds, so each thread has this many out before it waits for one.
#define IN_FLIGHT 4

// All that the row names is a multiple of a Word, so no Word spans two pieces.
template <typename Word, typename AnyRow>
__device__ void move_words(const AnyRow &any, bool to_pool) {
    const u64 step = blockDim.x * sizeof(Word);
    for (u64 first = threadIdx.x * sizeof(Word); first < any.row.length; first += IN_FLIGHT * step) {
        Word words[IN_FLIGHT];
        u64 destinations[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const u64 at = first + i * step;
            destinations[i] = 0;
            if (at >= any.row.length) continue;
            const Ends ends = any.locate(at);
            if (!ends.caller) continue;
            words[i] = *reinterpret_cast<const Word *>(to_pool ? ends.caller : ends.pool);
            destinations[i] = to_pool ? ends.pool : ends.caller;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (destinations[i]) *reinterpret_cast<Word *>(destinations[i]) = words[i];
        }
    }
}

// `bits` has those of every stride.
template <typename AnyRow>
__device__ void move_row(const AnyRow &any, u64 bits, bool to_pool) {
    bits |= any.row.pool | any.row.caller | any.row.start | any.row.length;
    if (bits % sizeof(uint4) == 0) {
        move_words<uint4>(any, to_pool);
    } else if (bits % sizeof(unsigned) == 0) {
        move_words<unsigned>(any, to_pool);
    } else {
        move_words<unsigned char>(any, to_pool);
    }
}

// Each block of threads takes a row at a time.
extern "C" __global__ void __launch_bounds__(512)
move_rows(const Row *rows, const i64 *ids, u64 count, u64 to_pool, const Pattern *) {
    for (u64 index = blockIdx.x; index < count; index += gridDim.x) {
        const Row row = rows[index];
        move_row(PlainRow{row, ids}, row.stride | row.piece_bytes, to_pool);
    }
}

extern "C" __global__ void __launch_bounds__(512)
move_strided_rows(const Row *rows, const i64 *ids, u64 count, u64 to_pool, const Pattern *patterns) {
    for (u64 index = blockIdx.x; index < count; index += gridDim.x) {
        const Row row = rows[index];
        const Pattern *pattern = patterns + row.pattern - 1;
        u64 bits = pattern->piece_bytes | pattern->block_stride | pattern->token_stride;
        for (const Axis &axis : pattern->axes) bits |= axis.pool | axis.caller;
        move_row(StridedRow{row, ids, pattern}, bits, to_pool);
    }
}
