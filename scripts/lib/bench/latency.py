"""Lookups of a chain that is all there."""

import random
import time

from bench.peers import ECHO, Peer
from bench.tables import print_latencies
from bench.throughput import caches
from bench.timing import fresh_keys, require, timed
from bench.workload import KIB, Cache, Shape

CHAIN = Shape(chunks=128, piece_bytes=8 * KIB)


def store_chain(name: str, peer: Peer, keys: list[bytes], cache: Cache) -> None:
    require(name == ECHO or peer.put(keys, cache)() == len(keys), f"{name} refused a chain")


def look_up(name: str, peer: Peer, keys: list[bytes], seconds: float, pause: float = 0) -> list[float]:
    """How long each lookup took, of as many as fit in the time."""
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        call = peer.lookup(keys)
        if pause:
            time.sleep(pause)
        elapsed, count = timed(call)
        require(count == len(keys), f"{name} found {count} of {len(keys)} chunks")
        samples.append(elapsed)
        peer.settle()
    return samples


def compare(peers: dict[str, Peer], turns: int = 20) -> None:
    keys = fresh_keys(CHAIN.chunks)
    for name, peer in peers.items():
        store_chain(name, peer, keys, caches(peer, CHAIN)[0])
        look_up(name, peer, keys, 0.1)
    # An engine's lookups are seldom back to back, and between them the cores go to sleep.
    for title, seconds, pause in [("in a row", 0.03, 0), ("2 ms apart", 0.07, 0.002)]:
        samples: dict[str, list[float]] = {name: [] for name in peers}
        for _ in range(turns):
            for name in random.sample(list(peers), len(peers)):
                samples[name] += look_up(name, peers[name], keys, seconds, pause)
        print_latencies(f"lookup of {len(keys)} keys, {title}", samples, ECHO)
