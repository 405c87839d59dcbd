"""What 4,096 chunks cost to write to a tier as one chain, beside the same as 256 chains of 16."""

import tempfile
from pathlib import Path
from typing import Any

from bench.tiers_suite import spread
from bench.timing import fresh_keys, require
from rigs import stores
from rigs.harness import Sidecar, eventually
from rigs.tiered import start_with

CHUNKS, PUT, SIZE, ROUNDS = 4096, 16, 64 << 10, 5
POOL = 512 << 20


def cpu_seconds(pid: int) -> float:
    """Of the threads that are alive, which outlast a measurement."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def cost(kind: str, length: int) -> dict[str, float]:
    """Each put is of 16 chunks, and is written before the next, as an engine's prefill would be."""
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
        stores.make(kind, Path(directory)) as store,
    ):
        rig: Any = store
        sidecar = start_with(Sidecar(size=POOL, page_size=SIZE), rig.url())
        with sidecar, sidecar.client() as client:
            eventually(lambda: client.stats()["capacity_bytes"] == POOL)
            assert sidecar.process
            pids = [process.pid for process in (sidecar.process, *rig.processes)]
            keys, before = fresh_keys(CHUNKS), sum(map(cpu_seconds, pids))
            for start in range(0, CHUNKS, PUT):
                parent = keys[start - 1] if start % length else None
                stored = client.put(keys[start : start + PUT], [bytes(SIZE)] * PUT, parent=parent)
                require(stored == PUT and client.flush(60), "the chunks were not written")
            costs = {"CPU": sum(map(cpu_seconds, pids)) - before}
            if kind == "valkey":
                costs["commands"] = rig.client.info("stats")["total_commands_processed"]
            return costs


def main() -> None:
    print(f"\nOne chain of {CHUNKS} over chains of {PUT}, in {ROUNDS} rounds. The CPU includes the server's.")
    for kind in "disk", "valkey":
        rounds = [(cost(kind, CHUNKS), cost(kind, PUT)) for _ in range(ROUNDS)]
        for name in rounds[0][0]:
            print(f"{f'{kind}, {name}':20}{spread([long[name] / short[name] for long, short in rounds])}")
