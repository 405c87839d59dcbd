"""Loads from each tier into an empty pool, beside other readers of its objects. Every byte is checked."""

import contextlib
import importlib
import mmap
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench import tier_formats
from bench.timing import fresh_keys, require, timed
from kvsidecar import Client
from rigs import stores
from rigs.harness import Sidecar, eventually
from rigs.tiered import empty_pool

CHUNKS, ROUNDS, HEADER, THREADS = 64, 9, 4096, 8
SIZES = {"4 MiB": 4 << 20, "256 KiB": 256 << 10}
POOL = 512 << 20
TARGETS = {"disk": 0.8, "valkey": 2.0, "s3": None}
LOAD, LOAD_AND_COPY = "kvsidecar, lookup", "kvsidecar, get_into"

# Each returns the stored objects, headers included.
Peers = dict[str, Callable[[], Sequence[Any]]]


def disk_peers(rig: Any, keys: list[bytes], threads: ThreadPoolExecutor) -> Peers:
    paths = [rig.path(key) for key in keys]
    buffers = [mmap.mmap(-1, path.stat().st_size) for path in paths]

    def read(path: Path, buffer: mmap.mmap) -> mmap.mmap:
        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        require(os.readv(file, [buffer]) == len(buffer), "a direct read was cut short")
        os.close(file)
        return buffer

    return {
        "O_DIRECT, one thread": lambda: list(map(read, paths, buffers)),
        f"O_DIRECT, {THREADS} threads": lambda: list(threads.map(read, paths, buffers)),
    }


def valkey_peers(rig: Any, keys: list[bytes], threads: ThreadPoolExecutor) -> Peers:
    sys.path.append(os.environ["KVSIDECAR_DEV_HIREDIS"])
    redis = importlib.import_module("redis")
    require(redis.utils.HIREDIS_AVAILABLE, "redis-py has not found hiredis")
    client, names = redis.Redis("127.0.0.1", rig.port), list(map(stores.object_name, keys))
    return {
        "redis-py, GET": lambda: list(map(client.get, names)),
        "redis-py, MGET": lambda: client.mget(names),
        f"redis-py, {THREADS} threads": lambda: list(threads.map(client.get, names)),
    }


def s3_peers(rig: Any, keys: list[bytes], threads: ThreadPoolExecutor) -> Peers:
    return {f"filer's HTTP, {THREADS} threads": lambda: list(threads.map(rig.read, keys))}


PEERS = {"disk": disk_peers, "valkey": valkey_peers, "s3": s3_peers}


def measure(kind: str, rig: stores.Store, client: Client, size: int) -> dict[str, list[float]]:
    """The seconds of each reader in each round, after one round to warm up."""
    keys, seconds = fresh_keys(CHUNKS), defaultdict(list)
    chunks = np.random.default_rng().integers(0, 2**64, (CHUNKS, size // 8), np.uint64)
    buffers = np.ones_like(chunks)
    require(client.put(keys, list(chunks)) == CHUNKS and client.flush(120), "the chunks were not written")
    with ThreadPoolExecutor(THREADS) as threads:
        peers = PEERS[kind](rig, keys, threads)
        for _ in range(1 + ROUNDS):
            for name in LOAD, LOAD_AND_COPY:
                empty_pool(client)
                buffers[:] = 0
                lookup, hits = timed(client.lookup, keys) if name == LOAD else (0, CHUNKS)
                copy, count = timed(client.get_into, keys, list(buffers))
                require(hits == count == CHUNKS and np.array_equal(buffers, chunks), "wrong bytes")
                seconds[name].append(lookup if name == LOAD else copy)
            for name, read in peers.items():
                elapsed, objects = timed(read)
                payloads = (np.frombuffer(data, np.uint64, offset=HEADER) for data in objects)
                require(all(map(np.array_equal, payloads, chunks)), f"{name} read wrong bytes")
                seconds[name].append(elapsed)
                del objects
    return {name: samples[1:] for name, samples in seconds.items()}


def spread(samples: Sequence[float]) -> str:
    return f"{median(samples):6.2f} ({min(samples):.2f} to {max(samples):.2f})"


def report(kind: str) -> None:
    with contextlib.ExitStack() as stack:
        # /tmp is often memory.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        rig = stack.enter_context(stores.make(kind, directory))
        sidecar = stack.enter_context(Sidecar(size=POOL, tier=rig.url(), tier_deadline="30s")).start()
        client = stack.enter_context(sidecar.client(timeout=60.0))
        eventually(lambda: client.stats()["capacity_bytes"] == POOL and client.stats()["tiers"][0]["up"])
        for label, size in SIZES.items():
            seconds = measure(kind, rig, client, size)
            target = f", target {TARGETS[kind]}" if TARGETS[kind] else ""
            print(f"\n{f'{kind}, {CHUNKS} x {label}':28}{'  GB/s':26}  our lookup's speed over it{target}")
            for name, samples in seconds.items():
                speeds = [CHUNKS * size / elapsed / 1e9 for elapsed in samples]
                ratios = [theirs / ours for theirs, ours in zip(samples, seconds[LOAD], strict=True)]
                print(
                    f"{name:28}{spread(speeds):26}{'' if name in (LOAD, LOAD_AND_COPY) else spread(ratios)}"
                )


def main() -> None:
    print(f"\nThe median of {ROUNDS} interleaved rounds, with the lowest and the highest.")
    for kind in TARGETS:
        report(kind)
    importlib.import_module("bench.mooncake_load").main()
    tier_formats.main()
