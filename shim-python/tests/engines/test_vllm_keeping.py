"""Keeping and accounts, in an engine that the test steps itself."""

import json

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from engines import tiny, vllm_engine
from engines.vllm_engine import Staged, greedy
from kvsidecar.engines.vllm._worker import Worker
from rigs.harness import eventually
from rigs.tiered import evict_all_others

sidecar, vllm = vllm_engine.sidecar, vllm_engine.small_engine


def run_hinted(vllm, prompt, action, session=None, **payload):
    core = vllm.llm.llm_engine
    hints = KvHintsEnvelope("0.1", "1", [KvHintAction("1", action, "1.0", payload)])
    request = vllm.scheduler.requests[core.add_request("hinted", {"prompt_token_ids": prompt}, greedy(1))]
    request.kv_hints, request.session_id = hints, session
    eventually(lambda: any(output.finished for output in core.step()))
    vllm.settle()


def latest(vllm, sidecar):
    vllm.stats()
    (request,) = json.loads(sidecar.run("explain", "--json", "--last", "1"))
    return request["engine_tokens"], request["pool_tokens"], request["computed_tokens"], request["reason"]


def test_vllms_hints_retain_release_and_invalidate(vllm, sidecar):
    prompts = [tiny.prompt(f"hinted {number}", 300) for number in range(3)]
    run_hinted(vllm, prompts[0], "cpu.retain", lease_id="lease", ttl_s=100)
    run_hinted(vllm, prompts[1], "cpu.retain", session="session")
    run_hinted(vllm, prompts[2], "cpu.retain", lease_id="bad", ttl_s="soon")
    left = {row["name"]: row["seconds_left"] for row in json.loads(sidecar.run("kept", "--json"))}
    assert left == {"lease": pytest.approx(70, abs=30), "session": pytest.approx(270, abs=30)}
    evict_all_others(sidecar)
    assert [vllm.hit(prompt) for prompt in prompts] == [256, 256, 0]

    run_hinted(vllm, [1, 2, 3], "cpu.release", session="session")
    run_hinted(vllm, [1, 2, 3], "cpu.invalidate", lease_id="lease")
    assert sidecar.kept() == {}
    assert [vllm.hit(prompt) for prompt in prompts[:2]] == [0, 256]


def test_a_prompt_that_only_the_engine_has_is_stored_when_it_is_kept_and_for_its_tenant(vllm, sidecar):
    prompt, transfer = tiny.prompt("own", 300), {"tenant": "a"}
    vllm.hit(prompt, transfer=transfer)
    evict_all_others(sidecar)
    assert vllm.run_warm(prompt, transfer=transfer | {"keep": 7, "keep_seconds": 600})[0][1] == 288
    vllm.settle()
    evict_all_others(sidecar)
    assert vllm.hit(prompt, transfer=transfer) == 256
    sidecar.run("release", "7", "--tenant", "a")


@pytest.mark.parametrize(
    "transfer", [{"keep": True}, {"keep": "a" * 300}, {"keep": "a", "keep_seconds": "1h"}]
)
def test_a_keep_that_cannot_be_used_is_counted_and_the_request_is_cached_as_usual(vllm, sidecar, transfer):
    prompt, errors = tiny.prompt(str(transfer), 300), vllm.stats()["engine_errors"]
    assert [vllm.hit(prompt, transfer=transfer), vllm.hit(prompt)] == [0, 256]
    assert (vllm.stats()["engine_errors"], sidecar.kept()) == (errors + 1, {})


def test_an_account_splits_a_hit_that_the_engine_has_a_part_of_and_names_a_failed_load(
    vllm, sidecar, monkeypatch
):
    prompt = tiny.prompt("split", 600)
    vllm.hit(prompt[:400])
    vllm.run(prompt[:170], tokens=1)
    vllm.run_warm(prompt)
    assert latest(vllm, sidecar) == (160, 224, 216, "never_seen")

    vllm.settle()
    monkeypatch.setattr(Worker, "_load", lambda *_: Staged(lambda: 0))
    vllm.run(prompt)
    assert latest(vllm, sidecar) == (0, 0, 600, "load_failed")
