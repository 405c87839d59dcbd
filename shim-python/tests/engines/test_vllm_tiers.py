"""Engines in different pods, with a real Valkey between their sidecars."""

import signal

from engines import tiny
from engines.vllm_engine import always_load, engine, greedy
from rigs import stores
from rigs.chunks import MIB, turn_over
from rigs.harness import eventually
from rigs.tiered import holds_nothing, link_to, start_with


def test_a_second_pod_hits_through_valkey_and_serves_on_while_a_lookup_waits_for_it(
    make_sidecar, tmp_path, monkeypatch
):
    always_load(monkeypatch)
    tiny.model().save_pretrained(model := tmp_path / "model")
    prompt, strangers = tiny.prompt(0, 600), [tiny.prompt(seed, 200) for seed in range(1, 4)]
    with stores.make("valkey", tmp_path) as valkey:
        first = start_with(make_sidecar(), valkey.url())
        with engine(model, first) as vllm, first.client() as client:
            ((expected, cached),) = vllm.run(prompt, tokens=24)
            assert cached == 0 and len(set(expected)) > 5
            vllm.settle()
            assert client.flush()
        first.stop()

        second = start_with(make_sidecar(), valkey.url())
        assert second.stats()["chunks"] == 0
        with engine(model, second, {"timeout": 30}, events=True) as vllm, second.client() as client:
            assert vllm.run(prompt, tokens=24) == [(expected, 512)]
            assert len(vllm.router.catch_up()) == 4

            vllm.llm.reset_prefix_cache()
            valkey.send(signal.SIGSTOP)
            core, answers = vllm.llm.llm_engine, {}
            for number, one in enumerate([*strangers, prompt]):
                core.add_request(str(number), {"prompt_token_ids": one}, greedy(1))

            def step():
                answers.update((one.request_id, one) for one in core.step() if one.finished)
                return answers

            step()
            eventually(lambda: client.stats()["waiting_lookups"] == len(strangers))
            (hit,) = eventually(step).values()
            assert (list(hit.outputs[0].token_ids), hit.num_cached_tokens) == (expected[:1], 512)
            valkey.send(signal.SIGCONT)
            eventually(lambda: len(step()) == 1 + len(strangers))
            eventually(lambda: holds_nothing(second))


def test_an_answer_is_right_when_the_engine_holds_its_first_chunks_and_only_a_tier_has_the_rest(
    make_sidecar, tmp_path, monkeypatch
):
    always_load(monkeypatch)
    tiny.model().save_pretrained(model := tmp_path / "model")
    sidecar, prompt = start_with(make_sidecar(), f"file://{tmp_path}/tier?size=1GiB"), tiny.prompt(0, 600)
    with engine(model, sidecar, block_size=32) as vllm, sidecar.client() as client:
        ((expected, _),) = vllm.run(prompt)
        vllm.settle()
        vllm.run(prompt[:300])
        vllm.settle()
        assert client.flush()
        turn_over(client, "others", 128 * MIB)
        assert vllm.run_warm(prompt) == [(expected, 512)]
        assert sidecar.stats()["tiers"][0]["read_chunks"] == 2


def test_an_engine_times_its_prefills_and_computes_what_a_tier_would_take_minutes_for(make_sidecar, tmp_path):
    tiny.model().save_pretrained(model := tmp_path / "model")
    prompt = tiny.prompt(0, 600)
    with stores.make("valkey", tmp_path) as valkey:
        link, url = link_to(valkey)
        with link:
            sidecar = start_with(make_sidecar(), url, tier_deadline="10min")
            with engine(model, sidecar, {"timeout": 600}) as vllm, sidecar.client() as client:
                assert vllm.hit(prompt) == 0 and client.flush() and client.stats()["saved_seconds"] == 0
                assert vllm.hit(prompt) == 512
                eventually(lambda: client.stats()["saved_seconds"] > 0)

                eventually(lambda: client.reserve([64 << 20]) and client.stats()["chunks"] == 0)
                eventually(lambda: holds_nothing(sidecar))
                link.bandwidth = 20_000
                assert vllm.hit(prompt) == 0
                misses = client.stats()["misses"]
                assert misses["declined"] + misses["tier_slow"] == 1
