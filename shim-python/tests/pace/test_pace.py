"""vLLM's real scheduler and our real connector, with a GPU's timing staged. Time is counted in steps."""

import os
import re
import signal
from types import SimpleNamespace

import pytest
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvsidecar.engines.vllm import _lookups, _saves
from rigs import calls, stores
from rigs.chunks import MIB, turn_over
from rigs.harness import ROOT, Sidecar, eventually
from rigs.paced import device, engine
from rigs.paced.device import DEVICE
from rigs.paced.engine import prompt
from rigs.tiered import start_with

CHUNK, CACHE_TOKENS, POOL = 128, 80_000, 128 * MIB


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with stores.make("valkey", tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


@pytest.fixture(scope="module")
def sidecar(valkey):
    with Sidecar(size=POOL) as sidecar:
        start_with(sidecar, valkey.url())
        eventually(lambda: sidecar.stats()["capacity_bytes"] == POOL)
        yield sidecar


@pytest.fixture(scope="class")
def started(sidecar):
    with engine.start(engine.ours(sidecar.socket, share="exact", older_keys=False), CACHE_TOKENS) as vllm:
        yield vllm


@pytest.fixture
def vllm(started, monkeypatch):
    # A busy machine must neither make a lookup late, nor have a tier declined.
    monkeypatch.setattr(_lookups, "_PATIENCE", 60)
    monkeypatch.setattr("kvsidecar.engines._layer.prefill.PrefillRate.seconds", lambda rate, tokens: 600.0)
    monkeypatch.setattr(DEVICE, "copy_steps", 0.3)
    started.step()
    yield started
    started.abort_all()


def keep_busy(vllm, requests=4):
    for number in range(requests):
        vllm.add(prompt(1000 + number, 20 + number), answer=10_000)
    vllm.settle()


def steps_of_a_hit(vllm, tokens):
    vllm.settle()
    vllm.forget()
    steps, computed = vllm.first_token(tokens)
    assert computed <= CHUNK
    return steps


def written_and_read(vllm, sidecar):
    vllm.settle()
    with sidecar.client() as client:
        assert client.flush()
    stats = sidecar.stats()
    return stats["written_bytes"], stats["tiers"][0]["written_chunks"], stats["tiers"][0]["read_chunks"]


def empty_the_pool(sidecar):
    with sidecar.client() as client:
        turn_over(client, os.urandom(8), 2 * POOL)
        client.flush()


class TestOurs:
    def test_a_hit_takes_four_steps_and_a_longer_copy_adds_only_its_own_time(self, vllm):
        keep_busy(vllm)
        vllm.first_token(tokens := prompt(1, 4000))
        assert steps_of_a_hit(vllm, tokens) == pytest.approx(4)
        DEVICE.copy_steps += 6
        assert steps_of_a_hit(vllm, tokens) == pytest.approx(4 + 6)

    def test_an_idle_rank_never_waits_for_a_load_since_other_ranks_would_wait_for_it(self, vllm, monkeypatch):
        vllm.first_token(tokens := prompt(2, 1000))
        vllm.settle()
        were_done, wait = [], device.Staged.wait
        monkeypatch.setattr(
            device.Staged, "wait", lambda one, *most: were_done.append(one.done()) or wait(one)
        )
        DEVICE.copy_steps = 3
        assert steps_of_a_hit(vllm, tokens) > 3
        assert were_done and all(were_done)

    def test_saves_are_planned_only_for_the_requests_that_complete_a_chunk(self, vllm, sidecar, monkeypatch):
        keep_busy(vllm, 64)
        before = written_and_read(vllm, sidecar)[1]
        planned, plan = [], _saves.Saves.plan
        monkeypatch.setattr(_saves.Saves, "plan", lambda *arguments: planned.append(1) or plan(*arguments))
        for _ in range(CHUNK):
            vllm.step()
        assert len(planned) <= 3 * 64
        vllm.abort_all()
        assert written_and_read(vllm, sidecar)[1] - before == 64

    def test_python_does_nothing_for_each_chunk_of_a_prompt(self, vllm):
        def count(length):
            with calls.counted() as made:
                vllm.first_token(tokens := prompt(length, length))
                steps_of_a_hit(vllm, tokens)
            return len(made)

        keep_busy(vllm, 1)
        few, many = count(2 * CHUNK + 1), count(62 * CHUNK + 1)
        # The steps are as many, but each may differ in what it finds done.
        assert many - few < 5 * 60

    def test_a_prompt_that_the_engine_holds_is_neither_read_nor_written_again(self, vllm, sidecar):
        vllm.first_token(tokens := prompt(3, 48 * CHUNK + 20))
        written_and_read(vllm, sidecar)
        empty_the_pool(sidecar)
        before = written_and_read(vllm, sidecar)
        for _ in range(3):
            assert vllm.first_token(tokens)[1] <= CHUNK
        assert written_and_read(vllm, sidecar) == before

    def test_only_what_the_engine_lacks_is_read(self, vllm, sidecar):
        vllm.first_token(tokens := prompt(4, 48 * CHUNK + 20))
        written_and_read(vllm, sidecar)
        vllm.forget()
        vllm.first_token(tokens[: 40 * CHUNK + 1])
        empty_the_pool(sidecar)
        _, written, read = written_and_read(vllm, sidecar)
        assert vllm.first_token(tokens)[1] <= CHUNK
        assert written_and_read(vllm, sidecar)[1:] == (written, read + 8)

    def test_a_held_prompt_that_is_stored_nowhere_is_saved_again(self, vllm, sidecar):
        vllm.first_token(tokens := prompt(5, 48 * CHUNK + 20))
        written_and_read(vllm, sidecar)
        sidecar.run("clear", "--everywhere")
        before = written_and_read(vllm, sidecar)[1]
        assert vllm.first_token(tokens)[1] <= CHUNK
        assert written_and_read(vllm, sidecar)[1] - before == 48

    def test_requests_that_wait_for_no_lookup_are_all_saved(self, vllm, sidecar, valkey, monkeypatch):
        monkeypatch.setattr(_lookups, "_PATIENCE", 0.005)
        vllm.first_token(prompt(6, 20))
        before = written_and_read(vllm, sidecar)[1]
        valkey.send(signal.SIGSTOP)
        try:
            requests = [vllm.add(prompt(100 + number, CHUNK + 20), prompt_logprobs=1) for number in range(48)]
            while not all(request.is_finished() for request in requests):
                vllm.step()
        finally:
            valkey.send(signal.SIGCONT)
        assert written_and_read(vllm, sidecar)[1] - before == 48


def test_a_hit_in_vllms_own_offloading_takes_a_step_more():
    with engine.start(engine.offloading(CACHE_TOKENS), CACHE_TOKENS) as vllm:
        keep_busy(vllm)
        vllm.first_token(tokens := prompt(1, 4000))
        assert steps_of_a_hit(vllm, tokens) == pytest.approx(5)


def test_with_the_manuals_flag_vllm_accepts_a_connector_beside_expandable_segments(monkeypatch):
    def verify(*flags):
        model = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
        config = SimpleNamespace(kv_transfer_config=SimpleNamespace(kv_connector="ours"), model_config=model)
        VllmConfig._verify_kv_transfer_compat(config)

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with pytest.raises(ValueError, match="expandable_segments"):
        verify()
    verify(re.search(r"expandable_segments:True[^.]*`(--[a-z-]+)`", (ROOT / "docs/vllm.md").read_text())[1])
