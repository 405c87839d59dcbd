"""One engine with little memory and short steps, so that prefill is chunked and requests are preempted."""

import threading
import time

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from engines import tiny, vllm_engine
from engines.vllm_engine import BLOCK, CHUNK, Staged, after, greedy
from kvsidecar.engines.vllm import _chains, _lookups
from rigs.harness import eventually

sidecar, vllm, nothing_stays_held = (
    vllm_engine.sidecar,
    vllm_engine.small_engine,
    vllm_engine.nothing_stays_held,
)


def test_a_batch_with_chunked_prefill_is_saved_and_restored(vllm):
    prompts = [tiny.prompt(seed, length) for seed, length in enumerate([500, 129, 20, 300])]
    cold = vllm.run(*prompts)
    vllm.settle()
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
    vllm.settle()
    assert vllm.run(turn) == [(expected, 2 * CHUNK)]


@pytest.mark.parametrize(("blocks_are_discarded", "cached"), [(False, CHUNK), (True, 0)])
def test_a_chunk_that_is_known_only_when_its_request_ends_is_saved_unless_the_engine_sleeps(
    vllm, monkeypatch, blocks_are_discarded, cached
):
    prompt = tiny.prompt(14 + blocks_are_discarded, 120)
    half = vllm.scheduler.connector._scheduler
    with monkeypatch.context() as patch:
        # Even with asynchronous scheduling, whether the last step knows its token depends on the timing.
        patch.setattr(half.saves, "plan", lambda *_: None)
        ((answer, _),) = vllm.run(prompt, tokens=9)
        vllm.llm.reset_prefix_cache(reset_connector=blocks_are_discarded)
    vllm.llm.llm_engine.step()
    vllm.settle()
    assert vllm.run(prompt + answer)[0] == (*vllm.expect(prompt + answer), cached)


def test_requests_that_are_preempted_during_slow_saves_are_saved_whole_and_right(vllm, monkeypatch):
    prompts = [tiny.prompt(seed, 270) for seed in range(20, 25)]
    expected = vllm.expect(*prompts[:3], tokens=60) + vllm.expect(*prompts[3:], tokens=60)
    scheduler = vllm.scheduler
    save, preempt, preempted = vllm.worker._save, scheduler._preempt_request, []
    with monkeypatch.context() as patch:
        patch.setattr(vllm.worker, "_save", after(lambda: time.sleep(0.2), save))
        patch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(preempt(*a, **k)))
        assert [tokens for tokens, _ in vllm.run(*prompts, tokens=60)] == expected
        vllm.expect(tiny.prompt(25, 1000), tiny.prompt(26, 1000), tokens=1)
        vllm.settle()
    assert preempted
    again = vllm.run(*prompts[:3], tokens=60) + vllm.run(*prompts[3:], tokens=60)
    assert [tokens for tokens, _ in again] == expected
    assert [cached for _, cached in again] == [256] * 5


def test_a_save_that_hangs_holds_up_no_step_and_keeps_its_blocks_through_resets(vllm, monkeypatch):
    prompt, may_save = tiny.prompt("hanging", 400), threading.Event()
    (expected,) = vllm.expect(prompt)
    vllm.settle()
    gave_up = []
    monkeypatch.setattr(
        vllm.worker, "_save", after(lambda: may_save.wait(60) or gave_up.append(1), vllm.worker._save)
    )
    vllm.run(prompt)
    # These are too short to be saved, and together they go through all the blocks that are free.
    vllm.run(*(tiny.prompt(seed, 100) for seed in range(60, 72)), tokens=1)
    vllm.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    for _ in range(3):
        vllm.llm.llm_engine.step()
    assert vllm.llm.reset_prefix_cache(reset_running_requests=True)
    vllm.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert (gave_up, vllm.blocks_in_use()) == ([], 384 // BLOCK)
    may_save.set()
    vllm.settle()
    assert vllm.run(prompt) == [(expected, 384)]


def test_transfers_are_submitted_on_the_engines_thread_so_that_they_follow_its_kernels(vllm, monkeypatch):
    prompt, client, threads = tiny.prompt(27, 200), vllm.worker.client, []

    def noting(submit):
        return lambda *arguments, **options: (
            threads.append(threading.get_ident()) or submit(*arguments, **options)
        )

    monkeypatch.setattr(client, "submit_put", noting(client.submit_put))
    monkeypatch.setattr(client, "submit_get", noting(client.submit_get))
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 128]
    assert threads == [threading.get_ident()] * 2


