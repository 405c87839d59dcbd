"""Whole SGLang engines, configured as docs/sglang.md says."""

import shutil

import pytest
import torch
from sglang.srt.runtime_context import get_parallel

import kvsidecar
from engines import tiny
from kvsidecar.engines._layer.client import EngineClient
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import start_with
from with_sglang.launches import assert_same, scrub
from with_sglang.models import PAGE, PAGE_BYTES, prompt, save_model

pytest_plugins = ["with_sglang.launches"]


@pytest.mark.parametrize("kind", ["mha", "mla", "swa"])
def test_a_restarted_engine_answers_from_the_sidecar_with_the_same_tokens(start, sidecar, tmp_path, kind):
    model = save_model(tmp_path, kind)
    with start(model) as engine:
        cold = engine.generate(prompt(1))
        engine.flush()
    assert cold.cached == 0
    with start(model) as engine:
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)
        assert eventually(lambda: sidecar.stats()["hit_tokens"]) >= 10 * PAGE
    assert sidecar.stats()["engine_errors"] == 0


@pytest.mark.parametrize("size", ["small", pytest.param("over 1 GiB", marks=pytest.mark.slow)])
def test_a_copy_of_the_weights_hits_in_another_pod_until_one_tensor_differs(
    start, make_sidecar, tmp_path, monkeypatch, size
):
    original, copy = tmp_path / "original", tmp_path / "a copy"
    tiny.model(**tiny.LARGE if size != "small" else {}).save_pretrained(original)
    shutil.copytree(original, copy, copy_function=shutil.copyfile)

    def generate(model):
        sidecar = start_with(make_sidecar(page_size="4KiB"), valkey.url())
        monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
        with start(str(model)) as engine, sidecar.client() as client:
            answer = engine.generate(prompt(1))
            engine.flush()
            assert client.flush()
        return answer

    with stores.make("valkey", tmp_path) as valkey:
        cold = generate(original)
        assert cold.cached == 0
        assert_same(generate(copy), cold, cached=10 * PAGE)
        tiny.change_one_tensor(copy)
        assert generate(copy).cached == 0


def test_a_restarted_engine_restores_a_mamba_hybrids_state_as_its_own_cache_would(
    start, sidecar, tmp_path, monkeypatch
):
    # Older releases cannot keep a float32 model's convolution state in their default, bfloat16.
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float32")
    model, tokens = save_model(tmp_path, "mamba 2"), prompt(1, 4 * PAGE + 5)
    with start(model, max_mamba_cache_size=24) as engine:
        cold, own = engine.generate(tokens), engine.generate(tokens)
        engine.flush()
    assert (cold.cached, own.cached, own.tokens) == (0, 4 * PAGE, cold.tokens)
    with start(model, max_mamba_cache_size=24) as engine:
        assert_same(engine.generate(tokens), own, cached=own.cached)
    assert sidecar.stats()["engine_errors"] == 0


