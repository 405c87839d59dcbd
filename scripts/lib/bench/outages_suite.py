"""What a remote's outage costs: pool hits, lookups that need the remote, and the wait until it is used again.

One thread times hits. Another, before and during the outage alike, puts a chunk and looks up an absent one
twenty times a second, or as often as it gets an answer. It needs root, to cut a network of its own.
"""

import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.timing import fresh_keys, percentile, require, timed
from kvsidecar import Client
from rigs import network, stores
from rigs.harness import Sidecar, eventually

REMOTES = ("valkey", "s3", "mooncake")
CHUNKS, SIZE, DEADLINE = 4, 64 << 10, 1.0
# An outage outlasts the sidecar's noticing it.
BEFORE, DURING = 1.5, 3.5


def use_tier(client: Client, until: float) -> float:
    longest = 0.0
    while time.monotonic() < until:
        client.put(fresh_keys(1), [bytes(SIZE)])
        longest = max(longest, timed(client.lookup, fresh_keys(1))[0])
        time.sleep(0.05)
    return longest


def observe(reader: Client, user: Client, seconds: float) -> tuple[float, float]:
    """The p99 of pool hits, and the longest lookup that went on to the tier."""
    keys, chunks = fresh_keys(CHUNKS), [os.urandom(SIZE) for _ in range(CHUNKS)]
    require(reader.put(keys, chunks) == CHUNKS, "a put was cut short")
    samples, until = [], time.monotonic() + seconds
    with ThreadPoolExecutor(1) as thread:
        longest = thread.submit(use_tier, user, until)
        while time.monotonic() < until:
            buffers = [bytearray(SIZE) for _ in keys]
            elapsed, count = timed(reader.get_into, keys, buffers)
            require(count == CHUNKS and list(map(bytes, buffers)) == chunks, "a pool hit was lost or wrong")
            samples.append(elapsed)
        return percentile(samples, 99), longest.result()


def seconds_until_written(client: Client) -> float:
    start, written = time.perf_counter(), client.stats()["tiers"][0]["written_chunks"]
    client.put(fresh_keys(1), [bytes(SIZE)])
    eventually(lambda: client.stats()["tiers"][0]["written_chunks"] > written, 120)
    return time.perf_counter() - start


def report(remote: str) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(network.own_loopback())
        rig = stack.enter_context(
            stores.make(remote, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        )
        sidecar = stack.enter_context(Sidecar(size="256MiB", tier=rig.url(), tier_deadline=f"{DEADLINE}s"))
        sidecar.start()
        reader, user = (stack.enter_context(sidecar.client()) for _ in range(2))
        seconds_until_written(user)
        for kind in stores.OUTAGES:
            eventually(lambda: user.stats()["tiers"][0]["queued_chunks"] == 0, 120)
            before, _ = observe(reader, user, BEFORE)
            with stores.outage(rig, kind):
                during, longest = observe(reader, user, DURING)
            print(
                f"{f'{remote}, {kind}':20}{1e6 * before:12.0f}{1e6 * during:12.0f}{during / before:8.2f}"
                f"{longest:20.3f}{seconds_until_written(user):16.2f}"
            )


def main() -> None:
    print(f"\n{'p99 of pool hits':20}{'before, µs':>12}{'during, µs':>12}{'ratio':>8}", end="")
    print(f"{'longest lookup, s':>20}{'used again, s':>16}")
    print(f"{'target':44}{1.5:8.2f}{DEADLINE:20.3f}{5:16.2f}")
    for remote in REMOTES:
        report(remote)