@pytest.mark.parametrize("fault", ["cleared", "raised"])
def test_a_failed_load_is_recomputed_once(vllm, sidecar, monkeypatch, fault):
    prompt, load, loads = tiny.prompt(fault, 300), vllm.worker._load, []
    (expected,) = vllm.expect(prompt)
    vllm.hit(prompt)

    def failing(chunks):
        loads.append(chunks)
        if fault == "raised":
            return Staged(lambda: 1 / 0)
        sidecar.run("clear")
        return load(chunks)

    with monkeypatch.context() as patch:
        patch.setattr(vllm.worker, "_load", failing)
        assert (vllm.run(prompt)[0][0], len(loads)) == (expected, 1)
    vllm.settle()
    assert vllm.run(prompt) == [(expected, 256)]


def test_requests_that_are_aborted_before_or_in_their_load_leave_nothing_held(vllm, sidecar, monkeypatch):
    prompts = [tiny.prompt(seed, 900) for seed in (30, 31)]
    core = vllm.llm.llm_engine
    load = vllm.worker._load
    for prompt in prompts:
        vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    aborted = threading.Event()
    monkeypatch.setattr(vllm.worker, "_load", after(lambda: aborted.wait(60), load))
    for name, prompt in zip("ab", prompts, strict=True):
        core.add_request(name, {"prompt_token_ids": prompt}, greedy(8))
    # There are blocks for one of them only, so the other is looked up at every step.
    eventually(lambda: core.step() == [] and sidecar.stats()["pins"] == 2)
    core.abort_request(["a", "b"])
    aborted.set()
    assert vllm.run_warm(prompts[1])[0][1] == 896


