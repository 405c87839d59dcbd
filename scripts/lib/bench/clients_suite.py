"""Many processes at once, each with a client of its own: their total throughput, and their lookups' latency.

Embedded Mooncake is left out, since its clients share no memory. So is LMCache: each client loads torch.
"""

import contextlib
import multiprocessing
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from bench import latency
from bench.peers import ECHO, MEMCPY, Call, Connect, connected, serving
from bench.peers.memcpy import HUGE_PAGES, Memcpy
from bench.peers.mooncake import EMBEDDED
from bench.peers.sidecar import ONE_THREAD
from bench.tables import print_latencies, print_rates
from bench.throughput import WARM_UP
from bench.timing import fresh_keys, require
from bench.workload import KIB, MIB, Cache, Shape

TOTAL, BATCH = 256 * MIB, Shape(chunks=16, piece_bytes=256 * KIB)
ROUNDS, LOOKUP_ROUNDS, LOOKUP_SECONDS = 7, 3, 0.25


class Worker:
    """One process's share of the work. The parent calls its methods."""

    def __init__(self, ways: dict[str, Connect], share: int, stack: contextlib.ExitStack) -> None:
        self.peers = {MEMCPY: Memcpy(share)} | stack.enter_context(connected(ways, without=[MEMCPY]))
        self.memory = {name: peer.memory(2 * share) for name, peer in self.peers.items()}
        self.share = share
        self.chains: list[list[bytes]] = []
        self.calls: list[Call] = []

    def caches(self, name: str, start: int) -> list[Cache]:
        return [Cache(self.memory[name][start + at :], BATCH) for at in range(0, self.share, BATCH.nbytes)]

    def prepare_put(self, name: str) -> None:
        self.chains, self.calls = [], []
        for source in self.caches(name, 0):
            source.change()
            self.chains.append(fresh_keys(BATCH.chunks))
            self.calls.append(self.peers[name].put(self.chains[-1], source))

    def prepare_get(self, name: str) -> None:
        self.calls = list(map(self.peers[name].get, self.chains, self.caches(name, self.share)))

    def transfer(self, name: str, start: float) -> float:
        time.sleep(max(0, start - time.monotonic()))
        require(all(call() == BATCH.chunks for call in self.calls), f"{name} lost chunks")
        return time.monotonic()

    def check(self, name: str) -> None:
        pairs = map(Cache.equals, self.caches(name, 0), self.caches(name, self.share))
        require(all(pairs), f"{name} gave wrong bytes")
        self.peers[name].forget([key for chain in self.chains for key in chain])

    def store_chain(self, name: str, keys: list[bytes]) -> None:
        latency.store_chain(name, self.peers[name], keys, Cache(self.memory[name], latency.CHAIN))

    def look_up(self, name: str, keys: list[bytes], start: float) -> tuple[list[float], float]:
        time.sleep(max(0, start - time.monotonic()))
        seconds = start + LOOKUP_SECONDS - time.monotonic()
        return latency.look_up(name, self.peers[name], keys, seconds), time.monotonic()


def work(pipe: Connection, ways: dict[str, Connect], share: int) -> None:
    with contextlib.ExitStack() as stack:
        worker = Worker(ways, share, stack)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(worker, method)(*arguments))


def ask(pipes: list[Connection], method: str, *arguments: object) -> list[Any]:
    for pipe in pipes:
        pipe.send((method, arguments))
    return [pipe.recv() for pipe in pipes]


@contextlib.contextmanager
def workers(ways: dict[str, Connect], count: int) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "bench.peers.echo", "bench.peers.valkey", "mooncake.store"])
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(theirs, ways, TOTAL // count))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        yield pipes


def soon() -> float:
    """A moment by which every worker has heard of it."""
    return time.monotonic() + 0.03


def compare_transfers(pipes: list[Connection], names: list[str]) -> None:
    rates: dict[str, dict[str, list[float]]] = {"put": defaultdict(list), "get": defaultdict(list)}
    for _ in range(WARM_UP + ROUNDS):
        for name in random.sample(names, len(names)):
            for call in rates:
                ask(pipes, f"prepare_{call}", name)
                start = soon()
                rates[call][name].append(TOTAL / (max(ask(pipes, "transfer", name, start)) - start) / 1e9)
            ask(pipes, "check", name)
    counted = {call: {name: rates[call][name][WARM_UP:] for name in names} for call in rates}
    print_rates(f"{len(pipes)} clients, 16 chunks of 256 KiB", counted, MEMCPY)


def compare_lookups(pipes: list[Connection], names: list[str]) -> None:
    keys = fresh_keys(latency.CHAIN.chunks)
    samples: dict[str, list[float]] = {name: [] for name in names}
    rates: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        ask(pipes[:1], "store_chain", name, keys)
    for _ in range(LOOKUP_ROUNDS):
        for name in random.sample(names, len(names)):
            start = soon()
            each, ends = zip(*ask(pipes, "look_up", name, keys, start), strict=True)
            samples[name] += [sample for own in each for sample in own]
            rates[name].append(sum(map(len, each)) / (max(ends) - start) / 1e3)
    print_latencies(f"{len(pipes)} clients, lookup of {len(keys)} keys", samples, ECHO)
    print_rates(f"{len(pipes)} clients, all together", {"lookups": rates}, ECHO, "/ms")


def main() -> None:
    with serving("memcpy", "echo", "sidecar", "mooncake", "valkey") as ways:
        del ways[ONE_THREAD], ways[EMBEDDED], ways[HUGE_PAGES]
        for count in (8, 64):
            with workers(ways, count) as pipes:
                compare_transfers(pipes, [name for name in ways if name != ECHO])
                compare_lookups(pipes, [name for name in ways if name != MEMCPY])
