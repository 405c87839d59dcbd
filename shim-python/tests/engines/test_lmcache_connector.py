"""Both of our connectors in a real vLLM: with LMCache's real server, and with LMCache in the engine."""

import itertools

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1 import kv_cache_interface

from engines import tiny
from engines.lmcache_pods import (
    CHUNK,
    OPTIONS,
    lmcache_server,
    rewrite_weights,
    through_server,
    with_backend,
)
from engines.lmcache_rig import nothing_is_held
from engines.vllm_engine import cold, greedy
from rigs.harness import Sidecar, eventually, free_port

HIT = 2 * CHUNK
LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}

seeds = itertools.count()


def new_prompt():
    return tiny.prompt(next(seeds), HIT + 40)


def answer(vllm, prompt, **options):
    """The new tokens and the cached ones. What the request stores is in LMCache on return."""
    (result,) = vllm.run(prompt, tokens=4, **options)
    vllm.settle()
    return result


def recompute(vllm, prompt, **options):
    """The new tokens with no cache at all."""
    (tokens,) = vllm.expect(prompt, tokens=4, **options)
    vllm.settle()
    return tokens


def hit(vllm, prompt, **transfer):
    return vllm.hit(prompt, tokens=1, transfer=transfer)


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar(size="256MiB") as sidecar:
        yield sidecar.start()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tiny.model(seed=seed).save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def port(sidecar):
    with lmcache_server(sidecar, port := free_port(), sidecar.directory / "server.log"):
        yield port


@pytest.fixture(scope="class", params=["server", "backend", "layer-wise"])
def vllm(request, models, sidecar):
    """A process has room for one vLLM at a time, so the tests that share this one are in a class."""
    options = LORA | {"enable_prompt_embeds": True}
    if request.param == "server":
        pod = through_server(models[0], sidecar, request.getfixturevalue("port"), **options)
    else:
        pod = with_backend(models[0], sidecar, {"use_layerwise": request.param != "backend"}, **options)
    with pod as vllm:
        yield vllm


