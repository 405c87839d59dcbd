"""The audit, on faults that are planted in what an engine has stored."""

import pytest
import torch

from engines import tiny
from engines.vllm_engine import OPTIONS, cold, engine
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import start_with

PROMPT = tiny.prompt(0, 400)
EVERY_HIT = {"audit": 1}
LAYERS = 4


def counts(vllm):
    stats = vllm.stats()
    assert stats["engine_errors"] == 0
    return stats["audits"], stats["audit_mismatches"]


def stored_keys(vllm, monkeypatch, prompt):
    """Stores a prompt, and returns the last key of its chain and of each group, each with its anchors."""
    with monkeypatch.context() as patch:
        plans = vllm.record_steps(patch)
        assert vllm.hit(prompt, tokens=1) == 0
    puts = [put for plan in plans for save in plan.kv_connector_metadata.saves.values() for put in save]
    last = {bool(put.anchors): put for put in puts if put.keys}
    return [(put.keys[-1], put.anchors and put.anchors[-1:]) for put in last.values()]


def plant(client, key, anchors, change):
    (span,) = client.view([key])
    data = torch.empty(span.nbytes, dtype=torch.uint8)
    client.read([span], [data])
    assert client.remove([key]) == client.put([key], [change(data)], anchors=anchors) == 1


def swap_two_layers(data):
    return data.view(LAYERS, -1)[[0, 2, 1, 3]].flatten()


def zero_a_block(data):
    """Of one layer, of which a chunk has four."""
    data.view(LAYERS, 4, -1)[2, 1] = 0
    return data


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planted_fault_is_counted_logged_and_removed_from_the_pool_and_the_tier(
    make_sidecar, tmp_path, monkeypatch, caplog, dtype
):
    tiny.model().save_pretrained(model := tmp_path / "model")
    with stores.make("valkey", tmp_path) as valkey:
        sidecar = start_with(make_sidecar(), valkey.url())
        with (
            engine(model, sidecar, EVERY_HIT, dtype=dtype, block_size=32) as vllm,
            sidecar.client() as client,
        ):
            for number, fault in enumerate([swap_two_layers, zero_a_block]):
                prompt = tiny.prompt(number, 400)
                ((key, _),) = stored_keys(vllm, monkeypatch, prompt)
                assert (vllm.hit(prompt), counts(vllm)) == (0, (2 * number + 1, number))
                plant(client, key, None, fault)
                assert client.flush()
                assert (vllm.hit(prompt), counts(vllm)) == (0, (2 * number + 2, number + 1))
                eventually(lambda key=key: sidecar.stats()["chunks"] == client.lookup([key]) == 0)
                assert vllm.run_warm(prompt)[0][1] == 0, "vLLM's own cache has forgotten it too"
                vllm.settle()
                client.remove([key])
                client.clear()
    assert "model.layers.1.self_attn.attn differs by 1." in caplog.text
    assert "model.layers.2.self_attn.attn differs by 1.00" in caplog.text


def store_wrongly(model, sidecar, prompts, monkeypatch):
    """As an engine would whose copies go astray: each chunk gets the bytes of empty blocks."""
    with engine(model, sidecar) as vllm, monkeypatch.context() as patch:
        buffers = vllm.worker._buffers
        patch.setattr(vllm.worker, "_buffers", lambda tables: [bytes(one.nbytes) for one in buffers(tables)])
        vllm.run(*prompts, tokens=1)
        vllm.settle()


def test_audited_answers_are_right_and_the_stop_lasts_through_restarts_until_a_clear(
    sidecar, tmp_path, monkeypatch
):
    tiny.model().save_pretrained(tmp_path)
    prompts = [tiny.prompt(seed, 300) for seed in range(5)]
    expected = cold(tmp_path, sidecar, *prompts)
    store_wrongly(tmp_path, sidecar, prompts, monkeypatch)
    with engine(tmp_path, sidecar, EVERY_HIT) as vllm:
        for prompt, tokens in zip(prompts[:3], expected, strict=False):
            assert vllm.run(prompt) == [(tokens, 0)]
            vllm.settle()
        assert counts(vllm) == (3, 3)
    assert "audits keep failing" in sidecar.log()
    sidecar.restart()
    with engine(tmp_path, sidecar) as vllm:
        assert vllm.run(prompts[3]) == [(expected[3], 0)]
        stats = sidecar.stats()
        assert (stats["stopped_models"], stats["misses"]["stopped"]) == ([str(tmp_path)], 1)
        assert f'"{tmp_path}"' in sidecar.run("stats").split("stopped_models")[1].splitlines()[0]
        vllm.settle()
        sidecar.run("clear", "--model", str(tmp_path))
        assert [vllm.hit(prompts[4]), vllm.hit(prompts[4])] == [0, 256]
        assert sidecar.stats()["stopped_models"] == []


def test_by_default_the_tenth_hit_is_audited_and_rests_on_nothing_that_was_loaded(
    sidecar, tmp_path, monkeypatch
):
    tiny.model().save_pretrained(tmp_path)
    prompts = [PROMPT[:128] + tiny.prompt(seed, 140) for seed in range(11)]
    expected = cold(tmp_path, sidecar, *prompts[-2:])
    store_wrongly(tmp_path, sidecar, prompts, monkeypatch)
    with engine(tmp_path, sidecar, {"audit": None}) as vllm:
        # From the second on, vLLM's own cache has the wrong first chunk.
        assert [vllm.run_warm(prompt, tokens=1)[0][1] for prompt in prompts[:9]] == [256] * 9
        assert counts(vllm) == (0, 0)
        assert vllm.run_warm(prompts[9]) == [(expected[0], 0)]
        vllm.settle()
        assert counts(vllm) == (1, 1)
        assert vllm.run_warm(prompts[10]) == [(expected[1], 0)]


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_state_or_a_window_is_audited(sidecar, client, tmp_path, monkeypatch, kind):
    tiny.model(**tiny.HYBRIDS[kind]).save_pretrained(tmp_path)
    with engine(tmp_path, sidecar, EVERY_HIT, **OPTIONS[kind]) as vllm:
        _, (key, anchors) = stored_keys(vllm, monkeypatch, PROMPT)
        assert (vllm.hit(PROMPT, tokens=1), counts(vllm)) == (0, (1, 0))
        plant(client, key, anchors, torch.zeros_like)
        assert (vllm.hit(PROMPT, tokens=1), counts(vllm)) == (0, (2, 1))
        eventually(lambda: sidecar.stats()["chunks"] == 0)
        assert vllm.blocks_in_use() == 0


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_honest_audits_in_bfloat16_raise_no_alarm(sidecar, tmp_path, count):
    tiny.model().save_pretrained(tmp_path)
    prompts = [tiny.prompt(seed, 66 + seed % 29) for seed in range(count)]
    settings = {"audit": 1, "chunk_tokens": 32}
    options = {"dtype": "bfloat16", "block_size": 32, "max_num_seqs": 100, "kv_cache_memory_bytes": 32 << 20}
    sidecar.stop()
    sidecar.start(page_size="64KiB", size="160MiB")
    # Steps of another size, so that the two computations round differently.
    with engine(tmp_path, sidecar, settings, max_num_batched_tokens=1000, **options) as vllm:
        vllm.run(*prompts, tokens=1)
        vllm.settle()
        assert {hit for _, hit in vllm.run(*reversed(prompts), tokens=1)} == {0}
        vllm.settle()
        assert counts(vllm) == (count, 0)


def test_a_share_that_is_none_is_refused(sidecar, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="from 0 to 1, not 5"), engine(tmp_path, sidecar, {"audit": 5}):
        pass
