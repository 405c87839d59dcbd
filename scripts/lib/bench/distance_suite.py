"""Loads from Valkey and S3 through a link with delay and a cap, beside what that link allows."""

import contextlib
import math
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from bench.tiers_suite import POOL, spread
from bench.timing import fresh_keys, require, timed
from kvsidecar import Client
from rigs import stores
from rigs.harness import Sidecar, eventually
from rigs.tiered import empty_pool, link_to, start_with

CHUNKS, SIZE, ROUNDS = 512, 256 << 10, 5
ROUND_TRIPS, BANDWIDTHS = (0.03, 0.1), (31.25e6, 125e6)


class Chain:
    def __init__(self) -> None:
        self.keys = fresh_keys(CHUNKS)
        self.chunks = np.random.default_rng().integers(0, 2**64, (CHUNKS, SIZE // 8), np.uint64)

    def load(self, client: Client) -> float:
        """The seconds of a lookup from an empty pool. Every byte is checked."""
        empty_pool(client)
        seconds, hits = timed(lambda: client.lookup(self.keys, recompute_seconds=600))
        buffers = np.ones_like(self.chunks)
        require(hits == client.get_into(self.keys, list(buffers)) == CHUNKS, f"only {hits} chunks came")
        require(np.array_equal(buffers, self.chunks), "wrong bytes")
        return seconds


def report(kind: str, rig: stores.Store, chain: Chain, round_trip: float, bandwidth: float) -> None:
    link, url = link_to(rig, round_trip=round_trip, bandwidth=bandwidth)
    with link, start_with(Sidecar(size=POOL), url) as sidecar, sidecar.client() as client:
        eventually(lambda: client.stats()["capacity_bytes"] == POOL)
        first = chain.load(client)
        later = [chain.load(client) for _ in range(ROUNDS)]
        stalled = []
        for share in (0, 0.5, 0.99):
            link.stall_after(int(share * CHUNKS * SIZE))
            stalled.append(chain.load(client) - median(later))
        require(link.stalls == len(stalled), "no connection stalled")
    trips = 3 + (math.ceil(CHUNKS / 256) if kind == "s3" else 0)
    bound = trips * round_trip + 1.25 * CHUNKS * SIZE / bandwidth
    name = f"{kind}, {round_trip * 1e3:.0f} ms, {bandwidth * 8e-6:.0f} Mbit/s"
    ratios = spread([seconds / bound for seconds in later])
    print(f"{name:30}{bound:8.2f}{first / bound:8.2f}  {ratios:24}{max(stalled):8.2f}", flush=True)


def main() -> None:
    print(f"\n{CHUNKS} x 256 KiB. Times are over the bound, and a stall's is the most seconds that it added.")
    print(f"{'':30}{'bound s':>8}{'first':>8}{'  later':26}{'stall':>8}")
    for kind in "valkey", "s3":
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
            rig, chain = stack.enter_context(stores.make(kind, directory)), Chain()
            with start_with(Sidecar(size=POOL), rig.url()) as sidecar, sidecar.client() as client:
                is_stored = client.put(chain.keys, list(chain.chunks)) == CHUNKS and client.flush(120)
                require(is_stored, "the chunks were not written")
            for round_trip in ROUND_TRIPS:
                for bandwidth in BANDWIDTHS:
                    report(kind, rig, chain, round_trip, bandwidth)
