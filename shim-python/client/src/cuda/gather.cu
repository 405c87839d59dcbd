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
};

// A read over the bus takes microseconds, so each thread has this many out before it waits for one.
#define IN_FLIGHT 4

// All that the row names is a multiple of a Word, so no Word spans two pieces.
template <typename Word>
__device__ void move_row(const Row &row, const i64 *ids, bool to_pool) {
    const u64 step = blockDim.x * sizeof(Word);
    for (u64 first = threadIdx.x * sizeof(Word); first < row.length; first += IN_FLIGHT * step) {
        Word words[IN_FLIGHT];
        u64 destinations[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const u64 at = first + i * step;
            destinations[i] = 0;
            if (at >= row.length) continue;
            const u64 block = (row.start + at) / row.piece_bytes;
            const i64 id = ids[row.first_id + block];
            if (id < 0) continue;
            const u64 caller = row.caller + id * row.stride + (row.start + at - block * row.piece_bytes);
            const u64 pool = row.pool + at;
            words[i] = *reinterpret_cast<const Word *>(to_pool ? caller : pool);
            destinations[i] = to_pool ? pool : caller;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (destinations[i]) *reinterpret_cast<Word *>(destinations[i]) = words[i];
        }
    }
}

// Each block of threads takes a row at a time.
extern "C" __global__ void __launch_bounds__(512)
move_rows(const Row *rows, const i64 *ids, u64 count, u64 to_pool) {
    for (u64 index = blockIdx.x; index < count; index += gridDim.x) {
        const Row row = rows[index];
        const u64 bits = row.pool | row.caller | row.stride | row.piece_bytes | row.start | row.length;
        if (bits % sizeof(uint4) == 0) {
            move_row<uint4>(row, ids, to_pool);
        } else if (bits % sizeof(unsigned) == 0) {
            move_row<unsigned>(row, ids, to_pool);
        } else {
            move_row<unsigned char>(row, ids, to_pool);
        }
    }
}