class TestOnePod:
    def test_an_adapter_is_known_by_its_weights(self, vllm, tmp_path):
        prompt = new_prompt()
        paths = [tiny.write_adapter(tmp_path / name, seed) for name, seed in [("a", 1), ("b", 2), ("c", 1)]]
        adapters = [None, *(LoRARequest("same", number, path) for number, path in enumerate(paths, 1))]
        right = [recompute(vllm, prompt, lora_request=adapter) for adapter in adapters[:3]]
        assert len(set(map(tuple, right))) == 3
        first = [answer(vllm, prompt, lora_request=adapter) for adapter in adapters]
        assert first == [(right[0], 0), (right[1], 0), (right[2], 0), (right[1], HIT)]
        assert answer(vllm, prompt) == (right[0], HIT)

    def test_embeddings_are_known_by_their_values(self, vllm):
        first, second = ({"prompt_embeds": torch.randn(HIT + 40, 128).bfloat16()} for _ in range(2))
        tokens, cached = answer(vllm, first)
        assert [cached, hit(vllm, second), answer(vllm, first)] == [0, 0, (tokens, HIT)]

    def test_a_salt_or_a_tag_keeps_a_request_apart(self, vllm):
        prompt = new_prompt()
        for expected in (0, HIT):
            assert hit(vllm, prompt) == expected
            assert hit(vllm, {"prompt_token_ids": prompt, "cache_salt": "a"}) == expected
            assert hit(vllm, prompt, **{"lmcache.tag.user": "a"}) == expected

    def test_tenants_are_apart_and_charged(self, vllm, sidecar):
        prompt = new_prompt()
        tenant = f"a@b%c/{next(seeds)}"
        assert [hit(vllm, prompt, tenant=tenant) for _ in range(2)] == [0, HIT]
        assert vllm.run_warm(prompt, tokens=1, transfer={"tenant": "b"})[0][1] == 0, "vLLM's own cache has it"
        vllm.settle()
        assert hit(vllm, prompt, **{"lmcache.tag.kvsidecar_tenant": tenant.encode().hex()}) == 0
        assert [hit(vllm, prompt, tenant=["no text"]) for _ in range(2)] == [0, 0]
        eventually(lambda: any(row["name"] == tenant and row["chunks"] for row in sidecar.stats()["tenants"]))

    @pytest.mark.parametrize(
        ("transfer", "stored"),
        [
            ({"max_offload_tokens": 0}, 0),
            ({"max_offload_tokens": CHUNK + 5}, CHUNK),
            ({"lmcache.max_offload_tokens": "nonsense"}, 0),
            ({"lmcache.skip_save": True}, 0),
        ],
    )
    def test_a_request_is_stored_only_as_far_as_it_allows(self, vllm, transfer, stored):
        prompt = new_prompt()
        assert [hit(vllm, prompt, **transfer), hit(vllm, prompt)] == [0, stored]
        assert hit(vllm, prompt, **transfer) == HIT

    def test_an_update_in_place_gives_a_new_identity(self, vllm, models):
        prompt = new_prompt()
        before, _ = answer(vllm, prompt)
        vllm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(models[1])})
        try:
            after, cached = answer(vllm, prompt)
            assert (cached, answer(vllm, prompt)) == (0, (after, HIT))
            assert before != after == recompute(vllm, prompt)
        finally:
            vllm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(models[0])})
        assert answer(vllm, prompt) == (before, HIT)

    def test_a_request_that_runs_through_a_rewrite_stores_nothing_more(self, vllm):
        prompt = tiny.prompt(next(seeds), 3 * CHUNK + 40)
        front = vllm.llm.llm_engine
        front.add_request("running", {"prompt_token_ids": prompt}, greedy(1))
        while not any(request.num_computed_tokens for request in vllm.scheduler.running):
            front.step()
        rewrite_weights(vllm)
        try:
            while front.has_unfinished_requests():
                front.step()
            vllm.settle()
            assert hit(vllm, prompt) == 0
        finally:
            rewrite_weights(vllm)
        assert hit(vllm, prompt) == CHUNK

    def test_a_busy_engine_loads_nothing_from_before_a_rewrite(self, vllm):
        prompt = new_prompt()
        before, _ = answer(vllm, prompt)
        assert vllm.llm.reset_prefix_cache()
        front = vllm.llm.llm_engine
        front.add_request("busy", {"prompt_token_ids": [7]}, greedy(50))
        front.step()
        rewrite_weights(vllm)
        try:
            front.add_request("hit", {"prompt_token_ids": prompt}, greedy(4))
            front.abort_request(["busy"])
            outputs = []
            while front.has_unfinished_requests():
                outputs += front.step()
            vllm.settle()
            assert before != list(outputs[-1].outputs[0].token_ids) == recompute(vllm, prompt)
        finally:
            rewrite_weights(vllm)


def test_pods_on_one_server_share_only_with_equal_weights_and_options(sidecar, port, tmp_path):
    prompt, folder = new_prompt(), tmp_path / "model"
    yarn = {"hf_overrides": {"rope_parameters": YARN}}

    def ask(model, **options):
        with through_server(model, sidecar, port, **options) as vllm:
            return answer(vllm, prompt)

    def right(**options):
        return cold(folder, sidecar, prompt, **OPTIONS | options)[0][:4]

    tiny.model().save_pretrained(folder)
    chunks = sidecar.stats()["chunks"]
    plain, _ = ask(folder)
    with_yarn = right(**yarn)
    assert with_yarn != plain
    assert ask(folder, **yarn) == (with_yarn, 0)

    # LMCache's own memory goes by the model's path, and ours does not.
    eventually(lambda: sidecar.stats()["chunks"] >= chunks + 4)
    tiny.model().save_pretrained(tmp_path / "copy")
    assert ask(tmp_path / "copy") == (plain, HIT)


def test_a_server_that_outlives_a_change_of_checkpoint_misses(sidecar, port, tmp_path):
    prompt, answers = new_prompt(), []
    for seed in (2, 3):
        tiny.model(seed=seed).save_pretrained(tmp_path)
        with through_server(tmp_path, sidecar, port) as vllm:
            answers.append(answer(vllm, prompt))
    assert answers[0][0] != answers[1][0]
    assert answers[1] == (cold(tmp_path, sidecar, prompt, **OPTIONS)[0][:4], 0)


def test_a_request_only_subdivides_its_engines_tenant(sidecar, port, models):
    prompt = new_prompt()
    with through_server(models[0], sidecar, port, {"lmcache.mp.eager_prefetch": True}) as vllm:
        assert [hit(vllm, prompt, tenant="team") for _ in range(2)] == [0, HIT]
    with through_server(models[0], sidecar, port, {"kvsidecar.tenant": "own"}) as vllm:
        assert [hit(vllm, prompt, tenant="team") for _ in range(2)] == [0, HIT]
    eventually(lambda: {row["name"]: row["chunks"] for row in sidecar.stats()["tenants"]}.get("own") == 2)