def test_keys_are_derived_once_however_often_a_waiting_request_is_looked_up(vllm, sidecar, monkeypatch):
    prompts, derived, derive = [tiny.prompt(seed, 900) for seed in (32, 33)], [], _chains.keys_of_prefixes
    monkeypatch.setattr(
        _chains, "keys_of_prefixes", lambda *chunks: derived.extend(chunks[1]) or derive(*chunks)
    )
    monkeypatch.setattr(_lookups, "_REFRESH", 0)
    core = vllm.llm.llm_engine
    vllm.llm.reset_prefix_cache()
    before = sidecar.stats()["lookups"]
    # There are blocks for one of them only, so the other waits.
    names = [
        core.add_request(str(n), {"prompt_token_ids": one}, greedy(100)) for n, one in enumerate(prompts)
    ]
    eventually(lambda: core.step() is not None and sidecar.stats()["lookups"] - before > 3, 120)
    assert len(derived) == 2 * (900 // CHUNK)
    core.abort_request(names, internal=True)


def test_a_hit_costs_one_step_more_than_its_computation(vllm, monkeypatch):
    prompt, core = tiny.prompt(34, 300), vllm.llm.llm_engine
    monkeypatch.setattr(_lookups, "_PATIENCE", 60)
    load = vllm.worker._load

    def loaded_at_once(chunks):
        transfer = load(chunks)
        transfer.wait()
        return transfer

    monkeypatch.setattr(vllm.worker, "_load", loaded_at_once)
    vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    core.add_request("hit", {"prompt_token_ids": prompt}, greedy(1))
    plans = vllm.record_steps(monkeypatch)
    assert [output.num_cached_tokens for output in eventually(core.step)] == [256]
    # With asynchronous scheduling, one more step is planned before the load's end is heard of.
    assert [plan.total_num_scheduled_tokens for plan in plans][: 2 + vllm.is_async][-2:] == [0, 300 - 256]


@pytest.mark.parametrize("form", ["one request", "eight requests"])
def test_sequences_that_share_a_cached_prefix_share_one_load_and_its_blocks(vllm, sidecar, monkeypatch, form):
    prefix = tiny.prompt(form, 512)
    if form == "one request":
        prompts = [prefix + [7] * 8]
        sampling = SamplingParams(n=8, max_tokens=8, ignore_eos=True, detokenize=False)
    else:
        prompts = [prefix + [7 + number] * 8 for number in range(8)]
        sampling = greedy(8)
    vllm.hit([*prefix, 0])
    vllm.llm.reset_prefix_cache()
    before = vllm.stats()
    blocks, plans = [], vllm.record_steps(monkeypatch, lambda: blocks.append(vllm.blocks_in_use()))
    outputs = vllm.llm.generate([{"prompt_token_ids": one} for one in prompts], sampling, use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [512] * len(prompts)
    assert sum(len(plan.kv_connector_metadata.loads) for plan in plans) == 1
    assert max(blocks) <= 512 // BLOCK + 8
    assert vllm.stats()["hit_tokens"] - before["hit_tokens"] == 512
    if form == "eight requests":
        assert [list(output.outputs[0].token_ids) for output in outputs[-2:]] == vllm.expect(*prompts[-2:])


def test_a_request_that_waits_for_anothers_load_makes_its_own_if_that_one_is_aborted(vllm, monkeypatch):
    prompt, core, load = tiny.prompt(35, 300), vllm.llm.llm_engine, vllm.worker._load
    (expected,) = vllm.expect(prompt)
    vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    loading, aborted = threading.Event(), threading.Event()
    monkeypatch.setattr(vllm.worker, "_load", after(lambda: loading.set() or aborted.wait(60), load))
    core.add_request("first", {"prompt_token_ids": prompt}, greedy(8))
    eventually(lambda: core.step() == [] and loading.is_set())
    core.add_request("second", {"prompt_token_ids": prompt}, greedy(8))
    core.step()
    core.abort_request(["first"])
    aborted.set()
    (output,) = eventually(lambda: [output for output in core.step() if output.finished], 60)
    assert (list(output.outputs[0].token_ids), output.num_cached_tokens) == (expected, 256)


def test_only_tokens_that_were_loaded_count_as_hit(vllm):
    prompt = tiny.prompt(36, 400)
    vllm.hit(prompt)
    before = vllm.stats()["hit_tokens"]
    assert vllm.run(prompt)[0][1] == vllm.run_warm(prompt)[0][1] == 384
    vllm.llm.reset_prefix_cache()
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = vllm.llm.generate({"prompt_token_ids": prompt}, scoring, use_tqdm=False)
    assert (output.num_cached_tokens, len(output.prompt_logprobs)) == (0, 400)
    assert vllm.stats()["hit_tokens"] - before == 384


def test_another_salt_misses(vllm):
    prompts = [{"prompt_token_ids": tiny.prompt(40, 200), "cache_salt": salt} for salt in ["a", "b", "a"]]
    assert [vllm.hit(prompt) for prompt in [*prompts, tiny.prompt(40, 200)]] == [0, 0, 128, 0]


def test_a_requests_tenant_is_in_its_keys_and_is_charged_and_its_salt_is_never_shown(vllm, sidecar):
    def hit(tenant):
        prompt = {"prompt_token_ids": tiny.prompt(41, 200), "cache_salt": "a secret salt"}
        return vllm.hit(prompt, transfer={"tenant": tenant})

    assert [hit(tenant) for tenant in ["a", 7, None, "a", "7", ""]] == [0, 0, 0, 128, 128, 128]
    assert [hit(tenant) for tenant in [["a"], "a" * 200] * 2] == [0] * 4
    rows = {row["name"]: (row["chunks"], row["hit_chunks"]) for row in sidecar.stats()["tenants"]}
    assert (rows["a"], rows["7"], len(rows)) == ((1, 1), (1, 1), 3)
    assert "secret" not in sidecar.run("stats") + sidecar.run("top") + sidecar.log()


def test_tenants_are_apart_in_vllms_own_cache_for_prompts_and_for_answers(vllm):
    prompt = tiny.prompt(42, 70)

    def cached(prompt, tenant):
        ((_, count),) = vllm.run_warm(prompt, tokens=1, transfer={"tenant": tenant})
        return count

    ((answer, _),) = vllm.run(prompt, tokens=40, transfer={"tenant": "a"})
    assert [cached(prompt, tenant) for tenant in ["b", None, ["a"], ["a"], "a", "b"]] == [0, 0, 0, 0, 64, 64]
    assert [cached(prompt + answer, tenant) for tenant in "ab"] == [96, 64]


@pytest.mark.parametrize(
    ("transfer", "stored"),
    [
        ({"max_offload_tokens": 0}, 0),
        ({"max_offload_tokens": 255}, 128),
        ({"max_offload_tokens": "none"}, 0),
        ({"lmcache.skip_save": True}, 0),
        ({"lmcache.skip_save": False}, 256),
    ],
)
def test_no_more_is_stored_than_a_request_allows_and_it_still_hits(vllm, transfer, stored):
    prompt = tiny.prompt(str(transfer), 300)
    assert [vllm.hit(prompt, transfer=transfer), vllm.hit(prompt)] == [0, stored]
    assert vllm.hit(prompt, transfer=transfer) == 256


def test_a_request_with_the_hint_to_invalidate_is_dropped(vllm, monkeypatch):
    prompt, hints = tiny.prompt(43, 300), []
    monkeypatch.setattr(vllm.scheduler.connector._client, "hint", lambda *hint: hints.append(hint[1]))
    action = KvHintAction("1", "cpu.invalidate", "1.0", {"scope": "request"})
    core = vllm.llm.llm_engine
    name = core.add_request("hinted", {"prompt_token_ids": prompt}, greedy(1))
    vllm.scheduler.requests[name].kv_hints = KvHintsEnvelope("1.0", "1", [action])
    eventually(lambda: any(output.finished for output in core.step()))
    vllm.settle()
    assert eventually(lambda: hints) == ["drop"]
    assert vllm.hit(prompt) == 0


def test_other_prompt_embeddings_miss_from_the_change_on(vllm):
    embeddings = torch.randn(300, 128)
    changed = embeddings.clone()
    changed[200, 0] += 1
    assert [vllm.hit({"prompt_embeds": one}) for one in (embeddings, changed, embeddings)] == [0, 128, 256]


def test_a_reset_with_new_weights_hides_all_that_is_older(vllm):
    prompt = tiny.prompt(50, 200)
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 128]
    vllm.change_weights()
    assert vllm.llm.reset_prefix_cache(reset_connector=True)
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 128]


