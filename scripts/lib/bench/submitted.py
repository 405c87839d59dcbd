"""Submitted transfers, while their caller sleeps, or goes on running Python as an engine does."""

import random
from collections import defaultdict

from bench.peers.sidecar import Client, describe
from bench.tables import print_rates
from bench.throughput import WARM_UP, caches
from bench.timing import fresh_keys, require, timed
from bench.workload import Shape
from kvsidecar import Transfer

IDLE, BUSY = "its caller waits", "its caller runs Python"


def finish(transfer: Transfer, how: str) -> int:
    while how == BUSY and not transfer.done():
        sum(range(1000))
    return transfer.wait()


def compare(title: str, peer: Client, shape: Shape, rounds: int) -> None:
    source, target = caches(peer, shape)
    calls = {
        "put": (peer.client.submit_put, describe(source)),
        "get": (peer.client.submit_get, describe(target)),
    }
    rates: dict[str, dict[str, list[float]]] = {call: defaultdict(list) for call in calls}

    def run(call: str, keys: list[bytes], how: str) -> int:
        submit, buffers = calls[call]
        return finish(submit(keys, buffers()), how)

    for number in range(WARM_UP + rounds):
        for how in random.sample([IDLE, BUSY], 2):
            keys = fresh_keys(shape.chunks)
            source.change()
            for call in calls:
                seconds, count = timed(run, call, keys, how)
                require(count == shape.chunks, f"a {call} moved {count} of {shape.chunks} chunks")
                if number >= WARM_UP:
                    rates[call][how].append(shape.nbytes / seconds / 1e9)
            require(target.equals(source), "a submitted transfer gave wrong bytes")
    print_rates(title, rates, IDLE)
