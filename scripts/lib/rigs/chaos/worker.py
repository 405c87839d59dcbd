"""A writer or a reader. Its counts are in a file that it shares with the driver, so they outlive it."""

import hashlib
import logging
import mmap
import random
import signal
import sys
import time
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import kvsidecar
from rigs.stores.contents import floats

T = TypeVar("T")

# About one and a half pools of chains, so that reads both hit and race with eviction.
CHAINS, DEPTH = 16, 6
TIMEOUT = 0.3
# A call may also take its copy's time, and its turn on a busy core.
SLACK = 0.5


class Count(IntEnum):
    CALLS = 0
    CHUNKS_STORED = 1
    CHUNKS_CHECKED = 2
    BYTES_CHECKED = 3
    MISSES = 4
    GROUPED_HITS = 5
    WRONG_CHUNKS = 6
    WRONG_MATCHES = 7
    LATE_CALLS = 8
    LONGEST_CALL_MS = 9
    PAUSES = 10
    IDLE = 11
    """Set to 1 by the driver to have the worker stop, and to 2 by the worker once it has."""


def open_counts(path: Path) -> "memoryview[int]":
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def chain(number: int) -> list[bytes]:
    return [hashlib.sha256(b"%d/%d" % (number, index)).digest() for index in range(DEPTH)]


def groups(keys: list[bytes]) -> list[kvsidecar.Group]:
    """A recurrent state, and a window of two chunks."""
    return [kvsidecar.Group([hashlib.sha256(key * last).digest() for key in keys], last) for last in (1, 2)]


def is_ever_stored(key: bytes) -> bool:
    """For a group's key. A match that needs one of the others cannot be right, whatever the timing."""
    return key[-1] % 4 != 0


def payload(key: bytes) -> bytes:
    """Up to 1 MiB. No two pages of it are alike, since its pattern has a prime length. Half pack."""
    size = 1 + int.from_bytes(key[:4]) % (1 << 20)
    if key[4] % 2:
        return floats(key, size)
    return (hashlib.shake_128(key).digest(4099) * (size // 4099 + 1))[:size]


class Worker:
    def __init__(self, socket: str, counts: Path, seed: int) -> None:
        self.client = kvsidecar.Client(socket, timeout=TIMEOUT)
        self.counts, self.rng = open_counts(counts), random.Random(seed)

    def call(self, method: Callable[..., T], *arguments: Any, **options: Any) -> T:
        pauses, start = self.counts[Count.PAUSES], time.monotonic()
        result = method(*arguments, **options)
        elapsed = time.monotonic() - start
        self.counts[Count.CALLS] += 1
        # The driver counts before it stops us and after it continues us, so this tells if it did.
        if self.counts[Count.PAUSES] == pauses and pauses % 2 == 0:
            self.counts[Count.LATE_CALLS] += elapsed > TIMEOUT + SLACK
            self.counts[Count.LONGEST_CALL_MS] = max(self.counts[Count.LONGEST_CALL_MS], int(elapsed * 1e3))
        return result

    def check(self, key: bytes, data: bytes | bytearray) -> None:
        self.counts[Count.CHUNKS_CHECKED] += 1
        self.counts[Count.BYTES_CHECKED] += len(data)
        self.counts[Count.WRONG_CHUNKS] += data != payload(key)

    def write(self, keys: list[bytes]) -> int:
        payloads = [payload(key) for key in keys]
        if self.rng.random() < 0.7:
            stored = self.call(self.client.put, keys, payloads)
        else:
            spans = self.call(self.client.reserve, [len(data) for data in payloads])
            for span, data in zip(spans, payloads, strict=False):
                memoryview(span)[:] = data
            stored = self.call(self.client.commit, keys[: len(spans)], spans)
        self.counts[Count.CHUNKS_STORED] += stored
        return stored

    def write_with_groups(self, keys: list[bytes]) -> int:
        stored = self.write(keys)
        for group in groups(keys):
            chunks = [chunk for chunk in group.needed(len(keys)) if is_ever_stored(group.keys[chunk])]
            own, anchors = [group.keys[chunk] for chunk in chunks], [keys[chunk] for chunk in chunks]
            self.call(self.client.put, own, [payload(key) for key in own], anchors=anchors)
        return stored

    def read_with_groups(self, keys: list[bytes]) -> int:
        match = self.call(self.client.match, keys, groups(keys), pin="match")
        for prefix in [*match.shorter, match.chunks]:
            needed = [group.keys[chunk] for group in groups(keys) for chunk in group.needed(prefix)]
            self.counts[Count.WRONG_MATCHES] += not all(map(is_ever_stored, needed))
        for group in groups(keys) if match.chunks else []:
            self.read([group.keys[chunk] for chunk in group.needed(match.chunks)])
        self.counts[Count.GROUPED_HITS] += match.chunks > 0
        self.call(self.client.unpin, "match")
        return match.chunks

    def read(self, keys: list[bytes]) -> int:
        pin = self.rng.choice([None, "request"])
        self.call(self.client.lookup, keys, pin=pin)
        buffers = [bytearray(len(payload(key))) for key in keys]
        if self.rng.random() < 0.7:
            count = self.call(self.client.get_into, keys, buffers)
        else:
            spans = self.call(self.client.view, keys)
            count = len(spans)
            self.call(self.client.read, spans, buffers[:count])
        for key, buffer in zip(keys[:count], buffers, strict=False):
            self.check(key, buffer)
        if pin:
            self.call(self.client.unpin, pin)
        self.counts[Count.MISSES] += len(keys) - count
        return count

    def run(self, role: str) -> None:
        plain, grouped = (
            (self.write, self.write_with_groups) if role == "writer" else (self.read, self.read_with_groups)
        )
        while not self.counts[Count.IDLE]:
            work = grouped if self.rng.random() < 0.3 else plain
            if not work(chain(self.rng.randrange(CHAINS))[: self.rng.randint(1, DEPTH)]):
                time.sleep(0.001)
        self.counts[Count.IDLE] = 2
        signal.pause()


if __name__ == "__main__":
    logging.disable()
    _, role, socket, counts, seed = sys.argv
    Worker(socket, Path(counts), int(seed)).run(role)