def test_a_reset_under_running_requests_leaves_them_right_and_their_older_chunks_hidden(vllm):
    prompt, core = tiny.prompt(51, 300), vllm.llm.llm_engine
    (expected,) = vllm.expect(prompt, tokens=20)
    vllm.hit(prompt)
    vllm.llm.reset_prefix_cache()
    before = vllm.stats()["hit_tokens"]
    core.add_request("running", {"prompt_token_ids": prompt}, greedy(20))
    eventually(core.step)
    # vLLM resets only once no step is in flight.
    vllm.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    eventually(lambda: core.step() is not None and not core.engine_core.engine_core.batch_queue)
    assert vllm.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    vllm.change_weights()
    vllm.scheduler.set_pause_state(PauseState.UNPAUSED)
    (output,) = eventually(lambda: [output for output in core.step() if output.finished], 60)
    assert list(output.outputs[0].token_ids) == expected
    assert vllm.stats()["hit_tokens"] - before == 256, "it was computed again after the reset"


def test_eviction_hears_how_a_request_ended_and_whose_it_was(vllm, sidecar, monkeypatch):
    client, hints = vllm.scheduler.connector._client, []
    send = client.hint
    monkeypatch.setattr(client, "hint", lambda *hint: (send(*hint), hints.append(hint)))
    prompt = {"prompt_token_ids": tiny.prompt(70, 140)}
    ((answer, _),) = vllm.run(prompt, tokens=1)
    stopping = SamplingParams(temperature=0, max_tokens=4, stop_token_ids=answer, detokenize=False)
    vllm.llm.llm_engine.add_request("turn", prompt, stopping, session_id="a session")
    eventually(lambda: any(output.finished for output in vllm.llm.llm_engine.step()))
    eventually(lambda: len(hints) == 2)
    assert [hint[1:] for hint in hints] == [("length", None), ("tool_use", "a session")]
    assert hints[0][0] == hints[1][0] and sidecar.stats()["bad_requests"] == 0