@pytest.mark.parametrize("has_server", [False, True])
def test_an_image_is_known_by_its_pixels_and_embeddings_stay_off(request, sidecar, tmp_path, has_server):
    prompt = tiny.write_vision_model(tmp_path)
    options = {"skip_tokenizer_init": False, "load_format": "dummy", "mm_processor_cache_gb": 0}
    if has_server:
        pod = through_server(tmp_path, sidecar, request.getfixturevalue("port"), **options)
    else:
        pod = with_backend(tmp_path, sidecar, **options)
    with pod as vllm:
        assert not vllm.llm.model_config.multimodal_config.enable_mm_embeds
        images = [("red", "image-1"), ("blue", "image-2"), ("red", "image-3"), ("green", "image-1")]
        assert [hit(vllm, prompt(*image)) for image in images] == [0, CHUNK, 3 * CHUNK, 0]


def test_a_producer_with_our_lookup_client_keeps_to_a_requests_limit_and_leaves_no_pin(make_sidecar, models):
    own, prompt = make_sidecar().start(), new_prompt()
    changes = {"extra": {"kvsidecar.async_lookup": True}}
    with with_backend(models[0], own, changes, role="kv_producer") as vllm:
        assert (
            type(vllm.scheduler.connector._lmcache_engine.lookup_client).__name__ == "KVSidecarLookupClient"
        )
        assert [hit(vllm, prompt, max_offload_tokens=0), hit(vllm, prompt), hit(vllm, prompt)] == [0, 0, HIT]
        assert nothing_is_held(own)


def test_nothing_is_stored_on_top_of_a_load_that_failed(make_sidecar, models, monkeypatch):
    own, start = make_sidecar().start(), new_prompt()
    longer = start + tiny.prompt(0, CHUNK)
    with with_backend(models[0], own) as vllm:
        right = recompute(vllm, longer)
        hit(vllm, start)
        with monkeypatch.context() as patch:
            patch.setattr("kvsidecar.Client.view", lambda *_, **__: [])
            assert answer(vllm, longer)[0] == right
        assert answer(vllm, longer)[0] == right


@pytest.mark.parametrize("kind", ["server", "lazy", "backend"])
def test_answers_are_right_under_preemption_and_asynchronous_scheduling(request, sidecar, models, kind):
    prompts = [tiny.prompt(next(seeds), HIT + 28) for _ in range(2)]
    # Both prompts fit, and their answers do not.
    options = {"async_scheduling": True, "num_gpu_blocks_override": 19, "max_model_len": 512}
    if kind == "backend":
        pod = with_backend(models[0], sidecar, **options)
    else:
        settings = {"lmcache.mp.lazy_offload": kind == "lazy"}
        pod = through_server(models[0], sidecar, request.getfixturevalue("port"), settings, **options)
    with pod as vllm:
        preempted, preempt = [], vllm.scheduler._preempt_request
        vllm.scheduler._preempt_request = lambda *given, **more: preempted.append(preempt(*given, **more))
        right = []
        for prompt in prompts:
            right += vllm.expect(prompt, tokens=12)
            vllm.settle()
        assert [tokens for tokens, _ in vllm.run(*prompts, tokens=12)] == right
        assert preempted


def test_under_a_multi_connector_a_prompt_from_a_prefiller_is_not_stored(sidecar, port, models):
    def wrap(child):
        children = {"connectors": [child]}
        return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}

    prompt = new_prompt()
    with through_server(models[0], sidecar, port, wrap=wrap) as vllm:
        assert [hit(vllm, prompt, do_remote_prefill=True), hit(vllm, prompt), hit(vllm, prompt)] == [
            0,
            0,
            HIT,
        ]


@pytest.mark.skipif(
    hasattr(kv_cache_interface, "SlidingWindowSpec"), reason="LMCache sees this vLLM's windows"
)
def test_windows_that_lmcaches_server_cannot_see_are_refused(sidecar, port, tmp_path):
    tiny.model(**tiny.HYBRIDS["windows"]).save_pretrained(tmp_path)
    with (
        pytest.raises(ValueError, match=r"sliding_window layers.*KVSidecarConnector"),
        through_server(tmp_path, sidecar, port),
    ):
        pass
