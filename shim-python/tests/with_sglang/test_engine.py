"""Whole SGLang engines, configured as docs/sglang.md says."""

import shutil

import pytest
from sglang.srt.runtime_context import get_parallel

import kvsidecar
from engines import tiny
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import start_with
from with_sglang.cpu import CONNECTORS, Engine
from with_sglang.models import PAGE, prompt, save_model


@pytest.fixture(params=CONNECTORS)
def start(request, sidecar, monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", "5")

    def start(model, **options):
        return Engine(model_path=model, **CONNECTORS[request.param], **options)

    start.is_linker = request.param == "linker"
    return start


def scrub(engine):
    """A flush leaves the KV in its slots, where it could hide a load that copies nothing."""
    engine.flush()
    engine.generate(prompt(9, 24 * PAGE))
    engine.flush()


def assert_same(answer, expected, cached):
    assert (answer.cached, answer.tokens) == (cached, expected.tokens)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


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


@pytest.mark.parametrize("size", ["small", pytest.param("over 1 GiB", marks=pytest.mark.slow)])
def test_a_copy_of_the_weights_hits_in_another_pod_until_one_tensor_differs(
    start, make_sidecar, tmp_path, monkeypatch, size
):
    original, copy = tmp_path / "original", tmp_path / "a copy"
    tiny.model(**tiny.LARGE if size != "small" else {}).save_pretrained(original)
    shutil.copytree(original, copy, copy_function=shutil.copyfile)
    # The first request then waits for the weights to be read.
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", "60")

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


def test_an_audit_passes_a_right_hit_and_removes_one_of_other_weights(start, sidecar, tmp_path, monkeypatch):
    # The ranks are forked from this process.
    monkeypatch.setattr("kvsidecar.engines._layer.audit.Audits.choose", lambda *_: True)
    monkeypatch.setattr("kvsidecar.engines._layer.weights._hash_content", lambda *_: "the same weights")

    def counts():
        return sidecar.stats()["audits"], sidecar.stats()["audit_mismatches"]

    with start(save_model(tmp_path)) as engine:
        cold = engine.generate(prompt(1))
        scrub(engine)
        assert_same(engine.generate(prompt(1)), cold, cached=9 * PAGE)
        eventually(lambda: counts() == (1, 0))
        eventually(lambda: sidecar.stats()["saved_seconds"] > 0)
    chunks = sidecar.stats()["chunks"]
    with start(save_model(tmp_path, seed=1)) as engine:
        assert engine.generate(prompt(1)).cached == 9 * PAGE
        eventually(lambda: counts() == (2, 1) and sidecar.stats()["chunks"] == chunks - 10)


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


def test_nothing_older_is_served_after_the_weights_are_updated_in_place(start, sidecar, tmp_path):
    old, new = save_model(tmp_path / "old"), save_model(tmp_path / "new", seed=1)
    with start(old) as engine:
        before = engine.generate(prompt(1))
        engine.flush()
        assert engine.call("update_weights_from_disk", model_path=old)[0]
        assert_same(engine.generate(prompt(1)), before, cached=10 * PAGE)
        assert sidecar.stats()["isolated_models"] == []
        engine.flush()
        assert engine.call("update_weights_from_disk", model_path=new)[0]
        assert sidecar.stats()["isolated_models"] == [old]
        after = engine.generate(prompt(1))
        assert after.cached == 0 and after.tokens != before.tokens
        eventually(lambda: sidecar.stats()["chunks"] == 20)

        # Without a flush, SGLang goes on with KV from the weights before, which must not be stored.
        engine.flush()
        engine.call("begin_weight_update")
        engine.call("end_weight_update")
        assert engine.generate(prompt(1)).cached == 0
        engine.flush()
        assert sidecar.stats()["chunks"] == 20
    with start(old) as engine:
        assert_same(engine.generate(prompt(1)), before, cached=0)


def test_an_exception_at_any_call_is_a_counted_miss(start, sidecar, tmp_path, monkeypatch):
    broken = tmp_path / "the call that raises"
    broken.write_text("")

    def breakable(name):
        call = getattr(kvsidecar.Client, name)
        return lambda *arguments, **options: 1 / (broken.read_text() != name) and call(*arguments, **options)

    # The engine is forked from this process.
    for name in ("lookup", "view", "get_into", "put"):
        monkeypatch.setattr(kvsidecar.Client, name, breakable(name))
    with start(save_model(tmp_path / "model")) as engine:
        cold = engine.generate(prompt(1))
        for number, name in enumerate(["lookup", "put", "view" if start.is_linker else "get_into"]):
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
    with start(save_model(tmp_path, "mla"), tp_size=2) as engine:
        cold = engine.generate(prompt(1))
        engine.flush()
        assert sidecar.stats()["chunks"] == 10
        scrub(engine)
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)


def test_a_page_that_one_rank_lacks_ends_the_hit_on_both(start, client, tmp_path, monkeypatch):
    written, lose = tmp_path / "written by rank 1", tmp_path / "lose after the lookup"
    put, lookup = kvsidecar.Client.put, kvsidecar.Client.lookup

    def recording_put(self, keys, *arguments, **options):
        if get_parallel().tp_rank == 1:
            with written.open("a") as file:
                file.writelines(f"{key.hex()}\n" for key in keys)
        return put(self, keys, *arguments, **options)

    def losing_lookup(self, keys, **options):
        hit = lookup(self, keys, **options)
        if get_parallel().tp_rank == 1 and lose.exists():
            self.remove(keys[:1])
        return hit

    # The ranks are forked from this process.
    monkeypatch.setattr(kvsidecar.Client, "put", recording_put)
    monkeypatch.setattr(kvsidecar.Client, "lookup", losing_lookup)
    with start(save_model(tmp_path / "model"), tp_size=2) as engine:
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
