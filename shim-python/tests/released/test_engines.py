"""An upgraded shim hits what the released one stored, on the engines that the released one supports."""

import json
import os
import subprocess
import sys

import pytest

from released.build import SHIMS, with_shim

HITS = {
    "vllm": 3 * 256,
    "vllm with windows": 3 * 256,
    "transformers": 96,
    "transformers with windows": 96,
    "lmcache backend": 69,
    "lmcache l2": 3,
    "sglang hicache": 160,
    "sglang linker": 160,
    "sglang linker with windows": 160,
}


@pytest.mark.parametrize("program", HITS)
def test_todays_shim_hits_what_the_released_one_stored_through_todays_sidecar(sidecar, tmp_path, program):
    def run(shim):
        prefix = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]] if program.startswith("sglang") else []
        command = [*prefix, sys.executable, "-m", "released.programs", program, tmp_path]
        environment = with_shim(shim) | {"KVSIDECAR_SOCKET": sidecar.socket}
        subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=600)
        result = json.loads((tmp_path / "result").read_text())
        assert result["shim"].startswith(str(SHIMS[shim]))
        return result

    cold, warm = run("released"), run("today")
    assert (cold["cached"], warm["cached"]) == (0, HITS[program])
    assert cold["output"] and warm["output"] == cold["output"]
