"""One engine with little memory and short steps, so that prefill is chunked and requests are preempted."""

import dataclasses
import threading
import time

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from engines import tiny
from engines.vllm_engine import engine, greedy
from kvsidecar.engines.vllm import _identity, _lookups, _scheduler, _worker
from rigs.harness import Sidecar, eventually

BLOCK, CHUNK, BLOCK_BYTES = 32, 128, 4 * 2 * 2 * 64 * 4 * 32


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar(size="256MiB") as sidecar:
        yield sidecar.start()


@pytest.fixture(scope="module")
def vllm(sidecar, tmp_path_factory):
    tiny.model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    options = {"block_size": BLOCK, "kv_cache_memory_bytes": 48 * BLOCK_BYTES, "max_num_batched_tokens": 200}
    with engine(folder, sidecar, max_num_seqs=8, enable_prompt_embeds=True, **options) as vllm:
        yield vllm


@pytest.fixture(autouse=True)
def nothing_stays_held(sidecar):
    yield
    eventually(lambda: sidecar.stats()["pins"] == sidecar.stats()["held_bytes"] == 0)


def test_a_batch_with_chunked_prefill_is_saved_and_restored(vllm):
    prompts = [tiny.prompt(seed, length) for seed, length in enumerate([500, 129, 20, 300])]
    cold = vllm.run(*prompts)
    vllm.worker.drain()
    assert [cached for _, cached in cold] == [0, 0, 0, 0]
    assert vllm.run(*prompts) == [
        (tokens, hit) for (tokens, _), hit in zip(cold, [384, 128, 0, 256], strict=True)
    ]


def test_a_prompt_that_is_all_cached_leaves_a_block_to_compute(vllm):
    prompt = tiny.prompt(10, 2 * CHUNK)
    assert vllm.hit(prompt, tokens=1) == 0
    assert vllm.run(prompt) == [(*vllm.expect(prompt), 2 * CHUNK - BLOCK)]


def test_a_prefix_that_the_engine_partly_holds_is_completed(vllm):
    prompt = tiny.prompt(11, 400)
    (expected,) = vllm.expect(prompt)
    vllm.hit(prompt)
    vllm.run(prompt[:70])
    assert vllm.run_warm(prompt) == [(expected, 384)]


def test_generated_tokens_are_saved_for_the_next_turn(vllm):
    prompt = tiny.prompt(12, 100)
    ((answer, _),) = vllm.run(prompt, tokens=2 * CHUNK - 100 + 1)
    turn = prompt + answer + tiny.prompt(13, 20)
    (expected,) = vllm.expect(turn)
    vllm.worker.drain()
    assert vllm.run(turn) == [(expected, 2 * CHUNK)]


@pytest.mark.parametrize(("blocks_are_discarded", "cached"), [(False, CHUNK), (True, 0)])
def test_a_chunk_that_is_known_only_when_its_request_ends_is_saved_unless_the_engine_sleeps(
    vllm, monkeypatch, blocks_are_discarded, cached
):
    prompt = tiny.prompt(14 + blocks_are_discarded, 120)
    half = vllm.scheduler.connector._scheduler
    unsaved = half._unsaved
    with monkeypatch.context() as patch:
        # As with asynchronous scheduling, which the CPU lacks, the last step is planned too early to save.
        patch.setattr(
            half, "_unsaved", lambda one, tokens: one.request.is_finished() and unsaved(one, tokens)
        )
        patch.setattr(half, "_settings", dataclasses.replace(half._settings, fixed_weights=True))
        ((answer, _),) = vllm.run(prompt, tokens=9)
        vllm.llm.reset_prefix_cache(reset_connector=blocks_are_discarded)
    vllm.llm.llm_engine.step()
    vllm.worker.drain()
    assert vllm.run(prompt + answer)[0] == (*vllm.expect(prompt + answer), cached)


def test_blocks_that_are_reused_during_a_slow_save_leave_the_chunk_right_or_absent(
    vllm, sidecar, monkeypatch
):
    prompts = [tiny.prompt(seed, 270) for seed in range(20, 25)]
    expected = [vllm.expect(prompt, tokens=60)[0] for prompt in prompts]
    scheduler = vllm.scheduler
    save, preempt, preempted = vllm.worker._save, scheduler._preempt_request, []
    with monkeypatch.context() as patch:
        patch.setattr(vllm.worker, "_save", lambda transfer: time.sleep(0.7) or save(transfer))
        patch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(preempt(*a, **k)))
        assert [tokens for tokens, _ in vllm.run(*prompts, tokens=60)] == expected
        vllm.expect(tiny.prompt(25, 1000), tiny.prompt(26, 1000), tokens=1)
        vllm.worker.drain()
    assert preempted
    again = [vllm.run(prompt, tokens=60)[0] for prompt in prompts]
    assert [tokens for tokens, _ in again] == expected
    assert any(cached for _, cached in again)


