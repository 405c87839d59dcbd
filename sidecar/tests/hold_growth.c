/* Preloaded into a sidecar, it holds each fallocate past the pool's first step while the test has a file locked. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

int fallocate(int file, int mode, off_t offset, off_t length) {
    if (offset >= 64 << 20) {
        int gate = open(getenv("GROWTH_GATE"), O_RDONLY);
        flock(gate, LOCK_SH);
        close(gate);
    }
    return syscall(SYS_fallocate, file, mode, offset, length);
}

int fallocate64(int file, int mode, off64_t offset, off64_t length) {
    return fallocate(file, mode, offset, length);
}
