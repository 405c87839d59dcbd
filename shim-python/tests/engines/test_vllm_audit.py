"""The audit, on faults that are planted in what an engine has stored."""

import pytest
import torch

from engines import tiny
from engines.vllm_engine import OPTIONS, engine
from rigs import stores
from rigs.harness import eventually
from rigs.tiered import start_with

PROMPT = tiny.prompt(0, 400)
EVERY_HIT = {"audit": 1, "weights_version": "1"}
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
                assert (vllm.hit(prompt), counts(vllm)) == (256, (2 * number + 1, number))
                plant(client, key, None, fault)
                assert client.flush()
                assert (vllm.hit(prompt), counts(vllm)) == (256, (2 * number + 2, number + 1))
                eventually(lambda key=key: sidecar.stats()["chunks"] == client.lookup([key]) == 0)
                assert vllm.run_warm(prompt)[0][1] == 0, "vLLM's own cache has forgotten it too"
                vllm.settle()
                client.remove([key])
                client.clear()
    assert "model.layers.1.self_attn.attn differs by 1." in caplog.text
    assert "model.layers.2.self_attn.attn differs by 1.00" in caplog.text


def test_other_weights_under_the_same_version_stop_the_models_hits_until_it_is_cleared(
    sidecar, tmp_path, monkeypatch
):
    # As for weights whose files the connector cannot see.
    monkeypatch.setattr("kvsidecar.engines._layer.weights._hash_content", lambda *_: None)
    prompts = [tiny.prompt(seed, 300) for seed in range(5)]
    tiny.model().save_pretrained(tmp_path)
    with engine(tmp_path, sidecar, {"weights_version": "1"}, dtype="bfloat16") as vllm:
        vllm.run(*prompts, tokens=1)
        vllm.settle()
    tiny.model(seed=1).save_pretrained(tmp_path)
    with engine(tmp_path, sidecar, {"weights_version": "1", "audit": 0.5}, dtype="bfloat16") as vllm:
        hits = [(vllm.hit(prompt, tokens=1), counts(vllm))[0] for prompt in prompts]
        assert hits == [256, 128, 128, 128, 0], "after one mismatch, each hit is audited"
        stats = sidecar.stats()
        assert (stats["audit_mismatches"], stats["stopped_models"]) == (3, [str(tmp_path)])
        assert stats["misses"]["stopped"] == 1
        assert "audits keep failing" in sidecar.log()
        assert f'"{tmp_path}"' in sidecar.run("stats").split("stopped_models")[1].splitlines()[0]

        sidecar.run("clear", "--model", str(tmp_path))
        assert [vllm.hit(prompts[0]), vllm.hit(prompts[0]), counts(vllm)] == [0, 128, (4, 3)]
        assert sidecar.stats()["stopped_models"] == []


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_state_or_a_window_is_audited_from_the_last_one_before_it(
    sidecar, client, tmp_path, monkeypatch, kind
):
    tiny.model(**tiny.HYBRIDS[kind]).save_pretrained(tmp_path)
    with engine(tmp_path, sidecar, EVERY_HIT, **OPTIONS[kind]) as vllm:
        _, (key, anchors) = stored_keys(vllm, monkeypatch, PROMPT)
        assert (vllm.hit(PROMPT[:200], tokens=1), counts(vllm)) == (0, (0, 0))
        # The window at the end of the prompt holds all of the one before it.
        resumed = 256 if kind == "windows" else 128
        assert (vllm.hit(PROMPT, tokens=1), counts(vllm)) == (resumed, (1, 0))
        plant(client, key, anchors, torch.zeros_like)
        assert (vllm.hit(PROMPT, tokens=1), counts(vllm)) == (resumed, (2, 1))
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
        assert {hit for _, hit in vllm.run(*reversed(prompts), tokens=1)} == {32}
        vllm.settle()
        assert counts(vllm) == (count, 0)


def test_a_share_that_is_none_is_refused(sidecar, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="from 0 to 1, not 5"), engine(tmp_path, sidecar, {"audit": 5}):
        pass
