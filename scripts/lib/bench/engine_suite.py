"""The connectors at a GPU's pace, beside no connector and vLLM's own offloading. Each runs in a process."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from bench.tables import print_figures
from rigs.harness import Sidecar, eventually
from rigs.paced import engine

# It has room for the prompts, and for all that the running requests decode meanwhile.
POOL = 3 << 30
OURS, OFFLOADING = "kvsidecar", "offloading"


def run(module: str, argument: str, launcher: list[str]) -> Any:
    command = [*launcher, sys.executable, "-m", f"bench.{module}", argument]
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def longest(holds: Mapping[str, float], count: int = 3) -> dict[str, float]:
    return dict(sorted(holds.items(), key=lambda hold: -hold[1])[:count])


def main() -> None:
    with Sidecar(size=POOL) as sidecar:
        sidecar.start()
        eventually(lambda: sidecar.stats()["capacity_bytes"] == POOL, 120)
        tokens = POOL // engine.TOKEN_BYTES
        connectors = {
            "no connector": None,
            OURS: engine.ours(sidecar.socket),
            OFFLOADING: engine.offloading(tokens),
            "offloading by 128": engine.offloading(tokens, block_size=128),
        }
        vllm = {name: run("paced_vllm", json.dumps(transfer), []) for name, transfer in connectors.items()}
        sglang = run("paced_sglang", sidecar.socket, [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]])

    for figures in (one["decode"] for one in vllm.values()):
        figures["scheduler hooks over vLLM's own"] = figures["scheduler hooks"] / figures["vLLM's own"]
    print_figures("vLLM: steps to a hit's first token", {name: one["hits"] for name, one in vllm.items()})
    print_figures("vLLM: ms of CPU in a step", {name: one["decode"] for name, one in vllm.items()})
    print_figures(
        "vLLM: longest holds of the GIL, ms", {name: longest(vllm[name]["holds"]) for name in list(vllm)[1:]}
    )
    holds = sglang.pop("holds")
    print_figures("SGLang's linker: ms", sglang)
    print_figures("SGLang: longest holds of the GIL, ms", {OURS: longest(holds, 5)})
