import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache

import kvsidecar
from engines import tiny
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.transformers import PrefixCache
from rigs.harness import BINARY, ROOT, eventually

PROMPT = torch.tensor([tiny.prompt(0, 128)])
OPTIONS = {"do_sample": False, "max_new_tokens": 40, "min_new_tokens": 40}


def answer(model, cache, input_ids=PROMPT, **options):
    past = cache.restore(input_ids, **options)
    restored = getattr(past, "restored_tokens", [past.get_seq_length()])[0]
    output = model.generate(input_ids, past_key_values=past, **OPTIONS)
    cache.save(output, past, **options)
    return restored, output


MODELS = {
    "llama": tiny.model,
    "bfloat16": lambda: tiny.model().to(torch.bfloat16),
    "sliding window": lambda: tiny.model("gemma2", sliding_window=48),
}


HYBRIDS = {
    "sliding window": MODELS["sliding window"],
    "mamba 2": lambda: tiny.model(**tiny.HYBRIDS["mamba 2"]),
    "gated delta": lambda: tiny.model(**tiny.HYBRIDS["gated delta"]),
    "short convolution": lambda: tiny.model("lfm2", layer_types=["conv", "full_attention"] * 2),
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
        start = 96 if restored.keys[0, 0, 0].count_nonzero() == 0 and kind == "sliding window" else 0
        assert torch.equal(restored.keys[:, :, start:], saved.keys[:, :, start:160])
        assert torch.equal(restored.values[:, :, start:], saved.values[:, :, start:160])


def test_hits_count_as_time_saved_once_a_prefill_has_been_timed(sidecar):
    model = next(iter(MODELS.values()))()
    cache = PrefixCache(model, socket=sidecar.socket)
    past = cache.restore(PROMPT)
    cache.save(model.generate(PROMPT, past_key_values=past, **OPTIONS), past)
    assert sidecar.stats()["saved_seconds"] == 0
    assert cache.restore(PROMPT).get_seq_length() == 96
    eventually(lambda: sidecar.stats()["saved_seconds"] > 0)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_hits_where_a_prompt_ended_an_answer_ended_or_requests_parted(sidecar, kind):
    def run(input_ids):
        model = HYBRIDS[kind]()
        cache = PrefixCache(model, socket=sidecar.socket)
        restored, output = answer(model, cache, input_ids)
        assert torch.equal(output, model.generate(input_ids, **OPTIONS)) and len(output[0, -40:].unique()) > 5
        assert cache._client.stats()["engine_errors"] == 0
        return restored, output

    def then(start, seed):
        return torch.cat([start, torch.tensor([tiny.prompt(seed, 40)])], 1)

    long = torch.tensor([tiny.prompt(0, 200)])
    (cold, first), (again, _) = run(long), run(long)
    second_hit, second = run(then(first, 1))
    assert [cold, again, second_hit, run(then(second, 2))[0]] == [0, 192, 224, 288]
    assert [run(then(long[:, :100], seed))[0] for seed in (3, 4)] == [0, 96]


@pytest.mark.parametrize("kind", ["llama", *HYBRIDS])
def test_each_sequence_of_a_padded_batch_has_its_own_hit_and_the_tokens_of_a_cold_run(sidecar, kind):
    model = (MODELS | HYBRIDS)[kind]()
    cache = PrefixCache(model, socket=sidecar.socket)
    prompts = [tiny.prompt(seed, length) for seed, length in enumerate([150, 100, 70, 1])]
    expected = [model.generate(torch.tensor([prompt]), **OPTIONS)[0, -40:] for prompt in prompts]
    answer(model, cache, torch.tensor([prompts[1]]))
    input_ids = torch.tensor([[0] * (150 - len(prompt)) + prompt for prompt in prompts])
    mask = (input_ids != 0).long()
    for hits in ([0, 96, 0, 0], [128, 96, 64, 0]):
        past = cache.restore(input_ids, attention_mask=mask)
        output = model.generate(input_ids, attention_mask=mask, past_key_values=past, **OPTIONS)
        assert past.restored_tokens == hits and torch.equal(output[:, -40:], torch.stack(expected))
        assert cache.save(output, past) == 32
    assert answer(model, cache, output[2:3, 80:])[0] == 96


def test_a_window_is_loaded_only_as_far_back_as_it_reaches_and_cannot_be_cropped_past_that(sidecar):
    model = MODELS["sliding window"]()
    cache, prompt = PrefixCache(model, socket=sidecar.socket), torch.tensor([tiny.prompt(0, 330)])
    answer(model, cache, prompt)
    past = cache.restore(prompt)
    assert sidecar.stats()["read_bytes"] == (2 * 320 + 2 * 64) * 2 * 2 * 64 * 4
    with pytest.raises(ValueError, match="only from 320 tokens on"):
        past.crop(-1)


@pytest.mark.parametrize("kind", ["llama", *HYBRIDS])
def test_an_audit_turns_a_wrong_hit_into_a_miss(sidecar, monkeypatch, caplog, kind):
    model = (MODELS | HYBRIDS)[kind]()
    cache, put = PrefixCache(model, socket=sidecar.socket, audit=1), kvsidecar.Client.put

    def zeros(client, keys, buffers, **options):
        sizes = [
            sum(one.nbytes for one in (chunk if isinstance(chunk, list) else [chunk])) for chunk in buffers
        ]
        is_spoilt = kind == "llama" or "anchors" in options
        return put(client, keys, [bytes(size) for size in sizes] if is_spoilt else buffers, **options)

    with monkeypatch.context() as patch:
        patch.setattr(kvsidecar.Client, "put", zeros)
        _, expected = answer(model, cache)
    runs = [answer(model, cache), answer(model, cache)]
    assert runs[0][0] == 0 and all(torch.equal(output, expected) for _, output in runs)
    stats = cache._client.stats()
    assert (stats["audits"], stats["audit_mismatches"], stats["engine_errors"]) == (2, 1, 0)
    assert "found a wrong hit" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "sliding window"])
