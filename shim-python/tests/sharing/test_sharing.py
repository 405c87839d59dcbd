"""Real engines of unlike kinds hit each other's chunks. It needs both the oldest engines and the newest."""

import contextlib
import functools
import itertools
import json
import shutil
import signal
import time
from functools import partial

import pytest

from engines import tiny
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import start_with
from sharing.hosts import Host

HIT = 256
SEEDS = itertools.count()
MLA = {
    "kind": "deepseek_v2",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "head_dim": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 1024,
    },
}
MODELS = {
    "four heads": {"num_attention_heads": 4, "num_key_value_heads": 4},
    "one head": {"num_key_value_heads": 1},
    "windows": {"sliding_window": 250, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mla": MLA,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, folder in folders.items():
        tiny.model(**MODELS[name]).save_pretrained(folder)
    # SGLang knows when it began to load only to the second.
    time.sleep(2)
    return folders


@pytest.fixture(scope="module")
def host():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *kind: stack.enter_context(contextlib.closing(Host(*kind))))


@pytest.fixture
def vllm(host):
    return lambda release="oldest", **options: partial(host("vllm", release).launch, **options)


@pytest.fixture
def sglang(host):
    return lambda release="newest", **options: partial(host("sglang", release).launch, **options)


def prompts(count):
    return [tiny.prompt(next(SEEDS), HIT + 4) for _ in range(count)]


def cached(answers):
    return [answer.cached for answer in answers]


def relay(model, sidecar, *launches):
    """Each launch hits what the one before has stored, after one request for the proof."""
    stored = []
    for number, launch in enumerate(launches):
        fresh = prompts(2) if number < len(launches) - 1 else []
        answers = launch(model, sidecar, stored + fresh, cold=True)
        assert cached(answers) == [0, HIT][: len(stored)] + [0] * len(fresh), f"launch {number}"
        assert all(answer.tokens == answer.cold for answer in answers if answer.cached), f"launch {number}"
        stored = fresh
    assert sidecar.stats()["engine_errors"] == sidecar.stats()["audits"] == 0


def test_between_the_oldest_vllm_and_the_newest(vllm, models, sidecar):
    relay(models["four heads"], sidecar, vllm("oldest"), vllm("newest"), vllm("oldest"))


def test_between_vllms_rank_counts_and_block_sizes(vllm, models, sidecar):
    launches = [vllm(block_size=128), vllm(ranks=2), vllm(), vllm(block_size=128), vllm()]
    relay(models["four heads"], sidecar, *launches)


def test_between_vllms_with_sliding_windows(vllm, models, sidecar):
    relay(models["windows"], sidecar, vllm(block_size=128), vllm("newest"), vllm(block_size=64))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one head", "windows"])
def test_between_vllms_rank_counts_with_other_models(vllm, models, sidecar, kind):
    relay(models[kind], sidecar, vllm(), vllm("newest", ranks=2), vllm())


def test_between_vllm_and_sglang(vllm, sglang, models, sidecar):
    small_pages = sglang(connector="hicache", ranks=2, page_size=16)
    relay(models["four heads"], sidecar, vllm("newest"), sglang(), vllm(block_size=128), small_pages, vllm())


def test_a_new_pod_on_the_newest_vllm_warms_itself_from_a_pod_on_the_oldest(
    vllm, models, make_sidecar, tmp_path
):
    model, stored = models["four heads"], prompts(2)
    with stores.make("valkey", tmp_path) as valkey:
        old = start_with(make_sidecar(), valkey.url(), warm="on")
        vllm("oldest")(model, old, stored)
        chunks = old.stats()["chunks"]
        assert old.stop(signal.SIGTERM) == 0
        new = start_with(make_sidecar(), valkey.url(), warm="on")
        eventually(lambda: new.stats()["warmed_chunks"] == chunks)
        proof, hit = vllm("newest")(model, new, stored, cold=True)
        assert (proof.cached, hit.cached, hit.tokens) == (0, HIT, hit.cold)
        (traffic,) = new.stats()["traffic"]
        assert [source["hit_tokens"] for source in traffic["sources"]] == [HIT, 0]


def test_a_cold_pod_hits_another_engines_ranks_through_valkey(vllm, sglang, models, make_sidecar, tmp_path):
    model, stored = models["four heads"], prompts(2)
    with stores.make("valkey", tmp_path) as valkey:
        first, second = (start_with(make_sidecar(), valkey.url()) for _ in range(2))
        sglang(ranks=2)(model, first, stored)
        assert first.stop(signal.SIGTERM) == 0
        proof, hit = vllm()(model, second, stored, cold=True)
        assert (proof.cached, hit.cached, hit.tokens) == (0, HIT, hit.cold)


def test_to_clear_a_model_reaches_another_engines_chunks_in_another_folder(
    vllm, sglang, models, sidecar, tmp_path
):
    model, stored = models["one head"], prompts(4)
    copy = shutil.copytree(model, tmp_path / "copy")
    sglang()(model, sidecar, stored)
    assert cached(vllm()(copy, sidecar, stored[:2])) == [0, HIT]
    sidecar.run("clear", "--model", str(copy))
    assert sidecar.stats()["chunks"] == 0


def test_a_salt_keeps_requests_apart_between_engines(vllm, sglang, models, sidecar):
    model, stored = models["four heads"], prompts(3)
    vllm(salt="a")(model, sidecar, stored)
    assert cached(sglang(salt="a", ranks=2)(model, sidecar, stored[:2])) == [0, HIT]
    assert cached(sglang(salt="b")(model, sidecar, [stored[0], stored[2]])) == [0, 0]


@pytest.mark.parametrize("kind", [pytest.param("four heads", marks=pytest.mark.slow), "mla"])
def test_between_sglangs_releases_and_rank_counts(sglang, models, sidecar, kind):
    launches = [sglang("oldest"), sglang(connector="hicache", ranks=2), sglang("oldest", connector="hicache")]
    relay(models[kind], sidecar, *launches, sglang(ranks=2, page_size=32), sglang())


def test_a_prompt_that_engines_have_stored_in_turns_is_stored_once_and_found_in_one_lookup(
    vllm, sglang, models, sidecar
):
    model, prompt = models["four heads"], tiny.prompt(next(SEEDS), 4 * HIT - 20)
    turns = [prompt[: length + 4] for length in (256, 512, 768)]

    def grows_by(launch, asked):
        before = sidecar.stats()["used_bytes"]
        return cached(launch(model, sidecar, asked)), sidecar.stats()["used_bytes"] - before

    first, second, third = prompts(3)
    vllm()(model, sidecar, [first, third, turns[0]])
    assert cached(sglang()(model, sidecar, [first, second])) == [0, 0]
    token_bytes = 4 * 2 * 4 * 64 * 4
    # SGLang stores the request of its proof, as it does any that it has computed.
    assert grows_by(sglang(), [third, turns[1]]) == ([0, 256], (HIT + 256) * token_bytes)
    assert grows_by(vllm(), [second, turns[2]]) == ([0, 512], 256 * token_bytes)
    lookups = sidecar.stats()["lookups"]
    answers = vllm()(model, sidecar, [second, turns[2]])
    assert (cached(answers), sidecar.stats()["lookups"] - lookups) == ([0, 768], 2)
    fourth, longer = prompts(1)[0], prompt[: 896 + 4]
    vllm()(model, sidecar, [fourth])
    assert grows_by(sglang(), [fourth, longer]) == ([0, 768], (HIT + 128) * token_bytes)
    last = sglang(connector="hicache")(model, sidecar, [turns[2], turns[2]], cold=True)[1]
    assert (last.cached, last.tokens, answers[1].tokens) == (768, last.cold, last.cold)


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("interleave_rope", "a head of the keys of layer 0 differs"),
        ("swap_two_heads", "keys of layer 3 differs"),
    ],
)
def test_a_writer_whose_kv_is_in_another_order_is_refused_before_any_answer_rests_on_it(
    vllm, sglang, models, sidecar, capfd, quirk, reason
):
    model, stored = models["four heads"], prompts(4)
    written = vllm(quirk=quirk)(model, sidecar, stored)
    read = vllm()(model, sidecar, stored[:2]) + sglang()(model, sidecar, stored[2:])
    assert [(answer.tokens, 0) for answer in written] == [answer[:2] for answer in read]
    assert reason in sidecar.log()


