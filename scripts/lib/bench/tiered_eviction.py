"""A trace through a real sidecar and a Valkey: what the pool serves by itself, and what a budget costs.

Each request looks up and puts the rest, in chunks of one page.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.timing import require
from bench.traces import chains_of, read_trace
from kvsidecar import Client
from rigs.harness import BINARY, Sidecar, eventually
from rigs.stores.valkey import Rig
from rigs.tiered import start_with, with_options

PAGE, HEADER = 4096, 4096
POOLS = (1_000, 2_000)
BUDGET_POOL = 10_000
# With a budget, the trace's own pace is sped up to take this long.
BUDGET_SECONDS = 40.0


@dataclass
class Result:
    pool_hits: float
    hits: float
    stored_bytes: int


@contextlib.contextmanager
def tiered(blocks: int, **options: object) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as directory, Rig(Path(directory)) as rig:
        rig.client.config_set("maxmemory", "8gb")
        sidecar = Sidecar(size=blocks * PAGE, page_size=PAGE, curve="off", reuse="off")
        with (
            sidecar,
            start_with(sidecar, with_options(rig.url(), compress="off", **options)).client() as client,
        ):
            eventually(lambda: client.stats()["capacity_bytes"] == blocks * PAGE)
            yield client


def play(client: Client, chains: Sequence[list[bytes]], times: Sequence[float] | None = None) -> Result:
    """With no `times`, each request comes once the writes of the last have ended."""
    chunk, start, hits = bytes(PAGE), time.monotonic(), 0
    for number, keys in enumerate(chains):
        if times:
            time.sleep(max(0.0, start + times[number] - time.monotonic()))
        found = client.lookup(keys)
        hits += found
        if rest := keys[found:]:
            client.put(rest, [chunk] * len(rest), parent=keys[found - 1] if found else None, optional=True)
        if not times:
            client.flush()
    stats, asked = client.stats(), sum(map(len, chains))
    from_pool = stats["traffic"][0]["sources"][0]["hit_chunks"]
    return Result(from_pool / asked, hits / asked, stats["tiers"][0]["stored_bytes"])


def judgement(path: str, pools: Sequence[int] = POOLS) -> None:
    chains = chains_of([request["hash_ids"] for request in read_trace(path)])
    command = [
        BINARY,
        "replay",
        "--json",
        "--with-tier",
        "--no-hints",
        f"--sizes={','.join(map(str, pools))}",
        path,
    ]
    *rows, unbounded = json.loads(subprocess.check_output(command))["sizes"]
    print(f"\nBeside a Valkey. An unbounded pool would hit {unbounded['hit_rate']['lru']:.4f}.")
    print(f"{'blocks':>8}{'pool':>9}{'replay':>9}{'lru':>9}{'in all':>9}")
    for blocks, row in zip(pools, rows, strict=True):
        with tiered(blocks) as client:
            result = play(client, chains)
        rates = (result.pool_hits, row["hit_rate"]["learned"], row["hit_rate"]["lru"], result.hits)
        print(f"{blocks:8,}{''.join(f'{rate:9.4f}' for rate in rates)}", flush=True)


def budget(path: str, blocks: int = BUDGET_POOL) -> None:
    requests = read_trace(path)
    chains = chains_of([request["hash_ids"] for request in requests])
    first, last = requests[0]["timestamp"], requests[-1]["timestamp"]
    require(last > first, "the trace has no times")
    times = [BUDGET_SECONDS * (request["timestamp"] - first) / (last - first) for request in requests]
    new_bytes = len({key for keys in chains for key in keys}) * (HEADER + PAGE)
    print(f"\nA pool of {blocks:,} blocks and a Valkey, with the trace played in {BUDGET_SECONDS:.0f} s.")
    print(f"{'budget':>8}{'written':>9}{'hits':>9}{'ratio':>9}")
    results = []
    for name, options in {
        "none": {},
        "half": {"write_rate": f"{new_bytes / 2 / BUDGET_SECONDS:.0f}/s"},
    }.items():
        with tiered(blocks, **options) as client:
            results.append(result := play(client, chains, times))
        figures = (result.stored_bytes / new_bytes, result.hits, result.hits / results[0].hits)
        print(f"{name:>8}{''.join(f'{figure:9.4f}' for figure in figures)}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:]:
        (budget if part == "budget" else judgement)(os.environ["KVSIDECAR_DEV_TRACE"])