def test_no_audited_answer_rests_on_the_cache_even_if_that_is_wrong(start, sidecar, tmp_path, monkeypatch):
    model, wrong = save_model(tmp_path / "model"), tmp_path / "the next pages are wrong"
    put = kvsidecar.Client.put

    def spoiling_put(self, keys, buffers, **options):
        if wrong.exists():
            buffers = [torch.full((PAGE_BYTES // 4,), 3.0) for _ in keys]
        return put(self, keys, buffers, **options)

    def counts():
        return sidecar.stats()["audits"], sidecar.stats()["audit_mismatches"]

    # The engine is forked from this process.
    monkeypatch.setattr(kvsidecar.Client, "put", spoiling_put)
    # SGLang's storage batches have 128 pages.
    long = prompt(2, 130 * PAGE + 5)
    with start(model, audit=1, share="exact", max_total_tokens=4096) as engine:
        cold = engine.generate(prompt(1))
        scrub(engine)
        right = engine.generate(prompt(1))
        eventually(lambda: counts() == (1, 0))
        engine.flush()
        chunks = sidecar.stats()["chunks"]

        wrong.touch()
        long_cold = engine.generate(long)
        engine.flush()
        wrong.unlink()
        assert sidecar.stats()["chunks"] == chunks + 130
        assert_same(engine.generate(long), long_cold, cached=0)
        assert_same(right, cold, cached=0)
        eventually(lambda: counts() == (2, 1))
        engine.flush()
        assert sidecar.stats()["chunks"] < chunks + 130


def test_answers_are_right_through_partial_hits_salts_batches_and_an_outage(start, sidecar, tmp_path):
    first, second = prompt(1), prompt(2)
    branch = first[: 4 * PAGE + 3] + prompt(3, 3 * PAGE)
    with start(save_model(tmp_path), chunked_prefill_size=4 * PAGE) as engine:
        # The salt makes these answers cold, and keeps them from being reused below.
        cold = {}
        for number, tokens in enumerate([first, second, branch, first[: 10 * PAGE]]):
            cold[tuple(tokens)] = engine.generate(tokens, cache_salt=f"cold {number}")
        assert not any(answer.cached for answer in cold.values())

        def check(tokens, cached, **request):
            assert_same(engine.generate(tokens, **request), cold[tuple(tokens)], cached)

        scrub(engine)
        check(first, cached=0, cache_salt="another")
        check(first, cached=0)
        check(second, cached=0)

        scrub(engine)
        # A whole cached prompt leaves a token to compute, and so its last page.
        check(first[: 10 * PAGE], cached=9 * PAGE)

        scrub(engine)
        check(branch, cached=4 * PAGE)
        # SGLang now holds four of these pages, and loads the other six.
        check(first, cached=10 * PAGE)

        scrub(engine)
        for answer, tokens in zip(engine.generate_all([first, second]), [first, second], strict=True):
            assert_same(answer, cold[tuple(tokens)], cached=10 * PAGE)
        engine.flush()
        eventually(lambda: sidecar.stats()["views"] == sidecar.stats()["pins"] == 0)

        sidecar.stop()
        check(first, cached=0)
        sidecar.start()

        def hits_again():
            engine.flush()
            return engine.generate(second).cached

        eventually(hits_again)
        scrub(engine)
        check(second, cached=10 * PAGE)


def test_an_exception_at_any_call_is_a_counted_miss(start, sidecar, tmp_path, monkeypatch):
    broken = tmp_path / "the call that raises"
    broken.write_text("")

    def breakable(name):
        call = getattr(EngineClient, name)
        return lambda *arguments, **options: 1 / (broken.read_text() != name) and call(*arguments, **options)

    # The engine is forked from this process.
    for name in ("find", "view_all", "get_into", "put"):
        monkeypatch.setattr(EngineClient, name, breakable(name))
    with start(save_model(tmp_path / "model")) as engine:
        cold = engine.generate(prompt(1))
        for number, name in enumerate(["find", "put", "view_all" if start.is_linker else "get_into"]):
            scrub(engine)
            errors = sidecar.stats()["engine_errors"]
            broken.write_text(name)
            assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE if name == "put" else 0)
            assert_same(engine.generate(prompt(1), cache_salt=str(number)), cold, cached=0)
            engine.flush()
            broken.write_text("")
            eventually(lambda errors=errors: sidecar.stats()["engine_errors"] > errors)
        eventually(lambda: sidecar.stats()["views"] == sidecar.stats()["pins"] == 0)
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)


def test_two_ranks_share_one_copy_of_mla(start, sidecar, tmp_path):
    with start(save_model(tmp_path, "mla"), share="exact", tp_size=2) as engine:
        cold = engine.generate(prompt(1))
        engine.flush()
        assert sidecar.stats()["chunks"] == 10
        scrub(engine)
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)


def test_a_page_that_one_rank_lacks_ends_the_hit_on_both(start, client, tmp_path, monkeypatch):
    written, lose = tmp_path / "written by rank 1", tmp_path / "lose after the lookup"
    put, find = kvsidecar.Client.put, EngineClient.find

    def recording_put(self, keys, *arguments, **options):
        if get_parallel().tp_rank == 1:
            with written.open("a") as file:
                file.writelines(f"{key.hex()}\n" for key in keys)
        return put(self, keys, *arguments, **options)

    def losing_find(self, chains, *arguments):
        matches = find(self, chains, *arguments)
        if get_parallel().tp_rank == 1 and lose.exists():
            own, _ = chains[0]
            self.remove(own[:1])
        return matches

    # The ranks are forked from this process.
    monkeypatch.setattr(kvsidecar.Client, "put", recording_put)
    monkeypatch.setattr(EngineClient, "find", losing_find)
    with start(save_model(tmp_path / "model"), share="exact", tp_size=2) as engine:
        cold = engine.generate(prompt(1))
        engine.flush()
        assert client.stats()["chunks"] == 20
        scrub(engine)
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)

        scrub(engine)
        assert client.remove([bytes.fromhex(written.read_text().split()[6])]) == 1
        assert_same(engine.generate(prompt(1)), cold, cached=6 * PAGE)

        scrub(engine)
        lose.touch()
        assert_same(engine.generate(prompt(1)), cold, cached=0)
