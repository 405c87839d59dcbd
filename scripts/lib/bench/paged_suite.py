"""Gather from and scatter to shuffled blocks, as vLLM's cache has them.

A block is 16 tokens of one layer's K or V in bf16, with heads of 128: 8 KiB with 2 heads and 64 KiB with 16.
A chunk is 16 blocks of 8 layers. Then the same beside the last release, and loads from other kinds of engine.
"""

from bench import foreign, releases, submitted, throughput
from bench.peers import connected, serving
from bench.peers.sidecar import Client
from bench.workload import KIB, MIB, Shape

BATCH, PLANES, BLOCKS = 128 * MIB, 2 * 8, 16


def shape(piece_kib: int) -> Shape:
    return Shape(BATCH // (PLANES * BLOCKS * piece_kib * KIB), piece_kib * KIB, PLANES, BLOCKS)


def main() -> None:
    with serving("memcpy", "sidecar", "mooncake", "lmcache", "valkey") as ways, connected(ways) as peers:
        for kib in (8, 32, 64):
            throughput.compare(f"pieces of {kib} KiB", peers, shape(kib), rounds=7)
        throughput.compare("32 KiB, beside a busy thread", peers, shape(32), rounds=5, busy=True)
        for name, peer in peers.items():
            if isinstance(peer, Client):
                submitted.compare(f"submitted, {name}", peer, shape(32), rounds=15)
    releases.compare({f"pieces of {kib} KiB": shape(kib) for kib in (8, 32, 64)})
    foreign.main()
