import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache

import kvsidecar
from engines import tiny
from kvsidecar.engines.transformers import PrefixCache
from rigs.harness import ROOT

PROMPT = torch.tensor([tiny.prompt(0, 128)])
OPTIONS = {"do_sample": False, "max_new_tokens": 40, "min_new_tokens": 40}


def answer(model, cache, input_ids=PROMPT, **options):
    past = cache.restore(input_ids, **options)
    restored = past.get_seq_length()
    output = model.generate(input_ids, past_key_values=past, **OPTIONS)
    cache.save(output, past, **options)
    return restored, output


MODELS = {
    "llama": tiny.model,
    "bfloat16": lambda: tiny.model().to(torch.bfloat16),
    "sliding window": lambda: tiny.model("gemma2", sliding_window=48),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_new_model_restores_bit_equal_kv_short_of_the_last_token(sidecar, kind):
    model, live = MODELS[kind](), DynamicCache()
    output = model.generate(PROMPT, past_key_values=live, **OPTIONS)
    assert PrefixCache(model, socket=sidecar.socket).save(output, live) == 160

    cache = PrefixCache(MODELS[kind](), socket=sidecar.socket)
    assert cache.restore(PROMPT).get_seq_length() == 96
    past = cache.restore(output)
    assert past.get_seq_length() == 160, "the next turn starts with the generated tokens"
    for restored, saved in zip(past.layers, live.layers, strict=True):
        assert torch.equal(restored.keys, saved.keys[:, :, :160])
        assert torch.equal(restored.values, saved.values[:, :, :160])


@pytest.mark.parametrize("kind", ["llama", "sliding window"])
def test_the_tokens_are_the_same_without_the_cache_with_it_and_with_it_gone(sidecar, kind):
    model = MODELS[kind]()
    expected, cache = model.generate(PROMPT, **OPTIONS), PrefixCache(model, socket=sidecar.socket)
    runs = [answer(model, cache), answer(model, cache)]
    sidecar.stop()
    runs.append(answer(model, cache))
    assert [restored for restored, _ in runs] == [0, 96, 0]
    assert all(torch.equal(output, expected) for _, output in runs)


@pytest.mark.parametrize("call", ["lookup", "get_into", "put"])
def test_an_exception_is_a_counted_miss(sidecar, monkeypatch, caplog, call):
    model = tiny.model()
    cache = PrefixCache(model, socket=sidecar.socket)
    assert f"PrefixCache is connected to the sidecar on {sidecar.socket!r}" in caplog.text
    _, expected = answer(model, cache)
    monkeypatch.setattr(kvsidecar.Client, call, None)
    restored, output = answer(model, cache)
    assert torch.equal(output, expected) and restored == (96 if call == "put" else 0)
    stats = cache._client.stats()
    assert (stats["engine_errors"], stats["hit_tokens"]) == (1, restored)


def test_other_weights_or_another_salt_miss(sidecar):
    model = tiny.model()
    cache = PrefixCache(model, socket=sidecar.socket)
    assert [answer(model, cache, salt=salt)[0] for salt in (None, "a", "b", "a")] == [0, 0, 0, 96]
    assert PrefixCache(tiny.model(seed=1), socket=sidecar.socket).restore(PROMPT).get_seq_length() == 0
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[77, 77] += 1e-4
    assert cache.restore(PROMPT).get_seq_length() == 0


def test_nothing_is_cached_from_an_images_placeholder_on(sidecar):
    model, input_ids = tiny.model(image_token_id=5), PROMPT.clone()
    input_ids[0, 70] = 5
    cache = PrefixCache(model, socket=sidecar.socket)
    assert [answer(model, cache, input_ids)[0] for _ in range(2)] == [0, 64]


def test_what_cannot_be_served_right_is_refused(sidecar):
    model = tiny.model()
    cache = PrefixCache(model, socket=sidecar.socket)
    with pytest.raises(ValueError, match="one sequence"):
        cache.restore(PROMPT.repeat(2, 1))
    past = DynamicCache()
    output = model.generate(PROMPT, past_key_values=past, num_beams=2, **OPTIONS)
    with pytest.raises(ValueError, match="without beams"):
        cache.save(output, past)
    with pytest.raises(ValueError, match=r"linear_attention|Mamba|mamba"):
        PrefixCache(tiny.model("mamba"), socket=sidecar.socket)


def test_the_demo_answers_from_the_cache_in_a_new_process(tmp_path):
    text = "\r\n".join(f"Line {number} says that the door is painted green." for number in range(30))
    (prompt := tmp_path / "prompt.txt").write_text(f"{text} What colour is the door?", encoding="utf-8-sig")
    command = [sys.executable, ROOT / "examples/demo.py", "--prompt-file", prompt, "--size", "64MiB"]
    output = subprocess.check_output(command, text=True)
    assert (output.count(": yes"), output.count("time to first token")) == (3, 2)
