"""A sidecar that is replaced by one with a new pool, beside one that is left alone. All have a Valkey.

The traffic is the Mooncake trace that $KVSIDECAR_DEV_TRACE names. Only hits in the pool count.
"""

import hashlib
import json
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.timing import require
from rigs import stores
from rigs.harness import Sidecar, eventually
from rigs.tiered import start_with, tier

PAGE, BEFORE, AFTER = 4096, 5000, 1000
POOLS = (5_000, 20_000)

Chains = Sequence[list[bytes]]


def pool_hits(sidecar: Sidecar, chains: Chains) -> int:
    read_before, hits = tier(sidecar)["read_chunks"], 0
    with sidecar.client() as client:
        for keys in chains:
            found = client.lookup(keys)
            hits += found
            if rest := keys[found:]:
                client.put(rest, rest, parent=keys[found - 1] if found else None)
        require(client.flush(), "the tier did not take the writes")
    return int(hits - (tier(sidecar)["read_chunks"] - read_before))


def run(chains: Chains, blocks: int, warm: str | None) -> tuple[float, float, int]:
    """The share of the pool that came back, the seconds that took, and the hits. None replaces nothing."""
    with (
        tempfile.TemporaryDirectory() as folder,
        stores.make("valkey", Path(folder)) as valkey,
        Sidecar(size=blocks * PAGE, page_size=PAGE, warm="on") as old,
        Sidecar(size=blocks * PAGE, page_size=PAGE, warm=warm) as new,
    ):
        pool_hits(start_with(old, valkey.url()), chains[:BEFORE])
        if warm is None:
            return 1.0, 0.0, pool_hits(old, chains[BEFORE:])
        held = old.stats()["chunks"]
        old.stop(signal.SIGTERM)
        began = time.monotonic()
        start_with(new, valkey.url())
        if warm == "on":
            eventually(lambda: (stats := new.stats())["warmed_chunks"] and not stats["warming_chunks"], 120)
        return new.stats()["chunks"] / held, time.monotonic() - began, pool_hits(new, chains[BEFORE:])


def main() -> None:
    require("KVSIDECAR_DEV_TRACE" in os.environ, "set KVSIDECAR_DEV_TRACE to a Mooncake trace")
    lines = Path(os.environ["KVSIDECAR_DEV_TRACE"]).read_text().splitlines()[: BEFORE + AFTER]
    chains = [
        [hashlib.sha256(b"%d" % block).digest() for block in json.loads(line)["hash_ids"]] for line in lines
    ]
    print(
        f"\n{'blocks':>8}{'--warm':>8}{'pool back':>11}{'seconds':>9}{'pool hits':>11}{'of undisturbed':>16}"
    )
    for blocks in POOLS:
        *_, undisturbed = run(chains, blocks, None)
        for warm in ("on", "off"):
            back, seconds, hits = run(chains, blocks, warm)
            print(
                f"{blocks:8,}{warm:>8}{back:11.3f}{seconds:9.1f}{hits:11,}{hits / undisturbed:16.3f}",
                flush=True,
            )
