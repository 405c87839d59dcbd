"""An upgraded engine hits what the released shims stored, on the engines that they all support."""

import json
import os
import subprocess
import sys

import pytest

from released.build import RELEASED, SHIMS, with_shim
from rigs import harness

FIRST, SECOND = RELEASED
HITS = {
    "vllm": 256,
    "vllm with windows": 256,
    "transformers": 96,
    "transformers with windows": 96,
    "sglang hicache": 160,
    "sglang linker": 160,
    "sglang linker with windows": 160,
}


@pytest.fixture
def run(make_sidecar, tmp_path, monkeypatch):
    """Runs a program under a release's shim and sidecar, on one pool. It gives the hits and the answers."""
    sidecar = make_sidecar(page_size="4KiB")

    def run(program, release, *seeds):
        with monkeypatch.context() as patch:
            if release in RELEASED:
                patch.setattr(harness, "BINARY", str(RELEASED[release] / "kvsidecar"))
            sidecar.start()
        prefix = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]] if program.startswith("sglang") else []
        command = [*prefix, sys.executable, "-m", "released.programs", program, tmp_path, *map(str, seeds)]
        environment = with_shim(release) | {"KVSIDECAR_SOCKET": sidecar.socket}
        subprocess.run(command, env=environment, cwd=tmp_path, check=True, timeout=600)
        sidecar.stop()
        result = json.loads((tmp_path / "result").read_text())
        assert result["shim"].startswith(str(SHIMS[release]))
        return [list(column) for column in zip(*result["results"], strict=True)]

    return run


@pytest.mark.parametrize("program", HITS)
def test_each_releases_chunks_are_hit_after_one_request_for_their_proof(run, program):
    (first_hits, first), (second_hits, second) = run(program, FIRST, 1, 2), run(program, SECOND, 3, 4, 5)
    assert not any(first_hits + second_hits)
    hit = HITS[program]
    assert run(program, "today", 1, 2, 3, 4, 5) == [[0, hit, 0, hit, hit], first + second]


def test_a_tenants_chunks_are_still_hit_for_it_and_for_nobody_else(run):
    _, answers = run("vllm with a tenant", SECOND, 1, 2, 3, 4)
    assert run("vllm", "today", 1, 2) == [[0, 0], answers[:2]]
    assert run("vllm with a tenant", "today", 3, 4) == [[0, 256], answers[2:]]


def test_chunks_that_an_update_in_place_has_poisoned_are_never_served(run):
    _, wrong = run("vllm that poisons", SECOND, 1, 2)
    hits, answers = run("vllm", "today", 1, 2)
    assert hits == [0, 0] and answers[0] != wrong[0] and answers[1] != wrong[1]


def test_a_program_with_its_own_lmcache_engine_hits_at_once(run):
    run("lmcache backend", FIRST, 1)
    run("lmcache backend", SECOND, 2)
    assert run("lmcache backend", "today", 1, 2, 3) == [[69, 69, 0], [True] * 3]
