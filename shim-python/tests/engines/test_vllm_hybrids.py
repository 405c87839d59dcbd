"""Models with recurrent states or sliding windows, of which a hit needs only the end."""

import json
import os
import subprocess
import sys

import pytest

from engines import tiny
from engines.vllm_engine import OPTIONS, always_load, engine, greedy
from engines.vllm_turns import ANSWER, SALTS
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import evict_all_others, start_with


@pytest.fixture(params=OPTIONS)
def hybrid(request, tmp_path):
    """A model's folder, and its engine's options."""
    tiny.model(**tiny.HYBRIDS[request.param]).save_pretrained(tmp_path / "model")
    return tmp_path / "model", OPTIONS[request.param]


@pytest.mark.parametrize(
    "hybrid",
    ["mamba 2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gated delta", "windows"))],
    indirect=True,
)
def test_another_process_hits_each_turn_as_vllms_own_cache_does_in_this_pod_and_in_another(
    make_sidecar, tmp_path, hybrid, monkeypatch
):
    always_load(monkeypatch)
    model, options = hybrid
    with stores.make("valkey", tmp_path) as valkey:
        pods = [start_with(make_sidecar(), valkey.url()) for _ in SALTS]
        command = [sys.executable, "-m", "engines.vllm_turns", model, pods[0].socket, json.dumps(options)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run(command, env=environment, check=True, timeout=900)
        turns, own_hits = json.loads((model / "turns").read_text())
        assert all(own_hits) and all(len(set(answer)) > 2 for _, answer in turns)
        with pods[0].client() as client:
            assert client.flush()

        for pod, salt, is_async in zip(pods, SALTS, (False, True), strict=True):
            with engine(model, pod, {"timeout": 30}, async_scheduling=is_async, **options) as vllm:
                hits = []
                for prompt, expected in turns:
                    ((answer, hit),) = vllm.run(
                        {"prompt_token_ids": prompt, "cache_salt": salt}, tokens=ANSWER
                    )
                    vllm.settle()
                    assert answer == expected
                    hits.append(hit)
                assert hits == [chunks * vllm.chunk_tokens for chunks in (1, 2, 3)]
                assert all(hit >= own for hit, own in zip(hits, own_hits, strict=True))
                assert (vllm.blocks_in_use(), vllm.stats()["engine_errors"]) == (0, 0)
        assert pods[1].stats()["tiers"][0]["read_chunks"] > 0


def test_an_end_is_kept_where_requests_part_and_no_hit_is_without_one(sidecar, client, hybrid, monkeypatch):
    model, options = hybrid
    with engine(model, sidecar, {"audit": 0}, **options) as vllm:
        size = vllm.chunk_tokens
        first, second, third = (tiny.prompt(0, 2 * size + 9) + tiny.prompt(n, size) for n in (1, 2, 3))
        (expected,) = vllm.expect(third)
        vllm.settle()
        assert vllm.hit(first) == 0
        plans = vllm.record_steps(monkeypatch)
        assert vllm.hit(second) == 0
        assert sidecar.stats()["misses"]["state_missing"] == 1
        assert vllm.run(third) == [(expected, 2 * size)]
        vllm.settle()

        (load,) = [load for plan in plans for load in plan.kv_connector_metadata.loads.values()]
        assert client.remove(load[-1].keys[:1]) == 1
        fourth = third[: 2 * size + 20]
        assert [vllm.hit(fourth), vllm.hit(fourth)] == [0, 2 * size]


def test_a_window_model_stores_little_more_than_a_hit_loads(sidecar, tmp_path):
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    sizes = {"num_hidden_layers": 6, "max_position_embeddings": 4608}
    tiny.model(sliding_window=512, layer_types=layers, **sizes).save_pretrained(tmp_path)
    prompt = tiny.prompt(0, 4000)
    with engine(tmp_path, sidecar, block_size=32, max_model_len=4608, max_num_batched_tokens=1024) as vllm:
        ((expected, _),) = vllm.run(prompt, tokens=100)
        vllm.settle()
        stored = sidecar.stats()["written_bytes"]
        assert vllm.run(prompt) == [(expected[:8], 3968)]
    token_bytes = 2 * 2 * 64 * 4
    loaded = sidecar.stats()["read_bytes"]
    assert loaded == (3968 + 5 * 512) * token_bytes
    assert stored <= 1.3 * loaded


def test_requests_that_are_preempted_or_aborted_in_their_answers_leave_nothing_held(sidecar, tmp_path):
    tiny.model(**tiny.HYBRIDS["windows"]).save_pretrained(tmp_path)
    prompts = [tiny.prompt(seed, 250) for seed in range(3)]
    options = {
        "block_size": 32,
        "num_gpu_blocks_override": 50,
        "max_model_len": 512,
        "async_scheduling": True,
    }
    with engine(tmp_path, sidecar, max_num_batched_tokens=200, **options) as vllm:
        expected = [vllm.expect(prompt, tokens=50)[0] for prompt in prompts]
        preempt, preempted = vllm.scheduler._preempt_request, []
        vllm.scheduler._preempt_request = lambda *a, **k: preempted.append(preempt(*a, **k))
        assert [tokens for tokens, _ in vllm.run(*prompts, tokens=50)] == expected
        vllm.settle()
        assert preempted and vllm.blocks_in_use() == 0

        core, prompt = vllm.llm.llm_engine, tiny.prompt(4, 250)
        core.add_request("stopped", {"prompt_token_ids": prompt}, greedy(100))
        (output,) = eventually(
            lambda: [one for one in core.step() if len(one.outputs[0].token_ids) > 12], 120
        )
        core.abort_request(["stopped"])
        core.step()
        vllm.settle()
        turn = prompt + list(output.outputs[0].token_ids)
        assert vllm.blocks_in_use() == 0
        assert vllm.run(turn) == [(*vllm.expect(turn), 256)]


def test_states_are_refused_by_name_without_prefix_caching_or_with_other_chunks(sidecar, tmp_path):
    tiny.model(**tiny.HYBRIDS["mamba 2"]).save_pretrained(tmp_path)
    refusal = pytest.raises(ValueError, match="mamba layers only with --enable-prefix-caching")
    with refusal, engine(tmp_path, sidecar, enable_prefix_caching=False):
        pass
    refusal = pytest.raises(ValueError, match="recurrent states needs the engine's block size")
    with refusal, engine(tmp_path, sidecar, {"chunk_tokens": 1024}, **OPTIONS["mamba 2"]):
        pass


def test_a_kept_prompt_of_a_model_with_states_hits_at_its_end(make_sidecar, tmp_path):
    tiny.model(**tiny.HYBRIDS["mamba 2"]).save_pretrained(tmp_path)
    sidecar, prompt = make_sidecar().start(), tiny.prompt("states", 300)
    with engine(tmp_path, sidecar, **OPTIONS["mamba 2"]) as vllm:
        ((expected, _),) = vllm.run(prompt, transfer={"keep": "states"})
        vllm.settle()
        evict_all_others(sidecar)
        assert vllm.run(prompt) == [(expected, 256)]
