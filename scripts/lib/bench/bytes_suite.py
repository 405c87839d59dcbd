"""Put, get and lookup of whole chunks from one Python client, and an idle sidecar's CPU time."""

from bench import idle, latency, throughput
from bench.peers import ECHO, MEMCPY, connected, serving
from bench.peers.memcpy import HUGE_PAGES
from bench.peers.sidecar import ONE_THREAD
from bench.workload import KIB, MIB, Shape


def main() -> None:
    with (
        serving("memcpy", "echo", "sidecar", "mooncake", "lmcache", "valkey") as ways,
        connected(ways) as peers,
    ):
        stores = {name: peer for name, peer in peers.items() if name != ECHO}
        throughput.compare("64 chunks of 4 MiB", stores, Shape(64, 4 * MIB), rounds=9)
        throughput.compare("64 chunks of 256 KiB", stores, Shape(64, 256 * KIB), rounds=21)
        throughput.compare("256 chunks of 256 KiB", stores, Shape(256, 256 * KIB), rounds=7)
        del peers[MEMCPY], peers[HUGE_PAGES], peers[ONE_THREAD]
        latency.compare(peers)
    idle.measure()
