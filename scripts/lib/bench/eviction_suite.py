"""Hit rates under both eviction policies, through a real sidecar: each request looks up, then puts the rest.

The traffic is generated, and also read from the Mooncake trace that $KVSIDECAR_DEV_TRACE names, if it is set.
"""

import os
import random
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

from bench import tiered_eviction
from bench.timing import require
from bench.traces import chains_of, read_trace
from rigs.harness import Sidecar, eventually

PAGE, REQUESTS = 4096, 4000
TRACE_POOLS = (1_000, 2_000, 4_000, 5_000, 10_000, 20_000, 50_000)
POOLS = (300, 1_000, 3_000)

Trace = list[list[int]]


class Traffic:
    def __init__(self, seed: int) -> None:
        self._random, self._blocks = random.Random(seed), count()

    def fresh(self, blocks: float) -> list[int]:
        return list(islice(self._blocks, int(blocks)))

    def talk(self, gap: float, goes_on: Sequence[float], ragged: bool) -> Trace:
        """Conversations with about `gap` other requests between turns, each with its chance of another.

        A `ragged` request ends with a partial block, which never comes again.
        """
        rng, prompts = self._random, [self.fresh(length) for length in range(1, 5)]
        mean_turns = sum(1 / (1 - chance) for chance in goes_on) / len(goes_on)
        timed, start = [], 0.0
        while (start := start + rng.expovariate(1 / mean_turns)) < REQUESTS:
            time, chance = start, rng.choice(goes_on)
            chain = rng.choice(prompts) + self.fresh(1 + 6 * rng.lognormvariate(0, 0.8))
            timed.append((time, chain + self.fresh(ragged)))
            while rng.random() < chance:
                time += gap * rng.lognormvariate(0, 0.8)
                chain = chain + self.fresh(1 + rng.lognormvariate(0, 0.8))
                timed.append((time, chain + self.fresh(ragged)))
        return [chain for _, chain in sorted(timed)[:REQUESTS]]

    def retrieval(self) -> Trace:
        """A question about one of 1,000 documents, whose popularity follows Zipf's law."""
        prompt, documents = self.fresh(2), [self.fresh(self._random.randint(4, 20)) for _ in range(1000)]
        chosen = self._random.choices(documents, [1 / rank for rank in range(1, 1001)], k=REQUESTS)
        return [prompt + document + self.fresh(2) for document in chosen]

    def scan(self) -> Trace:
        documents = [self.fresh(10) for _ in range(400)]
        return [documents[request % len(documents)] for request in range(REQUESTS)]

    def recency(self) -> Trace:
        """The more recent a request, the likelier it is repeated: LRU's best case."""
        stack: Trace = []
        trace = []
        for _ in range(REQUESTS):
            depth = int(self._random.expovariate(1 / 60))
            repeats = depth < len(stack) and self._random.random() < 0.7
            stack.append(stack.pop(-1 - depth) if repeats else self.fresh(self._random.randint(2, 14)))
            trace.append(stack[-1])
        return trace


def generated() -> dict[str, Trace]:
    traffic = Traffic(seed=1)
    traces = {
        "chat": traffic.talk(150, (0.2, 0.8), ragged=True),
        "agents": traffic.talk(15, (0.9,), ragged=False),
        "retrieval": traffic.retrieval(),
        "scan": traffic.scan(),
        "recency": traffic.recency(),
    }
    shifting = [request for trace in traces.values() for request in trace[: REQUESTS // len(traces)]]
    return traces | {"each in turn": shifting, "300 of chat": traces["chat"][:300]}


def hit_rate(chains: Sequence[list[bytes]], blocks: int, eviction: str) -> float:
    hits = 0
    sidecar = Sidecar(size=blocks * PAGE, page_size=PAGE, eviction=eviction)
    with sidecar, sidecar.start().client() as client:
        eventually(lambda: client.stats()["capacity_bytes"] == blocks * PAGE)
        for keys in chains:
            found = client.lookup(keys)
            hits += found
            if rest := keys[found:]:
                client.put(rest, rest, parent=keys[found - 1] if found else None, optional=True)
        require(client.stats()["hit_chunks"] == hits, "the sidecar counted other hits")
    return hits / sum(map(len, chains))


def compare(name: str, trace: Trace, pools: Sequence[int]) -> None:
    chains = chains_of(trace)
    unbounded = 1 - len({block for request in trace for block in request}) / sum(map(len, trace))
    for blocks in pools:
        lru, learned = (hit_rate(chains, blocks, eviction) for eviction in ("lru", "learned"))
        ratio = f"{learned / lru:.3f}" if lru else "-"
        print(f"{name:24}{blocks:8,}{lru:9.4f}{learned:9.4f}{ratio:>8}{unbounded:11.4f}", flush=True)


def main() -> None:
    print(f"\n{'traffic':24}{'blocks':>8}{'lru':>9}{'learned':>9}{'ratio':>8}{'unbounded':>11}")
    if path := os.environ.get("KVSIDECAR_DEV_TRACE"):
        compare(Path(path).stem, [request["hash_ids"] for request in read_trace(path)], TRACE_POOLS)
    for name, trace in generated().items():
        compare(name, trace, POOLS)
    if path:
        tiered_eviction.judgement(path)
        tiered_eviction.budget(path)
