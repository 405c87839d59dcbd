"""Each of the connector's hooks in turn raises at every call, in a real engine that is short of blocks."""

import contextlib
import os
import time

import pytest
from vllm.v1.metrics.stats import PrefixCacheStats

from engines import tiny, vllm_engine
from engines.vllm_engine import Staged, after, greedy
from kvsidecar.engines.vllm import KVSidecarConnector
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._identity import RunningEngine
from kvsidecar.engines.vllm._lookups import Lookups
from kvsidecar.engines.vllm._scheduler import Scheduler
from kvsidecar.engines.vllm._weights import Weights
from kvsidecar.engines.vllm._worker import Worker
from rigs.harness import eventually

sidecar, vllm, nothing_stays_held = (
    vllm_engine.sidecar,
    vllm_engine.small_engine,
    vllm_engine.nothing_stays_held,
)

# What does each hook's work.
HOOKS = {
    "on_new_request": (RunningEngine, "admit"),
    "get_num_new_matched_tokens": (Scheduler, "match"),
    "update_state_after_alloc": (Scheduler, "allocated"),
    "get_external_cache_hit_sources": (Scheduler, "sources"),
    "build_connector_meta": (Scheduler, "complete"),
    "update_connector_output": (Scheduler, "hear"),
    "request_finished_all_groups": (Scheduler, "finished"),
    "take_events": (Scheduler, "take_events"),
    "has_pending_push_work": (Scheduler, "has_events_due"),
    "handle_preemptions": (Worker, "begin_step"),
    "bind_connector_metadata": (Worker, "start_loads"),
    "wait_for_save": (Worker, "start_saves"),
    "get_transfer_results": (Worker, "poll_loads"),
    "build_connector_worker_meta": (Worker, "receipts"),
    "a lookup's thread": (Lookups, "_chain"),
    "a load": (Worker, "_load"),
    "a save": (Worker, "_save"),
}
TESTED_APART = {"has_pending_block_frees", "reset_cache", "shutdown", "unregister_kv_caches"}
AT_START_UP = {
    "register_kv_caches",
    "get_handshake_metadata",
    "set_xfer_handshake_metadata_pp_aware",
    "bind_gpu_block_pool",
}
WITH_NO_WORK = {"start_load_kv", "wait_for_layer_load", "save_kv_layer"}

CACHED = [tiny.prompt(seed, 400) for seed in (1, 2)]
FRESH = [tiny.prompt(seed, 380) for seed in (3, 4, 5)]
PROMPTS = [FRESH[0], CACHED[0], FRESH[1], CACHED[1], FRESH[2]]
TOKENS = 4


def test_no_hook_is_left_out():
    hooks = {name for name in vars(KVSidecarConnector) if not name.startswith("_")}
    assert hooks <= HOOKS.keys() | TESTED_APART | AT_START_UP | WITH_NO_WORK


@pytest.fixture(scope="module")
def expected(vllm):
    return vllm.expect(*PROMPTS, tokens=TOKENS)


@contextlib.contextmanager
def broken(owner, name, after_its_work):
    work = getattr(owner, name)

    def fail(*arguments):
        if after_its_work:
            work(*arguments)
        raise RuntimeError(name)

    # Each cause is logged once for the engine's life, and a cause is a kind and a place.
    fail.__code__ = fail.__code__.replace(co_name=os.urandom(8).hex())
    with pytest.MonkeyPatch.context() as patch:
        if name in ("_load", "_save") and after_its_work:
            submit, work = work, lambda *arguments: submit(*arguments).wait()
            patch.setattr(owner, name, lambda *arguments: Staged(lambda: fail(*arguments)))
        else:
            patch.setattr(owner, name, fail)
        yield


@pytest.mark.parametrize("after_its_work", [False, True], ids=["at once", "after its work"])
@pytest.mark.parametrize("hook", HOOKS)
def test_every_request_is_answered_rightly_and_all_that_was_stored_is_right(
    vllm, expected, caplog, monkeypatch, hook, after_its_work
):
    salt = f"{hook} {after_its_work}"
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in PROMPTS]
    vllm.run(*prompts[1::2], tokens=1)
    vllm.settle()
    errors = vllm.stats()["engine_errors"]
    # vLLM asks for a hit's sources only if it keeps statistics, as its server does.
    monkeypatch.setattr(vllm.scheduler, "connector_prefix_cache_stats", PrefixCacheStats())
    # A block that is given away under a save would then be stored with its new owner's bytes.
    if hook != "a save":
        monkeypatch.setattr(Worker, "_save", after(lambda: time.sleep(0.03), Worker._save))

    with broken(*HOOKS[hook], after_its_work):
        core = vllm.llm.llm_engine
        vllm.llm.reset_prefix_cache()
        core.add_request("aborted", prompts[1], greedy(TOKENS))
        core.step()
        core.abort_request(["aborted"])
        assert [tokens for tokens, _ in vllm.run_warm(*prompts, tokens=TOKENS)] == expected
        vllm.settle()
    assert vllm.blocks_in_use() == 0
    eventually(lambda: vllm.stats()["pins"] == 0)
    assert vllm.stats()["engine_errors"] > errors
    logged = [record.message for record in caplog.records if record.name == "kvsidecar"]
    assert [message.splitlines()[-1] for message in logged] == [f"RuntimeError: {HOOKS[hook][1]}"]

    answers = vllm.run(*prompts, tokens=TOKENS)
    assert [tokens for tokens, _ in answers] == expected
    assert [cached for _, cached in answers[1::2]] == [384, 384]


def test_an_engine_that_cannot_read_its_weights_shares_nothing_until_it_can(vllm, expected, caplog):
    prompt = {"prompt_token_ids": PROMPTS[0], "cache_salt": "unread"}
    vllm.hit(prompt)
    with broken(Weights, "take", after_its_work=False):
        assert vllm.run(prompt, tokens=TOKENS) == [(expected[0], 0)]
    assert "shares no chunks with others" in caplog.text
    assert vllm.hit(prompt) == 256


def test_rare_hooks_that_fail_are_counted_and_go_unnoticed(vllm):
    errors = vllm.stats()["engine_errors"]
    connector = vllm_engine.get_kv_transfer_group()
    with broken(Worker, "drain", after_its_work=False):
        connector.unregister_kv_caches()
    with broken(type(connector._client), "close", after_its_work=False):
        connector.shutdown()
    with broken(HeldBlocks, "will_free_some", after_its_work=False):
        assert vllm.scheduler.connector.has_pending_block_frees() is False
    with broken(Scheduler, "reset", after_its_work=False):
        assert vllm.llm.reset_prefix_cache(reset_connector=True)
    assert vllm.stats()["engine_errors"] == errors + 4
