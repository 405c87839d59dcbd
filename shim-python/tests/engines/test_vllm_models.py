"""Engines that differ in their model, their inputs or their split."""

import pytest
import torch

import kvsidecar
from engines import tiny
from engines.vllm_engine import OPTIONS, engine
from rigs.harness import eventually

PROMPT = tiny.prompt(0, 600)
WINDOWS = tiny.HYBRIDS["windows"]


@pytest.fixture
def llama(tmp_path):
    tiny.model().save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_the_same_name_with_other_weights_dtype_blocks_or_version_misses(sidecar, llama):
    def hit(settings=None, **options):
        with engine(llama, sidecar, settings, **options) as vllm:
            return vllm.hit(PROMPT, tokens=1)

    assert [hit(), hit(dtype="bfloat16"), hit(block_size=64), hit({"weights_version": "2"})] == [0, 0, 0, 0]
    assert hit({"fixed_weights": True}) == 512
    tiny.model(seed=1).save_pretrained(llama)
    assert hit() == 0


def test_a_sliding_window_model_gives_the_same_tokens_from_the_cache(sidecar, tmp_path):
    tiny.model("llama", **WINDOWS).save_pretrained(tmp_path)
    options = {"block_size": 32, "max_num_batched_tokens": 200, "max_num_seqs": 4}
    with engine(tmp_path, sidecar, **options) as vllm:
        assert (groups := len(vllm.scheduler.kv_cache_config.kv_cache_groups)) > 1
        ((expected, cached),) = vllm.run(PROMPT, tokens=24)
        assert cached == 0 and len(set(expected)) > 5
    with engine(tmp_path, sidecar, events=True, **options) as vllm:
        assert vllm.run(PROMPT, tokens=24) == [(expected, 512)]
        # A restarted engine reports what it hits. vLLM itself has only the end of the window.
        reported, own = vllm.router.catch_up(), vllm.router.own
        assert len(reported) == groups * 512 // 32
        full = {name for name in reported if reported[name]["kv_cache_spec_kind"] == "full_attention"}
        assert full and all(reported[name] == own[name] for name in full)
        assert {reported[name]["kv_cache_spec_sliding_window"] for name in reported.keys() - full} == {160}
        (expected,) = vllm.expect(PROMPT[:300])
        assert vllm.hit(PROMPT[:300]) == 0, "the window was stored only where the prompt ended"
        assert vllm.run(PROMPT[:300]) == [(expected, 256)]


def test_requests_that_cannot_share_a_windows_blocks_wait_for_one_load_and_no_more(
    sidecar, tmp_path, monkeypatch
):
    tiny.model("llama", **WINDOWS).save_pretrained(tmp_path)
    prompts = [PROMPT[:128] + tiny.prompt(seed, 400) for seed in range(1, 5)]
    monkeypatch.setattr("kvsidecar.engines.vllm._lookups._PATIENCE", 60)
    with engine(tmp_path, sidecar, block_size=32) as vllm:
        cold = vllm.run(*prompts, tokens=2)
        vllm.settle()
        plans = vllm.record_steps(monkeypatch)
        assert vllm.run(*prompts, tokens=2) == [(tokens, 512) for tokens, _ in cold]
        assert [loads for plan in plans if (loads := len(plan.kv_connector_metadata.loads))] == [1, 3]


def test_a_backend_that_cannot_continue_from_a_prefix_is_refused_by_name(sidecar, tmp_path):
    latent = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    dense = {"first_k_dense_replace": 4, "n_routed_experts": 2, "num_experts_per_tok": 1, "v_head_dim": 128}
    tiny.model("deepseek_v2", **latent, **dense).save_pretrained(tmp_path)
    options = {"attention_config": {"backend": "CPU_MLA"}}
    with pytest.raises(ValueError, match="CPU_MLA"), engine(tmp_path, sidecar, **options):
        pass


