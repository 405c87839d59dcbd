// Stands in for libcuda on a machine without a GPU, and refuses what the real driver would get wrong. It is compiled
// against NVIDIA's header, so its signatures and constants are the real ones, and it runs the kernel's own source.
//
// A "device" address is a host address with the top bit set, so that the processor cannot touch it by mistake. A
// stream's work happens only when it has been asked about twice, so a copy that is not waited for has not happened.
#include <cuda.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads)
struct alignas(16) uint4 { unsigned x, y, z, w; };
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
#include "gather.cu"

enum Method { KERNEL = 1, BATCH = 2, SINGLE = 4 };

// What a test sets and reads. `stand_in.py` has the same fields.
struct Panel {
    std::atomic<int> capturing, saves_hang, loads_hang, failing_methods, corrupting_methods, slow_methods;
    std::atomic<int> registration_fails, registration_is_elsewhere, registration_hangs_after;
    std::atomic<int> broken_captures, refusals, registered, registering, last_registering_thread;
    std::atomic<int> streams, allocations, launches, batches, singles, loads_may_reorder;
    std::atomic<int> free_kib, multiprocessors, largest_registration_mib, kernel_ms;
} panel;

static const u64 DEVICE = 1ull << 63;
static std::mutex lock;
static std::map<u64, u64> pinned;
static thread_local int contexts;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

struct CUstream_st {
    std::vector<std::function<void()>> work;
    bool is_saving, was_asked;
    int method;
};

// The error is the line that refused.
#define REQUIRE(condition) if (!(condition)) return panel.refusals++, CUresult(10000 + __LINE__)
#define OUTSIDE_CAPTURE(is_exempt) \
    if (panel.capturing && !(is_exempt)) return panel.broken_captures++, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

static bool is_pinned(u64 start, u64 length) {
    std::lock_guard<std::mutex> guard(lock);
    auto after = pinned.upper_bound(start);
    return after != pinned.begin() && start + length <= (--after)->second;
}

static void pin(u64 start, u64 length) {
    std::lock_guard<std::mutex> guard(lock);
    pinned[start] = start + length;
}

static bool unpin(void *start) {
    std::lock_guard<std::mutex> guard(lock);
    return pinned.erase(u64(start));
}

static CUresult enqueue_copy(u64 to, u64 from, size_t length, CUstream stream, Method method) {
    REQUIRE(contexts && (to ^ from) & DEVICE && is_pinned(to & DEVICE ? from : to, length));
    if (panel.failing_methods & method) return CUDA_ERROR_NOT_SUPPORTED;
    stream->is_saving = from & DEVICE;
    stream->method = method;
    stream->work.push_back([=] {
        char *destination = reinterpret_cast<char *>(to & ~DEVICE);
        memcpy(destination, reinterpret_cast<char *>(from & ~DEVICE), length);
        if (panel.corrupting_methods & method) destination[length - 1] += 1;
    });
    return CUDA_SUCCESS;
}

static void run_kernel(CUfunction function, const u64 *arguments, unsigned blocks, unsigned threads) {
    const u64 table = arguments[0], ids = arguments[1], count = arguments[2], to_pool = arguments[3];
    const Pattern *patterns = reinterpret_cast<Pattern *>(arguments[4] & ~DEVICE);
    const auto kernel = reinterpret_cast<decltype(&move_rows)>(function);
    const Row *first = reinterpret_cast<Row *>(table & ~DEVICE);
    std::vector<Row> rows(first, first + count);
    for (Row &row : rows) {
        if (!(row.caller & DEVICE) || (kernel == move_rows) != !row.pattern) abort();
        if (!row.length) continue;
        const std::vector<i64> any(row.pattern ? 1 << 10 : 0);
        const StridedRow strided{{row.pool, 1, 0, 0, 0, row.start}, any.data(), patterns + row.pattern - 1};
        const u64 first = row.pattern ? strided.locate(0).pool : row.pool;
        const u64 end = row.pattern ? strided.locate(row.length - 1).pool + 1 : row.pool + row.length;
        if (!is_pinned(first, end - first)) abort();
        row.caller &= ~DEVICE;
        if (panel.corrupting_methods & KERNEL) row.length--;
    }
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            kernel(rows.data(), reinterpret_cast<i64 *>(ids & ~DEVICE), count, to_pool, patterns);
}