def test_a_writer_with_other_fp8_scales_is_refused_and_one_with_equal_scales_is_read(
    sglang, models, sidecar, tmp_path
):
    def fp8(scale, **options):
        factors = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict.fromkeys(range(4), scale)}}
        (file := tmp_path / f"{scale}.json").write_text(
            json.dumps({"model_type": "llama", "kv_cache": factors})
        )
        return sglang(kv_cache_dtype="fp8_e4m3", quantization_param_path=str(file), **options)

    model, stored = models["four heads"], prompts(4)
    fp8(1.0)(model, sidecar, stored)
    assert cached(fp8(1.0, page_size=32)(model, sidecar, stored[:2])) == [0, HIT]
    assert cached(fp8(1.1)(model, sidecar, stored[2:])) == [0, 0]
    assert "the scale of the keys of layer 0 is" in sidecar.log()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {"share": "exact"}}, "its setting share is exact"),
        ({"environment": {"VLLM_BATCH_INVARIANT": "1"}}, "it is in its deterministic mode"),
        ({"hf_overrides": {"rms_norm_eps": 2e-6}}, "they differ in overrides"),
    ],
    ids=["exact", "batch-invariant", "an override"],
)
def test_an_engine_that_is_set_apart_neither_reads_nor_is_read(vllm, models, sidecar, options, reason):
    model, theirs, own = models["one head"], prompts(2), prompts(2)
    vllm()(model, sidecar, theirs)
    assert cached(vllm(block_size=128, **options)(model, sidecar, theirs + own)) == [0] * 4
    assert reason in sidecar.log()
    assert cached(vllm()(model, sidecar, own)) == [0, 0]