def test_a_model_whose_prompt_attends_both_ways_is_refused_by_name(sidecar, tmp_path):
    tiny.model("hrm_text", H_cycles=1, L_cycles=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="non-causal attention"), engine(tmp_path, sidecar):
        pass


def test_rejected_draft_tokens_are_not_saved(sidecar, llama):
    drafts = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with engine(llama, sidecar, speculative_config=drafts) as vllm:
        ((answer, _),) = vllm.run(PROMPT, tokens=180)
        (expected,) = vllm.expect(PROMPT + answer)
        assert vllm.run(PROMPT + answer) == [(expected, 768)]


@pytest.mark.slow
def test_a_kv_head_that_two_ranks_hold_is_stored_once_beside_each_ranks_own_state(sidecar, tmp_path, ranks):
    sizes = {"num_key_value_heads": 1, "mamba_n_groups": 2}
    tiny.model(**tiny.HYBRIDS["mamba 2"] | sizes).save_pretrained(tmp_path)
    options = OPTIONS["mamba 2"] | {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
    with engine(tmp_path, sidecar, {"audit": 0.5}, **options) as vllm:
        ((expected, _),) = vllm.run(PROMPT[:300])
        vllm.settle()
        kv_bytes = 2 * 256 * 2 * 64 * 4
        state_bytes = 2 * (8 * 32 * 16 + 3 * (256 + 2 * 2 * 16)) * 4
        assert sidecar.stats()["written_bytes"] == kv_bytes + state_bytes
        assert vllm.run(PROMPT[:300]) == [(expected, 256)]
        # Each rank compares what it has computed with the one stored copy.
        assert vllm.hit(PROMPT[:300]) == 0
        eventually(lambda: [sidecar.stats()[name] for name in ("audits", "audit_mismatches")] == [1, 0])


@pytest.mark.parametrize(
    "split", [pytest.param("tensor_parallel_size", marks=pytest.mark.slow), "pipeline_parallel_size"]
)
def test_ranks_each_store_a_part_and_a_missing_one_ends_the_hit(sidecar, client, llama, split, ranks):
    def warm_up(worker):
        # An eager engine on the CPU skips this, and with it the buffers between pipeline stages.
        runner = worker.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(1024, torch.float32, "cpu")

    def lose_saves_on_rank_one(worker):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        half = get_kv_transfer_group()._worker
        if half.rank == 1:
            half._save = lambda chunks: half.client.submit_put([], [])

    with engine(llama, sidecar, events=True, distributed_executor_backend="mp", **{split: 2}) as vllm:
        vllm.llm.collective_rpc(warm_up)
        (expected,) = vllm.expect(PROMPT)
        eventually(lambda: client.stats()["chunks"] == 4)
        vllm.run(PROMPT[:300])
        eventually(lambda: client.stats()["chunks"] == 6)
        vllm.llm.collective_rpc(lose_saves_on_rank_one)
        written = client.stats()["written_bytes"]
        assert vllm.run(PROMPT) == [(expected, 256)]
        eventually(lambda: client.stats()["written_bytes"] == written + written // 6)
        assert len(vllm.router.catch_up()) == 2 and vllm.router.agrees_with_vllm()
        assert vllm.run(PROMPT) == [(expected, 256)]
        vllm.settle()
        assert vllm.blocks_in_use() == 0


def test_an_engine_whose_device_cannot_copy_rightly_caches_nothing(sidecar, llama, monkeypatch):
    with engine(llama, sidecar) as vllm:
        ((expected, _),) = vllm.run(PROMPT)
        vllm.settle()
    before = sidecar.stats()
    monkeypatch.setattr(kvsidecar.Client, "calibrate", lambda *_, **__: False)
    with engine(llama, sidecar) as vllm:
        assert vllm.run(PROMPT) == [(expected, 0)]
        assert vllm.hit(tiny.prompt(1, 300)) == 0
    assert [sidecar.stats()[name] for name in ("lookups", "chunks")] == [before["lookups"], 4]