CUresult cuGetErrorName(CUresult, const char **name) { *name = "STAND_IN"; return CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { *context = CUcontext(1); return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    *value = panel.multiprocessors;
    return CUDA_SUCCESS;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    REQUIRE(contexts);
    *free = size_t(panel.free_kib) << 10, *total = size_t(80) << 30;
    return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext) { contexts++; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *) { REQUIRE(contexts--); return CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { std::swap(*mode, capture_mode); return CUDA_SUCCESS; }

CUresult cuMemHostRegister(void *start, size_t length, unsigned flags) {
    REQUIRE(contexts && length <= 1 << 30 && u64(start) % 4096 == 0 && flags & CU_MEMHOSTREGISTER_PORTABLE);
    REQUIRE(!is_pinned(u64(start), 1) && !is_pinned(u64(start) + length - 1, 1));
    if (panel.registration_fails) return CUDA_ERROR_OUT_OF_MEMORY;
    panel.registering++;
    while (panel.registration_hangs_after >= 0 && panel.registered >= panel.registration_hangs_after) usleep(1000);
    panel.registering--;
    OUTSIDE_CAPTURE(false);
    pin(u64(start), length);
    panel.free_kib -= length / 512 >> 10;
    panel.largest_registration_mib = std::max<int>(panel.largest_registration_mib, length >> 20);
    panel.last_registering_thread = gettid();
    panel.registered++;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    OUTSIDE_CAPTURE(false);
    REQUIRE(contexts && unpin(start));
    panel.registered--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *start, unsigned) {
    REQUIRE(contexts && is_pinned(u64(start), 1));
    *on_device = u64(start) + 4096 * panel.registration_is_elsewhere;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **start, size_t length, unsigned flags) {
    OUTSIDE_CAPTURE(false);
    REQUIRE(contexts && flags & CU_MEMHOSTALLOC_DEVICEMAP);
    pin(u64(*start = aligned_alloc(4096, length + 4096 - length % 4096)), length);
    panel.allocations++;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) { REQUIRE(contexts && unpin(start)); free(start); panel.allocations--; return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *start, size_t length) {
    OUTSIDE_CAPTURE(false);
    REQUIRE(contexts);
    *start = u64(malloc(length)) | DEVICE;
    panel.allocations++;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) { free(reinterpret_cast<void *>(start & ~DEVICE)); panel.allocations--; return CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE(contexts && flags == CU_STREAM_NON_BLOCKING);
    *stream = new CUstream_st();
    panel.streams++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { REQUIRE(stream->work.empty()); delete stream; return CUDA_SUCCESS; }

CUresult cuStreamQuery(CUstream stream) {
    OUTSIDE_CAPTURE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    if (stream->work.empty()) return CUDA_SUCCESS;
    stream->was_asked = !stream->was_asked;
    if (stream->was_asked || (stream->is_saving ? panel.saves_hang : panel.loads_hang)) return CUDA_ERROR_NOT_READY;
    if (panel.slow_methods & stream->method) usleep(150000);
    if (stream->method == KERNEL && panel.kernel_ms) usleep(1000 * panel.kernel_ms);
    for (auto &work : stream->work) work();
    stream->work.clear();
    return CUDA_SUCCESS;
}

// An event is an int of the test's, which is 1 once it has happened.
CUresult cuEventQuery(CUevent event) {
    OUTSIDE_CAPTURE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    return *reinterpret_cast<volatile int *>(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream) {
    panel.singles++;
    return enqueue_copy(to, from, length, stream, SINGLE);
}

static CUresult copy_batch(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                           CUmemcpyAttributes *attributes, size_t *starts, size_t kinds, CUstream stream) {
    REQUIRE(count && kinds == 1 && starts[0] == 0 && !attributes->flags);
    REQUIRE(attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || !(from[0] & DEVICE));
    if (!(from[0] & DEVICE)) panel.loads_may_reorder = attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
    panel.batches++;
    CUresult status = CUDA_SUCCESS;
    for (size_t i = 0; i < count && !status; i++) status = enqueue_copy(to[i], from[i], lengths[i], stream, BATCH);
    return status;
}

#if DRIVER == 12
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t kinds, size_t *, CUstream stream) {
    return copy_batch(to, from, lengths, count, attributes, starts, kinds, stream);
}
#elif DRIVER == 13
extern "C" CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                                          CUmemcpyAttributes *attributes, size_t *starts, size_t kinds, CUstream stream) {
    return copy_batch(to, from, lengths, count, attributes, starts, kinds, stream);
}
#endif

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    OUTSIDE_CAPTURE(false);
    REQUIRE(contexts && strstr(static_cast<const char *>(image), ".entry move_rows("));
    *module = CUmodule(1);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
    REQUIRE(!strcmp(name, "move_rows") || !strcmp(name, "move_strided_rows"));
    *function = reinterpret_cast<CUfunction>(strcmp(name, "move_rows") ? move_strided_rows : move_rows);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned, CUstream stream, void **arguments, void **extra) {
    REQUIRE(contexts && threads <= 512 && blocks_y * blocks_z * threads_y * threads_z == 1 && !extra);
    if (panel.failing_methods & KERNEL) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    u64 values[5];
    for (int i = 0; i < 5; i++) values[i] = *static_cast<u64 *>(arguments[i]);
    REQUIRE(values[0] & values[1] & DEVICE);
    panel.launches++;
    stream->is_saving = values[3];
    stream->method = KERNEL;
    stream->work.push_back([=] { run_kernel(function, values, blocks, threads); });
    return CUDA_SUCCESS;
}
