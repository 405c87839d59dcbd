"""The yardstick for bytes: numpy's copy, on one thread, into touched shared memory."""

import contextlib
import functools
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.peers import MEMCPY, POOL, Call, Connect, Peer
from bench.workload import Bytes, Cache

HUGE_PAGES = "memcpy, huge pages"
"""The sidecar's pool has them too, so this shows how much of a lead is theirs."""


class Memcpy(Peer):
    """It takes whole chunks, and goes round its memory as a full pool does."""

    def __init__(self, pool_bytes: int, huge: bool = False) -> None:
        # Shared memory seldom gets huge pages just by asking.
        memory = mmap.mmap(-1, pool_bytes, mmap.MAP_PRIVATE if huge else mmap.MAP_SHARED)
        if huge:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.pool = np.frombuffer(memory, np.uint8)
        self.pool[:] = 1
        self.end = 0
        self.slots: dict[bytes, Bytes] = {}

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        start = self.end if self.end + cache.shape.nbytes <= self.pool.size else 0
        self.end = start + cache.shape.nbytes
        slots = list(self.pool[start : self.end].reshape(len(keys), -1))
        self.slots.update(zip(keys, slots, strict=True))
        return functools.partial(copy, slots, list(cache.array[0]))

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        return functools.partial(copy, list(cache.array[0]), [self.slots.pop(key) for key in keys])


def copy(targets: list[Bytes], sources: list[Bytes]) -> int:
    for target, source in zip(targets, sources, strict=True):
        np.copyto(target, source)
    return len(targets)


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    yield {MEMCPY: functools.partial(Memcpy, POOL), HUGE_PAGES: functools.partial(Memcpy, POOL, huge=True)}