@pytest.mark.parametrize("fault", ["cleared", "raised"])
def test_a_failed_load_is_recomputed_once(vllm, sidecar, monkeypatch, fault):
    prompt, load, loads = tiny.prompt(fault, 300), vllm.worker._load, []
    (expected,) = vllm.expect(prompt)
    vllm.hit(prompt)

    def failing(transfer):
        loads.append(transfer)
        if fault == "raised":
            raise RuntimeError("the device is on fire")
        sidecar.run("clear")
        return load(transfer)

    with monkeypatch.context() as patch:
        patch.setattr(vllm.worker, "_load", failing)
        assert (vllm.run(prompt)[0][0], len(loads)) == (expected, 1)
    vllm.worker.drain()
    assert vllm.run(prompt) == [(expected, 256)]


def test_requests_that_are_aborted_before_or_in_their_load_leave_nothing_held(vllm, sidecar, monkeypatch):
    prompts, core, load = (
        [tiny.prompt(seed, 900) for seed in (30, 31)],
        vllm.llm.llm_engine,
        vllm.worker._load,
    )
    for prompt in prompts:
        vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    aborted = threading.Event()
    monkeypatch.setattr(vllm.worker, "_load", lambda transfer: aborted.wait(60) and load(transfer))
    for name, prompt in zip("ab", prompts, strict=True):
        core.add_request(name, {"prompt_token_ids": prompt}, greedy(8))
    # There are blocks for one of them only, so the other is looked up at every step.
    for _ in range(10):
        core.step()
        time.sleep(0.02)
    assert sidecar.stats()["pins"] == 2
    core.abort_request(["a", "b"])
    aborted.set()
    assert vllm.run_warm(prompts[1])[0][1] == 896


def test_keys_are_derived_once_however_often_a_waiting_request_is_looked_up(vllm, sidecar, monkeypatch):
    prompts, derived, derive = [tiny.prompt(seed, 900) for seed in (32, 33)], [], _identity.chunk_key
    monkeypatch.setattr(_identity, "chunk_key", lambda *chunk: derived.append(chunk) or derive(*chunk))
    monkeypatch.setattr(_scheduler, "_REFRESH", 0.05)
    monkeypatch.setattr(vllm.worker, "results", lambda: time.sleep(0.01) or KVConnectorTransferResults())
    before = sidecar.stats()["lookups"]
    vllm.run(*prompts, tokens=20)
    assert sidecar.stats()["lookups"] - before > 3
    assert len(derived) == 2 * (900 // CHUNK)


def test_a_hit_costs_one_step_more_than_its_computation(vllm, monkeypatch):
    prompt, core = tiny.prompt(34, 300), vllm.llm.llm_engine
    monkeypatch.setattr(_lookups, "_PATIENCE", 60)
    monkeypatch.setattr(_worker, "_IDLE_WAIT", 60)
    vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    core.add_request("hit", {"prompt_token_ids": prompt}, greedy(1))
    assert [[output.num_cached_tokens for output in core.step()] for _ in range(2)] == [[], [256]]


def test_another_salt_misses(vllm):
    prompts = [{"prompt_token_ids": tiny.prompt(40, 200), "cache_salt": salt} for salt in ["a", "b", "a"]]
    assert [vllm.hit(prompt) for prompt in [*prompts, tiny.prompt(40, 200)]] == [0, 0, 128, 0]


def test_other_prompt_embeddings_miss_from_the_change_on(vllm):
    embeddings = torch.randn(300, 128)
    changed = embeddings.clone()
    changed[200, 0] += 1
    assert [vllm.hit({"prompt_embeds": one}) for one in (embeddings, changed, embeddings)] == [0, 128, 256]


def test_a_reset_hides_all_that_is_older(vllm):
    prompt = tiny.prompt(50, 200)
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 128]
    assert vllm.llm.reset_prefix_cache(reset_connector=True)
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 128]