def test_the_tokens_are_the_same_without_the_cache_with_it_and_with_it_gone(sidecar, kind):
    model = MODELS[kind]()
    expected, cache = model.generate(PROMPT, **OPTIONS), PrefixCache(model, socket=sidecar.socket)
    runs = [answer(model, cache), answer(model, cache)]
    sidecar.stop()
    runs.append(answer(model, cache))
    assert [restored for restored, _ in runs] == [0, 96, 0]
    assert all(torch.equal(output, expected) for _, output in runs)


@pytest.mark.parametrize("call", ["find", "get_into", "put"])
def test_an_exception_is_a_counted_miss(sidecar, monkeypatch, caplog, call):
    model = tiny.model()
    cache = PrefixCache(model, socket=sidecar.socket)
    assert f"PrefixCache is connected to the sidecar on {sidecar.socket!r}" in caplog.text
    _, expected = answer(model, cache)
    monkeypatch.setattr(EngineClient, call, None)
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
    with pytest.raises(ValueError, match="one sequence only with their attention_mask"):
        cache.restore(PROMPT.repeat(2, 1))
    with pytest.raises(ValueError, match="only on the left"):
        cache.restore(PROMPT, attention_mask=(torch.arange(128) != 5)[None])
    past = DynamicCache()
    output = model.generate(PROMPT, past_key_values=past, num_beams=2, **OPTIONS)
    with pytest.raises(ValueError, match="without beams"):
        cache.save(output, past)
    with pytest.raises(ValueError, match="recurrent layers only beside full attention"):
        PrefixCache(tiny.model("mamba"), socket=sidecar.socket)
    # tests/released imports this file, and needs neither.
    import accelerate
    import peft

    with pytest.raises(ValueError, match="offloaded"):
        PrefixCache(accelerate.cpu_offload(tiny.model(), "cpu"), socket=sidecar.socket)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(ValueError, match="learned tokens"):
        PrefixCache(peft.get_peft_model(tiny.model(), tuning), socket=sidecar.socket)


def test_the_demo_answers_from_the_cache_in_a_new_process(tmp_path):
    text = "\r\n".join(f"Line {number} says that the door is painted green." for number in range(30))
    (prompt := tmp_path / "prompt.txt").write_text(f"{text} What colour is the door?", encoding="utf-8-sig")
    command = [sys.executable, ROOT / "examples/demo.py", "--prompt-file", prompt, "--size", "64MiB"]
    output = subprocess.check_output(command, text=True)
    assert (output.count(": yes"), output.count("time to first token")) == (3, 2)


def test_tenants_share_nothing(sidecar):
    model = tiny.model()
    caches = [PrefixCache(model, socket=sidecar.socket, tenant=tenant) for tenant in ("a", "b", None)]
    assert [answer(model, cache)[0] for cache in caches * 2] == [0] * 3 + [96] * 3
    assert sidecar.run("clear", "--tenant", "a") == "removed 5 chunks\n"
    assert [answer(model, cache)[0] for cache in caches] == [0, 96, 96]


def test_doctor_knows_how_much_room_a_token_takes(sidecar, tmp_path):
    model = tiny.model().to(torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    answer(model, PrefixCache(model, socket=sidecar.socket))
    tokens = sidecar.stats()["size_bytes"] * 160 // sidecar.stats()["used_bytes"]
    doctor = [BINARY, "doctor", "--model", tmp_path, *sidecar.command()[2:]]
    assert f"hold {tokens} tokens" in subprocess.run(doctor, capture_output=True, text=True).stdout
