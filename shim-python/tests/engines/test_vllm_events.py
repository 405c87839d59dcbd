"""What a router hears from one engine, whose chunks are four blocks long."""

import signal
import threading

import pytest

from engines import tiny
from engines.vllm_engine import Staged, engine
from kvsidecar.engines.vllm import _events
from rigs.chunks import turn_over
from rigs.harness import Sidecar, eventually


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar(size="8MiB", eviction="lru") as sidecar:
        yield sidecar.start()


@pytest.fixture(scope="module")
def vllm(sidecar, tmp_path_factory):
    tiny.model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    with engine(folder, sidecar, {"repeat_events": 3600}, events=True, block_size=32) as vllm:
        yield vllm


@pytest.fixture(autouse=True)
def nothing_is_cached(vllm, sidecar):
    vllm.llm.reset_prefix_cache()
    sidecar.run("clear")
    assert not heard(vllm)


def heard(vllm, *prompts):
    """The tokens of the blocks that the router takes the sidecar to have, after these requests."""
    # An idle engine publishes nothing, and a busy one asks the sidecar only now and then.
    vllm.scheduler.connector._scheduler.reporter._next_poll = 0
    vllm.run_warm(*prompts or [[7]], tokens=1)
    return sorted(block["tokens"] for block in vllm.router.catch_up().values())


def blocks(*prompts):
    """Those of the whole chunks, each once."""
    prefixes = {tuple(one[:end]) for one in prompts for end in range(32, len(one) // 128 * 128 + 1, 32)}
    return sorted(list(prefix[-32:]) for prefix in prefixes)


def test_saved_blocks_are_reported_exactly_as_vllm_reports_its_own(vllm):
    prompt = tiny.prompt(1, 250)
    ((answer, _),) = vllm.run_warm({"prompt_token_ids": prompt, "cache_salt": "pepper"}, tokens=10)
    assert sorted(block["tokens"] for block in vllm.router.catch_up().values()) == blocks(prompt + answer)
    assert vllm.router.agrees_with_vllm()
    assert [block["extra"] for block in vllm.router.cached.values()] == [["pepper"]] + [None] * 7


def test_a_tenants_blocks_are_reported_as_its_own_and_with_no_salt(vllm):
    prompt = tiny.prompt(15, 140)
    for tenant in "ab":
        vllm.run_warm(prompt, tokens=1, transfer={"tenant": tenant})
    reported = vllm.router.catch_up().values()
    assert sorted(block["tokens"] for block in reported) == sorted(2 * blocks(prompt))
    assert vllm.router.agrees_with_vllm()
    assert [block["extra"] for block in reported] == [None] * 8


def test_a_block_stays_until_the_last_chunk_that_has_it_leaves(vllm, client, monkeypatch):
    first = tiny.prompt(2, 300)
    second, saves, save = first[:200] + tiny.prompt(3, 100), [], vllm.worker._save
    monkeypatch.setattr(vllm.worker, "_save", lambda chunks: saves.append(chunks) or save(chunks))
    assert heard(vllm, first) == blocks(first)
    assert heard(vllm, second, first) == blocks(first, second)
    assert client.remove(saves[0].keys[1:]) == 1
    assert heard(vllm) == blocks(second)
    turn_over(client, "others", 16 << 20)
    assert heard(vllm) == []


def test_only_what_a_save_committed_is_reported(vllm, monkeypatch):
    prompt, save = tiny.prompt(4, 400), vllm.worker._save

    def cut_short(chunks):
        del chunks.keys[1:], chunks.tables[1:]
        return save(chunks)

    monkeypatch.setattr(vllm.worker, "_save", cut_short)
    assert heard(vllm, prompt) == blocks(prompt[:128])


def test_a_chunk_that_left_before_its_rank_answered_is_not_reported(vllm, client, monkeypatch):
    reporter, save, answer = (
        vllm.scheduler.connector._scheduler.reporter,
        vllm.worker._save,
        threading.Event(),
    )
    before = reporter.position

    def save_and_lose(chunks):
        saved = save(chunks).wait()
        client.remove(chunks.keys[1:])
        answer.wait(60)
        return saved

    monkeypatch.setattr(vllm.worker, "_save", lambda chunks: Staged(lambda: save_and_lose(chunks)))
    vllm.run_warm(prompt := tiny.prompt(5, 300), tokens=1)
    eventually(lambda: vllm.router.step() and reporter.position != before)
    answer.set()
    assert heard(vllm) == blocks(prompt[:128])


def test_an_engine_does_not_step_for_ever_for_a_lost_receipt(vllm, monkeypatch):
    monkeypatch.setattr(vllm.worker, "start_saves", lambda step: None)
    monkeypatch.setattr(_events, "_RECEIPT_SECONDS", 0.1)
    assert heard(vllm, tiny.prompt(6, 200)) == []


def test_a_full_table_takes_new_chunks_only_as_others_leave(vllm, sidecar, monkeypatch):
    monkeypatch.setattr(vllm.scheduler.connector._scheduler.reporter._reported, "_most_chunks", 2)
    first, second = tiny.prompt(7, 400), tiny.prompt(8, 200)
    assert heard(vllm, first) == heard(vllm, second) == blocks(first[:256])
    sidecar.run("clear")
    assert heard(vllm, second) == blocks(second)


def test_all_that_stands_is_reported_again_for_a_router_that_has_restarted(vllm, monkeypatch):
    first = tiny.prompt(13, 300)
    second = first[:200] + tiny.prompt(14, 100)
    heard(vllm, first, second)
    known, reporter = vllm.router.cached, vllm.scheduler.connector._scheduler.reporter
    vllm.router.restart()
    assert heard(vllm) == []
    monkeypatch.setattr(_events, "_REPEATED_IN_A_STEP", 1)
    reporter._repeated_at -= 3600
    assert heard(vllm) == blocks(first, second) and vllm.router.cached == known


@pytest.mark.parametrize("reset_connector", [False, True])
def test_a_reset_withdraws_everything_until_it_is_used_again(vllm, reset_connector):
    prompt = tiny.prompt(9, 300)
    assert heard(vllm, prompt) == blocks(prompt)
    if reset_connector:
        assert vllm.scheduler.reset_connector_cache()
    else:
        assert vllm.llm.reset_prefix_cache()
    assert heard(vllm) == []
    assert heard(vllm, prompt) == blocks(prompt)


@pytest.mark.parametrize("fault", ["restarted", "frozen"])
def test_a_fault_of_the_sidecar_withdraws_everything_until_it_is_hit_again(vllm, sidecar, fault):
    first, second = tiny.prompt(10, 300), tiny.prompt(11, 300)
    assert heard(vllm, first, second) == blocks(first, second)
    if fault == "restarted":
        sidecar.restart()
    else:
        sidecar.send(signal.SIGSTOP)
        try:
            assert heard(vllm) == []
        finally:
            sidecar.send(signal.SIGCONT)
    eventually(lambda: heard(vllm, first) == blocks(first))


def test_an_engine_whose_events_fail_serves_on_and_comes_to_rest(vllm, monkeypatch):
    half = vllm.scheduler.connector._scheduler
    # It is put back after the test.
    monkeypatch.setattr(half.saves, "reporter", half.reporter)
    monkeypatch.setattr(half.reporter, "take", lambda: 1 / 0)
    prompt = tiny.prompt(12, 300)
    assert [vllm.hit(prompt), vllm.hit(prompt)] == [0, 256]
    assert not vllm.router.catch_up() and vllm.stats()["engine_errors"] == 1
