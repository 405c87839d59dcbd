"""What a call has computed is saved as it was computed, or not at all."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import DynamicCache

import kvsidecar
from engines import test_transformers_identity, tiny
from engines.test_transformers import HYBRIDS, PROMPT
from engines.test_transformers_identity import OPTIONS, hit, train, with_adapters

connect = test_transformers_identity.connect

OTHER_PROMPT = torch.cat([torch.tensor([tiny.prompt(1, 40)]), PROMPT[:, 40:]], 1)
COLUMNS = torch.arange(128)[None]


def generate(model, past, input_ids=PROMPT, **inputs):
    return model.generate(input_ids, past_key_values=past, **inputs, **OPTIONS)


def without_adapter(model, past):
    with model.disable_adapter():
        return generate(model, past)


def with_embeddings(model, past):
    return generate(model, past, inputs_embeds=model.get_input_embeddings()(OTHER_PROMPT))


def with_other_tokens(model, past):
    return torch.cat([PROMPT, generate(model, past, OTHER_PROMPT)[:, 128:]], 1)


def with_a_hook(model, past):
    with model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: -output):
        return generate(model, past)


def with_autocast(model, past):
    with torch.autocast("cpu", torch.bfloat16):
        return generate(model, past)


def adapted():
    return with_adapters(tiny.model())


CALLS = {
    "disable_adapter": (adapted, without_adapter),
    "adapter_names": (adapted, lambda model, past: generate(model, past, adapter_names=["other"])),
    "position_ids": (tiny.model, lambda model, past: generate(model, past, position_ids=COLUMNS * 3)),
    "early position_ids": (
        tiny.model,
        lambda model, past: generate(model, past, position_ids=COLUMNS.where(COLUMNS > 60, 0)),
    ),
    "a mask": (
        tiny.model,
        lambda model, past: generate(model, past, attention_mask=(COLUMNS % 3 > 0).long()),
    ),
    "padding": (tiny.model, lambda model, past: generate(model, past, attention_mask=(COLUMNS > 40).long())),
    "inputs_embeds": (tiny.model, with_embeddings),
    "token_type_ids": (
        lambda: tiny.model("gpt2"),
        lambda model, past: generate(model, past, token_type_ids=COLUMNS % 7),
    ),
    "an unknown input": (
        tiny.model,
        lambda model, past: model(PROMPT, past_key_values=past, is_causal=False),
    ),
    "other tokens": (tiny.model, with_other_tokens),
    "another model": (tiny.model, lambda model, past: generate(tiny.model(seed=1), past)),
    "a hook": (tiny.model, with_a_hook),
    "autocast": (tiny.model, with_autocast),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_that_is_not_plain_is_not_saved_and_may_not_rest_on_a_plain_prefix(connect, kind):
    make, call = CALLS[kind]
    model = make()
    cache = connect(model)
    past = cache.restore(PROMPT)
    call(model, past)
    cache.save(PROMPT, past)
    assert [hit(model, cache), hit(model, cache)] == [0, 96]
    with pytest.raises(ValueError, match="would compute otherwise"):
        call(model, cache.restore(PROMPT))
    assert hit(model, cache) == 96, "the refusal has left the model as it was"


def test_a_training_step_before_save_saves_nothing_and_one_after_restore_is_refused(connect):
    model = tiny.model()
    cache = connect(model)
    past = cache.restore(PROMPT)
    output = generate(model, past)
    train(model)
    cache.save(output, past)
    assert [hit(model, cache), hit(model, cache)] == [0, 96]
    past = cache.restore(PROMPT)
    train(model)
    with pytest.raises(ValueError, match="weights, adapters, hooks or mode have changed"):
        generate(model, past)


def test_what_an_adapter_computed_is_not_saved_as_the_base_models(connect):
    model = adapted()
    cache = connect(model)
    past = cache.restore(PROMPT)
    output = generate(model, past)
    with model.disable_adapter():
        cache.save(output, past)
        assert hit(model, cache) == 0


def test_a_single_token_without_the_adapter_keeps_a_cache_from_being_saved(connect):
    model = adapted()
    cache = connect(model)
    past = cache.restore(PROMPT)
    model(PROMPT[:, :10], past_key_values=past)
    with model.disable_adapter():
        model(PROMPT[:, 10:11], past_key_values=past)
    model(PROMPT[:, 11:], past_key_values=past)
    assert cache.save(PROMPT, past) == 0


def test_a_cache_that_was_edited_or_whose_pass_has_failed_is_not_saved(connect):
    model = tiny.model()
    cache = connect(model)
    past = cache.restore(PROMPT)
    output = generate(model, past)
    past.layers[1].values[:, :, 5] = 0
    assert cache.save(output, copy.deepcopy(past)) == cache.save(output, past) == 0
    past = cache.restore(PROMPT)
    with pytest.raises(ValueError, match="batch_size"):
        model(PROMPT, past_key_values=past, labels=PROMPT[:, :5])
    assert cache.save(PROMPT, past) == 0


def by_hand(model, past):
    with torch.no_grad():
        model.forward(PROMPT[:, past.get_seq_length() : -1], past_key_values=past)
        model(PROMPT[:, -1:], None, None, past)
    return PROMPT


def in_two_turns(model, past):
    return generate(model, past, generate(model, past))


PLAIN_CALLS = {
    "defaults given": lambda model, past: generate(
        model, past, attention_mask=torch.ones_like(PROMPT), position_ids=COLUMNS
    ),
    "chunked": lambda model, past: generate(model, past, prefill_chunk_size=20),
    "assisted": lambda model, past: generate(model, past, assistant_model=tiny.model(seed=1)),
    "by hand": by_hand,
    "two turns": in_two_turns,
}


@pytest.mark.parametrize("kind", PLAIN_CALLS)
def test_plain_calls_of_other_forms_are_saved_also_from_a_copy_of_the_cache(connect, kind):
    model = tiny.model()
    cache = connect(model)
    past = copy.deepcopy(cache.restore(PROMPT))
    output = PLAIN_CALLS[kind](model, past)
    assert cache.save(output, pickle.loads(pickle.dumps(past))) == 128
    assert hit(model, cache) == 96


def test_beams_can_go_on_from_a_restored_prefix(connect):
    model = tiny.model()
    cache = connect(model)
    hit(model, cache)
    past = cache.restore(PROMPT)
    past.batch_repeat_interleave(2)
    assert torch.equal(generate(model, past, num_beams=2), model.generate(PROMPT, num_beams=2, **OPTIONS))


@pytest.mark.parametrize("kind", ["a mask", "another model", "other tokens"])
def test_a_cache_that_restore_did_not_give_leaves_only_plain_kv(connect, kind):
    model, past = tiny.model(), DynamicCache()
    cache = connect(model)
    assert cache.save(CALLS[kind][1](model, past), past) == 128
    assert hit(model, cache) == 96


@pytest.mark.parametrize("make", [tiny.model, HYBRIDS["short convolution"]])
@pytest.mark.parametrize("salts", [("a", None), (None, "a")])
def test_a_salt_that_only_one_of_the_two_calls_has_still_keeps_callers_apart(connect, make, salts):
    model = make()
    cache = connect(model)
    past = cache.restore(PROMPT, salt=salts[0])
    output = generate(model, past)
    cache.save(output, past, salt=salts[1])
    assert [cache.restore(PROMPT, salt=salt).restored_tokens for salt in (None, "a")] == [[0], [96]]
    with pytest.raises(ValueError, match="another salt"):
        cache.save(output, cache.restore(PROMPT, salt="a"), salt="b")


def test_a_cache_of_one_tenant_is_not_saved_for_another(connect):
    model = tiny.model()
    past = connect(model, tenant="a").restore(PROMPT)
    assert connect(model, tenant="b").save(generate(model, past), past) == 0


def test_the_text_before_an_image_is_cached_and_no_batch_is_computed_past_one(connect):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        text_config=tiny.SIZES,
        image_token_index=5,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    cache = connect(model)
    batch = torch.cat([PROMPT, OTHER_PROMPT])
    batch[1, 70:74] = 5
    hit(model, cache)
    for expected in ([64, 0], [64, 64]):
        inputs = {"attention_mask": torch.ones_like(batch), "pixel_values": torch.randn(1, 3, 8, 8) * 9}
        past = cache.restore(batch, attention_mask=inputs["attention_mask"])
        output = generate(model, past, batch, **inputs)
        assert torch.equal(output, model.generate(batch, **inputs, **OPTIONS))
        assert (past.restored_tokens, cache.save(output, past)) == (expected, 64)


def spoil(model, cache, monkeypatch, chunks):
    """Stores the prompt with zeros in some of its chunks."""
    put = kvsidecar.Client.put

    def zeros(client, keys, buffers, **options):
        size = sum(one.nbytes for one in buffers[0]) if isinstance(buffers[0], list) else buffers[0].nbytes
        spoilt = [bytes(size) if number in chunks else one for number, one in enumerate(buffers)]
        return put(client, keys, spoilt, **options)

    with monkeypatch.context() as patch:
        patch.setattr(kvsidecar.Client, "put", zeros)
        hit(model, cache)


@pytest.mark.parametrize("chunk", range(3))
def test_an_audited_answer_rests_on_no_stored_chunk(connect, monkeypatch, chunk):
    model = tiny.model()
    cache = connect(model, audit=1)
    spoil(model, cache, monkeypatch, [chunk])
    assert [hit(model, cache), hit(model, cache)] == [0, 0]
    assert hit(model, connect(model)) == 96


def test_the_tenth_hit_is_audited(sidecar):
    model = tiny.model()
    cache = test_transformers_identity.PrefixCache(model, socket=sidecar.socket)
    hit(model, cache)
    assert [cache.restore(PROMPT).restored_tokens[0] for _ in range(11)] == [96] * 9 + [0, 96]
