"""Engines of one fleet: copies of the weights, a prefiller and its decoder, and ranks with a sidecar each."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from engines import tiny
from engines.vllm_engine import OPTIONS, always_load, engine, greedy
from kvsidecar.engines._layer import digests
from rigs import stores
from rigs.harness import eventually
from rigs.network import own_loopback
from rigs.tiered import holds_nothing, start_with

PROMPT = tiny.prompt(0, 400)


@pytest.fixture
def valkey(tmp_path, monkeypatch):
    always_load(monkeypatch)
    with stores.make("valkey", tmp_path) as valkey:
        yield valkey


@pytest.mark.parametrize("size", ["small", pytest.param("over 1 GiB", marks=pytest.mark.slow)])
def test_a_copy_of_the_weights_hits_in_another_pod_until_one_tensor_differs(
    make_sidecar, tmp_path, valkey, size
):
    original, copy = tmp_path / "original", tmp_path / "a copy"
    tiny.model(**tiny.LARGE if size != "small" else {}).save_pretrained(original)
    shutil.copytree(original, copy, copy_function=shutil.copyfile)

    def hit(model, **options):
        sidecar = start_with(make_sidecar(), valkey.url())
        with engine(model, sidecar, {"timeout": 30}, **options) as vllm, sidecar.client() as client:
            ((tokens, cached),) = vllm.run(PROMPT, tokens=2)
            vllm.settle()
            assert client.flush()
        return tokens, cached

    tokens, cached = hit(original)
    assert (cached, hit(copy, served_model_name="another name")) == (0, (tokens, 384))
    tiny.change_one_tensor(copy)
    assert hit(copy)[1] == 0


def test_an_engine_caches_from_its_first_request_on_while_its_files_are_still_being_read(
    sidecar, tmp_path, monkeypatch
):
    tiny.model().save_pretrained(tmp_path)
    may_read, read = threading.Event(), digests.read
    monkeypatch.setattr(digests, "read", lambda file: may_read.wait() and read(file))
    with engine(tmp_path, sidecar) as vllm:
        assert [vllm.hit(PROMPT, tokens=1), vllm.hit(PROMPT, tokens=1)] == [0, 384]
        may_read.set()


def prefill(vllm, prompts, **parameters):
    """What a proxy does first. It returns what it would hand to the decoder."""
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = vllm.llm.generate(requests, greedy(1, {"do_remote_decode": True} | parameters), use_tqdm=False)
    vllm.settle()
    promises = [json.loads(json.dumps(output.kv_transfer_params)) for output in outputs]
    # With this, the decoder would report the prefiller's cached tokens in place of its own.
    return [promise | {"remote_prefill_cached_tokens": None} for promise in promises]


def decode(vllm, prompts, promises):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = vllm.llm.generate(requests, [greedy(4, promise) for promise in promises], use_tqdm=False)
    return [(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]


@pytest.mark.parametrize("kind", ["llama", "windows", "mamba 2"])
def test_a_decoder_waits_for_all_that_was_promised_and_computes_one_block_at_most(
    make_sidecar, tmp_path, valkey, kind
):
    tiny.model(**tiny.HYBRIDS.get(kind, {})).save_pretrained(model := tmp_path / "model")
    options = OPTIONS.get(kind, {}) | ({} if kind == "mamba 2" else {"block_size": 32})
    prompts = [tiny.prompt(length, length) for length in (20, 100, 256, 300, 370)]
    first, second = (start_with(make_sidecar(), valkey.url()) for _ in range(2))
    valkey.client.execute_command("CLIENT", "PAUSE", 600_000, "WRITE")
    with engine(model, first, role="kv_producer", **options) as vllm:
        promises = prefill(vllm, prompts)
    with engine(model, second, {"promise_timeout": 60, "audit": 1}, role="kv_consumer", **options) as vllm:
        expected = vllm.expect(*prompts, tokens=4)
        before = vllm.stats()["lookups"]
        half = vllm.scheduler.connector._scheduler
        wait, missing = half._promises.wait, []

        def let_the_writes_in(request, count_missing):
            missing.append(count_missing())
            valkey.client.execute_command("CLIENT", "UNPAUSE")
            wait(request, count_missing)

        half._promises.wait = let_the_writes_in
        hits = [(len(prompt) - 1) // half._paging.alignment * half._paging.alignment for prompt in prompts]
        assert decode(vllm, prompts, promises) == list(zip(expected, hits, strict=True))
        assert any(missing) and vllm.stats()["engine_errors"] == 0
        assert vllm.stats()["lookups"] - before <= 2 * len(prompts), "waiting counts as no miss"
        eventually(lambda: holds_nothing(second))


def test_a_decoder_of_another_kind_takes_all_that_was_promised_once_it_has_proved_the_prefiller(
    sidecar, tmp_path
):
    tiny.model().save_pretrained(tmp_path)
    prompts = [tiny.prompt(length, length) for length in (100, 70, 256, 330)]
    with engine(tmp_path, sidecar, {"share": "proved"}, role="kv_producer", block_size=64) as vllm:
        vllm.scheduler.connector._scheduler.family.wait()
        promises = prefill(vllm, [PROMPT, *prompts])
    with engine(tmp_path, sidecar, {"share": "proved"}, role="kv_consumer", block_size=32) as vllm:
        vllm.scheduler.connector._scheduler.family.wait()
        proof, *expected = vllm.expect(PROMPT, *prompts, tokens=4)
        assert decode(vllm, [PROMPT], promises[:1]) == [(proof, 0)]
        vllm.settle()
        hits = [(len(prompt) - 1) // 64 * 64 for prompt in prompts]
        assert decode(vllm, prompts, promises[1:]) == list(zip(expected, hits, strict=True))


def test_a_decoder_is_told_the_requests_tenant(sidecar, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with engine(tmp_path, sidecar, block_size=32) as vllm:
        promises = prefill(vllm, [PROMPT], tenant="a")
        vllm.llm.reset_prefix_cache()
        ((_, cached),) = decode(vllm, [PROMPT], promises)
        vllm.settle()
    assert cached == (len(PROMPT) - 1) // 32 * 32
    assert [row["name"] for row in sidecar.stats()["tenants"] if row["chunks"]] == ["a"]


def test_a_decoder_computes_what_a_dead_prefiller_or_a_stranger_promised(make_sidecar, tmp_path, caplog):
    tiny.model().save_pretrained(tmp_path)
    with engine(tmp_path, first := make_sidecar().start(), role="kv_producer", block_size=32) as vllm:
        (promise,) = prefill(vllm, [PROMPT])
        ((expected, _),) = vllm.run(PROMPT, tokens=4)
    first.stop()
    second = make_sidecar().start()
    with engine(tmp_path, second, {"promise_timeout": 0.5}, role="kv_consumer", block_size=32) as vllm:
        odd = [
            {"tokens": 384, "identity": "another"},
            promise["kvsidecar"] | {"tokens": 10**18},
            {"tokens": "x"},
            7,
        ]
        for one in [promise, *({"kvsidecar": one} for one in odd)]:
            vllm.llm.reset_prefix_cache()
            assert decode(vllm, [PROMPT], [one]) == [(expected, 0)]
        assert vllm.stats()["engine_errors"] == 0
    assert "has not come in 0.5 s" in caplog.text and "a prefiller has other keys" in caplog.text


def test_beside_nixl_in_either_order_it_hits_and_a_sidecar_killed_in_a_load_fails_no_request(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    path = os.pathsep.join([*sys.path, os.environ["KVSIDECAR_DEV_NIXL"]])
    with own_loopback():
        command = [sys.executable, "-m", "engines.vllm_nixl", tmp_path]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=300)
    assert json.loads((tmp_path / "hits").read_text()) == [[0, 384, 0]] * 2


def test_ranks_with_a_sidecar_each_hit_what_both_have(make_sidecar, tmp_path, ranks, monkeypatch):
    tiny.model(num_key_value_heads=1).save_pretrained(tmp_path)
    first, second = make_sidecar().start(), make_sidecar().start()
    monkeypatch.setenv("KVSIDECAR_SOCKET", first.socket)
    monkeypatch.setenv("SECOND_SOCKET", second.socket)
    options = {"tensor_parallel_size": 2, "worker_cls": "engines.vllm_second_node.Worker"}
    with engine(tmp_path, first, {"socket": None}, distributed_executor_backend="mp", **options) as vllm:
        ((expected, _),) = vllm.run(PROMPT)
        vllm.settle()
        assert [one.stats()["chunks"] for one in (first, second)] == [3, 3], "each node has the one KV head"
        assert vllm.run(PROMPT) == [(expected, 384)]
        second.run("clear")
        assert vllm.hit(PROMPT[:200]) == 0
        assert vllm.run(PROMPT) == [(expected, 128)]
        vllm.settle()
        assert vllm.llm.reset_prefix_cache(reset_connector=True)
        assert vllm.hit(PROMPT) == 384
        eventually(lambda: holds_nothing(first) and holds_nothing(second))
        second.stop()
        assert vllm.run(PROMPT) == [(expected, 0)]
