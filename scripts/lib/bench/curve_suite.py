"""A real sidecar's live curve and reuse rate beside `replay`, on the trace in $KVSIDECAR_DEV_TRACE."""

import json
import os
import subprocess

from bench.timing import require
from bench.traces import chains_of, read_trace
from rigs.harness import BINARY, Sidecar, eventually

PAGE = 4096
POOLS = (2_000, 10_000, 20_000, 50_000)


def live(chains: list[list[bytes]], chunks: int) -> tuple[dict[int, float], float]:
    """The curve by number of chunks, and the reuse rate."""
    with Sidecar(size=chunks * PAGE, page_size=PAGE) as sidecar, sidecar.start().client() as client:
        for keys in chains:
            client.lookup(keys)
            client.put(keys, keys, optional=True)
        eventually(lambda: client.stats()["reuse"]["lookups"] == len(chains), 60)
        stats = client.stats()
    curve = {point["size_bytes"] // PAGE: point["hit_rate"] for point in stats["curve"]}
    return curve, stats["reuse"]["reuse_rate"]


def main() -> None:
    path = os.environ.get("KVSIDECAR_DEV_TRACE", "")
    require(path, "set KVSIDECAR_DEV_TRACE to a trace in Mooncake's format")
    chains = chains_of([request["hash_ids"] for request in read_trace(path)])
    print("\nThe live curve less replay's hit rate, at each multiple of the pool's size")
    print(f"{'chunks':>8}{'1/4':>9}{'1/2':>9}{1:>9}{2:>9}{4:>9}{'reuse':>9}")
    for chunks in POOLS:
        curve, reuse = live(chains, chunks)
        command = [BINARY, "replay", "--json", f"--sizes={','.join(map(str, curve))}", path]
        rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["sizes"]
        errors = (curve[row["chunks"]] - row["hit_rate"]["learned"] for row in rows[:-1])
        print(f"{chunks:8,}{''.join(f'{error:+9.4f}' for error in errors)}{reuse:9.4f}", flush=True)
