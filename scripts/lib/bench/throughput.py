"""One client puts fresh chunks and gets them back. The stores take turns, and every byte is checked."""

import contextlib
import gc
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from bench.peers import MEMCPY, Call, Peer
from bench.tables import print_rates
from bench.timing import fresh_keys, require, timed
from bench.workload import MIB, Cache, Shape

LARGEST_BATCH = 256 * MIB
WARM_UP = 2
"""Rounds that are not counted, in which a store touches its memory for the first time."""
SETTLE = 0.03
"""Seconds between turns, for threads that spin after their work, as torch's do."""


@contextlib.contextmanager
def busy_python_thread() -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_memcpy(name: str) -> bool:
    return name.startswith(MEMCPY)


def caches(peer: Peer, shape: Shape) -> tuple[Cache, Cache]:
    memory = peer.memory(2 * LARGEST_BATCH)
    return Cache(memory, shape), Cache(memory[LARGEST_BATCH:], shape)


def compare(title: str, peers: dict[str, Peer], shape: Shape, rounds: int, busy: bool = False) -> None:
    """A memcpy always has whole chunks, and the process to itself."""

    def rate(name: str, call: Call) -> float:
        with busy_python_thread() if busy and not is_memcpy(name) else contextlib.nullcontext():
            seconds, count = timed(call)
        require(count == shape.chunks, f"{name} took or gave {count} of {shape.chunks} chunks")
        return shape.nbytes / seconds / 1e9

    pairs = {name: caches(peer, shape.whole() if is_memcpy(name) else shape) for name, peer in peers.items()}
    puts: dict[str, list[float]] = {name: [] for name in peers}
    gets: dict[str, list[float]] = defaultdict(list)
    # A full collection takes longer than a turn once torch is loaded.
    gc.freeze()
    for _ in range(WARM_UP + rounds):
        for name in random.sample(list(peers), len(peers)):
            peer, (source, target), keys = peers[name], pairs[name], fresh_keys(shape.chunks)
            time.sleep(SETTLE)
            source.change()
            puts[name].append(rate(name, peer.put(keys, source)))
            gets[name].append(rate(name, peer.get(keys, target)))
            require(target.equals(source), f"{name} gave wrong bytes")
            peer.settle()
            peer.forget(keys)
    columns = {"put": puts, "get": gets}
    counted = {call: {name: rates[name][WARM_UP:] for name in peers} for call, rates in columns.items()}
    print_rates(title, counted, MEMCPY)
