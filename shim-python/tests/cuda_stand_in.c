// Stands in for libcuda on a machine without a GPU, and refuses what the real driver would get wrong or do slowly.
// A "device" address is a host address with the top bit set, so that the processor cannot touch it by mistake.
// Copies happen only when their stream is synchronised.
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE ((uintptr_t)1 << 63)
#define REQUIRE(condition) if (!(condition)) return __LINE__

int registrations, calls, fail_copies;
uintptr_t waited_for;

static struct { uintptr_t start, end; } pinned[64];
static __thread int contexts;
typedef struct { size_t count; struct { uintptr_t to, from; size_t length; } copies[4096]; int ordered; } Stream;

int cuGetErrorName(int status, const char **name) { *name = "STAND_IN_LINE"; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { *context = 1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { contexts++; return 0; }
int cuCtxPopCurrent_v2(uintptr_t *context) { REQUIRE(contexts--); return 0; }

int cuMemHostRegister_v2(uintptr_t start, size_t length, unsigned flags) {
    REQUIRE(contexts && length <= 1 << 30 && start % 4096 == 0);
    for (int i = 0; i < registrations; i++) REQUIRE(start >= pinned[i].end || start + length <= pinned[i].start);
    pinned[registrations].start = start;
    pinned[registrations++].end = start + length;
    return 0;
}

int cuMemHostUnregister(uintptr_t start) {
    for (int i = 0; i < registrations; i++)
        if (pinned[i].start == start) return pinned[i] = pinned[--registrations], 0;
    return __LINE__;
}

int cuStreamCreate(Stream **stream, unsigned flags) { REQUIRE(contexts && flags == 1); *stream = calloc(1, sizeof **stream); return 0; }
int cuStreamDestroy_v2(Stream *stream) { REQUIRE(!stream->count); free(stream); return 0; }
int cuEventCreate(uintptr_t **event, unsigned flags) { *event = calloc(1, sizeof **event); return 0; }
int cuEventDestroy_v2(uintptr_t *event) { free(event); return 0; }
int cuEventRecord(uintptr_t *event, uintptr_t stream) { *event = stream; return 0; }
int cuStreamWaitEvent(Stream *stream, uintptr_t *event, unsigned flags) { waited_for = *event; stream->ordered = 1; return 0; }

static int enqueue(uintptr_t to, uintptr_t from, size_t length, Stream *stream) {
    REQUIRE(!fail_copies && stream->ordered && (to ^ from) & DEVICE && stream->count < 4096);
    uintptr_t host = to & DEVICE ? from : to;
    int is_pinned = 0;
    for (int i = 0; i < registrations; i++) is_pinned |= pinned[i].start <= host && host + length <= pinned[i].end;
    REQUIRE(is_pinned);
    stream->copies[stream->count].to = to & ~DEVICE;
    stream->copies[stream->count].from = from & ~DEVICE;
    stream->copies[stream->count++].length = length;
    return 0;
}

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t length, Stream *stream) { calls++; return enqueue(to, from, length, stream); }

#if CUDA >= 12
#if CUDA == 12
int cuMemcpyBatchAsync(uintptr_t *to, uintptr_t *from, size_t *lengths, size_t count, int *attributes, size_t *starts, size_t kinds, size_t *failed, Stream *stream) {
#else
int cuMemcpyBatchAsync_v2(uintptr_t *to, uintptr_t *from, size_t *lengths, size_t count, int *attributes, size_t *starts, size_t kinds, Stream *stream) {
#endif
    REQUIRE(kinds == 1 && starts[0] == 0 && attributes[0] == 1);
    calls++;
    int status = 0;
    for (size_t i = 0; i < count && !status; i++) status = enqueue(to[i], from[i], lengths[i], stream);
    return status;
}
#endif

int cuStreamSynchronize(Stream *stream) {
    for (size_t i = 0; i < stream->count; i++) memcpy((void *)stream->copies[i].to, (void *)stream->copies[i].from, stream->copies[i].length);
    stream->count = 0;
    return 0;
}
