"""Loads from Mooncake into an empty pool, beside Mooncake's own client reading the same objects."""

import concurrent.futures
import ctypes
import functools
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.timing import fresh_keys, require, timed
from rigs.harness import Sidecar, eventually
from rigs.stores import object_name
from rigs.stores.mooncake import Rig, connect
from rigs.tiered import empty_pool

CHUNKS = 64
HEADER = 4096
# Chunk size, and rounds. The first round is not counted.
CASES = [(4 << 20, 8), (256 << 10, 22)]


@functools.cache
def _own_client(master: str) -> tuple[Any, mmap.mmap, int]:
    client, memory = connect(master), mmap.mmap(-1, CHUNKS * (HEADER + max(size for size, _ in CASES)))
    memory.write(bytes(len(memory)))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    require(client.register_buffer(address, len(memory)) == 0, "Mooncake's client registers its memory")
    return client, memory, address


def own_load(master: str, keys: list[bytes], size: int) -> float:
    client, memory, address = _own_client(master)
    names, stride = [object_name(key) for key in keys], HEADER + size
    addresses = [address + index * stride for index in range(CHUNKS)]
    seconds, lengths = timed(client.batch_get_into, names, addresses, [stride] * CHUNKS)
    require(lengths == [stride] * CHUNKS, "Mooncake's client reads every object")
    starts = (index * stride + HEADER for index in range(CHUNKS))
    require([memory[start : start + 32] for start in starts] == keys, "Mooncake's client reads our bytes")
    memory[:] = bytes(len(memory))
    return seconds


def our_load(sidecar: Sidecar, keys: list[bytes], chunks: list[bytes]) -> float:
    with sidecar.client() as client:
        require(client.stats()["chunks"] == 0, "the pool is empty")
        seconds, _ = timed(eventually, lambda: client.lookup(keys) == CHUNKS)
        buffer = bytearray(len(chunks[0]))
        for key, chunk in zip(keys, chunks, strict=True):
            require(client.get_into([key], [buffer]) == 1 and buffer == chunk, "the bytes are right")
        empty_pool(client)
    return seconds


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    print(f"Loads of {CHUNKS} chunks from another client's segment, over TCP: median (least to most)")
    with (
        tempfile.TemporaryDirectory() as directory,
        Rig(Path(directory)) as rig,
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
    ):
        for size, rounds in CASES:
            keys = fresh_keys(CHUNKS)
            chunks = [key + os.urandom(size - len(key)) for key in keys]
            with Sidecar(size=CHUNKS * size, tier=rig.url(), tier_deadline="5s").start() as sidecar:
                eventually(lambda: sidecar.stats()["tiers"][0]["up"])
                with sidecar.client() as client:
                    require(client.put(keys, chunks) == CHUNKS and client.flush(), "the chunks are stored")
                    empty_pool(client)
                ours, theirs = [], []
                for _ in range(rounds):
                    time.sleep(0.05)
                    ours.append(CHUNKS * size / our_load(sidecar, keys, chunks) / 1e9)
                    time.sleep(0.05)
                    theirs.append(
                        CHUNKS * size / peer.submit(own_load, rig.master, keys, size).result() / 1e9
                    )
            ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
            print(
                f"{size >> 10:5} KiB: kvsidecar {spread(ours[1:])} GB/s, "
                f"Mooncake's client {spread(theirs[1:])} GB/s, ratio {spread(ratios[1:])}"
            )


if __name__ == "__main__":
    main()
