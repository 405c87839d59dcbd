"""A model hits only what it would compute itself, whatever has been done to it in memory."""

import copy
import functools
import gc
import io
import subprocess
import sys
import types
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module
from transformers.models.llama import modeling_llama

from engines import tiny
from engines.test_transformers import PROMPT
from kvsidecar.engines.transformers import PrefixCache

OPTIONS = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}
# Its weights are too many to be read whole at each call.
WIDE = {"vocab_size": 8192}


@pytest.fixture
def connect(sidecar):
    return functools.partial(PrefixCache, socket=sidecar.socket, audit=0)


def hit(model, cache):
    """How many tokens a plain call restores. Its answer must be that of a call without a cache."""
    past = cache.restore(PROMPT)
    output = model.generate(PROMPT, past_key_values=past, **OPTIONS)
    assert torch.equal(output, model.generate(PROMPT, **OPTIONS))
    cache.save(output, past)
    return past.restored_tokens[0]


def attention(model):
    return model.model.layers[0].self_attn


def train(model):
    model(PROMPT, labels=PROMPT).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def with_adapters(model):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False
    )
    wrapped = peft.get_peft_model(model, config)
    wrapped.add_adapter("other", copy.deepcopy(config))
    return wrapped.eval()


def flip_signs(model):
    attention(model).k_proj.weight.data[:64] *= -1


def reorder_columns(model):
    weight = attention(model).v_proj.weight
    weight.data.copy_(weight.flip(1))


@pytest.mark.parametrize("change", [flip_signs, reorder_columns])
def test_two_models_with_the_same_values_in_other_places_or_signs_miss(connect, change):
    first, second = tiny.model(), tiny.model()
    change(second)
    assert [hit(model, connect(model)) for model in (first, second) * 2] == [0, 0, 96, 96]


def edit_one_value(model):
    with torch.no_grad():
        attention(model).k_proj.weight[77, 77] += 5


def scale_the_scales(model):
    attention(model).k_proj.weight.quant_state.absmax.data *= 2


CHANGES = {
    "a training step": train,
    "an edit through data": flip_signs,
    "one value": edit_one_value,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(2),
    "a weight's scales": scale_the_scales,
    "an attribute": lambda model: setattr(attention(model), "scaling", 1.0),
    "a module with no weights": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 3),
    "the attention": lambda model: model.set_attn_implementation("eager"),
    "the dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_misses_and_then_shares_with_a_model_that_had_it_too(connect, change):
    models = [tiny.model(**WIDE), tiny.model(**WIDE)]
    for model in models:
        attention(model).k_proj.weight.quant_state = types.SimpleNamespace(absmax=torch.ones(4))
    caches = [connect(model) for model in models]
    assert list(map(hit, models, caches)) == [0, 96]
    CHANGES[change](models[0])
    assert list(map(hit, models, caches)) == [0, 96]
    CHANGES[change](models[1])
    assert hit(models[1], caches[1]) == 96


def test_equal_weights_share_whether_made_in_memory_or_loaded_from_any_folder(connect, tmp_path):
    models = [tiny.model()]
    for folder in (tmp_path / "one", tmp_path / "other"):
        tiny.model().save_pretrained(folder)
        models.append(transformers.AutoModelForCausalLM.from_pretrained(folder))
    models[1](PROMPT, output_hidden_states=True)
    add_hook_to_module(attention(models[2]), AlignDevicesHook())
    assert [hit(model, connect(model)) for model in models] == [0, 96, 96]


def test_each_state_of_the_adapters_has_its_own_chunks(connect):
    model = with_adapters(tiny.model())
    cache = connect(model)
    for expected in (0, 96):
        hits = [hit(model, cache)]
        with model.disable_adapter():
            hits.append(hit(model, cache))
        with peft.helpers.rescale_adapter_scale(model, 0.5):
            hits.append(hit(model, cache))
        model.set_adapter("other")
        hits.append(hit(model, cache))
        model.set_adapter("default")
        assert hits == [expected] * 4
    model.merge_adapter()
    assert [hit(model, cache), hit(model, cache)] == [0, 96]


def test_autocast_has_its_own_chunks(connect):
    model = tiny.model()
    cache = connect(model)
    hit(model, cache)
    with torch.autocast("cpu", torch.bfloat16):
        for expected in (0, 96):
            past = cache.restore(PROMPT)
            cache.save(model.generate(PROMPT, past_key_values=past, **OPTIONS), past)
            assert past.restored_tokens == [expected]
    assert hit(model, cache) == 96


def test_training_mode_stops_the_cache_only_where_it_changes_the_kv(connect):
    model = tiny.model(attention_dropout=0.5).train()
    cache = connect(model)
    past = cache.restore(PROMPT)
    assert cache.save(model.generate(PROMPT, past_key_values=past, **OPTIONS), past) == 0
    assert [hit(model.eval(), cache), hit(model, cache)] == [0, 96]
    assert model.train() and cache.restore(PROMPT).get_seq_length() == 0

    model = tiny.model()
    cache = connect(model)
    assert [hit(model.train(), cache), hit(model.eval(), cache)] == [0, 96]


def hook(model, factor, monkeypatch):
    attention(model).v_proj.register_forward_hook(lambda module, inputs, output: output * factor[0])


def accelerate_hook(model, factor, monkeypatch):
    class Scale(ModelHook):
        def post_forward(self, module, output):
            return output * factor[0]

    add_hook_to_module(attention(model).v_proj, Scale())


def add_a_closure(model, factor, monkeypatch):
    class Scale(torch.nn.Module):
        def forward(self, states):
            return states * factor[0]

    model.model.layers[0].mlp.act_fn = Scale()


def patch_an_instance(model, factor, monkeypatch):
    original = attention(model).v_proj.forward
    attention(model).v_proj.forward = lambda states: original(states) * factor[0]


def patch_a_class(model, factor, monkeypatch):
    original = modeling_llama.LlamaMLP.forward
    patched = functools.wraps(original)(lambda self, states: original(self, states) * factor[0])
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", patched)


def patch_a_function(model, factor, monkeypatch):
    original = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: original(states) * factor[0])


@pytest.mark.parametrize(
    "patch", [hook, accelerate_hook, add_a_closure, patch_an_instance, patch_a_class, patch_a_function]
)
def test_a_model_with_code_that_cannot_be_seen_hits_only_its_own_chunks(connect, monkeypatch, patch):
    model, factor = tiny.model(), [-1]
    cache = connect(model)
    hit(model, cache)
    patch(model, factor, monkeypatch)
    assert [hit(model, cache), hit(model, cache)] == [0, 96]
    twin = copy.deepcopy(model)
    assert connect(twin).restore(PROMPT).get_seq_length() == 0
    factor[0] = 3
    assert [hit(model, cache), hit(model, cache)] == [0, 96]


REMOTE_CODE = """
import torch
from transformers import LlamaForCausalLM

from .constants import FACTOR


class Remote(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.act_fn = Activation()


class Activation(torch.nn.Module):
    def forward(self, states):
        return states * FACTOR
"""


def test_an_edit_of_remote_code_misses_and_a_copy_of_it_hits(connect, tmp_path, remote_code):
    hits = []
    for number, factor in enumerate([1, -1, 1]):
        folder = tmp_path / f"model{number}"
        tiny.model(auto_map={"AutoModelForCausalLM": "remote.Remote"}).save_pretrained(folder)
        (folder / "remote.py").write_text(REMOTE_CODE)
        (folder / "constants.py").write_text(f"FACTOR = {factor}")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        model.name_or_path = model.config.name_or_path = "one folder"
        hits.append(hit(model, connect(model)))
    assert hits == [0, 0, 96]


def test_a_vllm_in_the_same_process_does_not_end_the_sharing(connect):
    from vllm.compilation.decorators import support_torch_compile

    first = tiny.model("qwen2")
    hit(first, connect(first))
    # This is what vLLM does when it runs a model through transformers.
    support_torch_compile(dynamic_arg_dims={"input_ids": 1})(transformers.Qwen2Model)
    second = tiny.model("qwen2")
    assert hit(second, connect(second)) == 96


def test_another_process_hits_unless_it_has_another_weights_version(sidecar, connect, monkeypatch):
    program = f"""
from engines.test_transformers_identity import PrefixCache, hit, tiny, with_adapters
model = with_adapters(tiny.model())
hit(model, PrefixCache(model, socket={sidecar.socket!r}))
"""
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    subprocess.run([sys.executable, "-c", program], check=True)
    model = with_adapters(tiny.model())
    assert hit(model, connect(model)) == 96
    monkeypatch.setenv("KVSIDECAR_WEIGHTS_VERSION", "2")
    assert hit(model, connect(model)) == 0


def test_the_weights_are_read_whole_only_after_they_have_changed(connect, monkeypatch):
    from kvsidecar.engines._layer.watch import Watch

    model = with_adapters(tiny.model(**WIDE))
    cache, reads, original = connect(model), [], Watch.__init__
    monkeypatch.setattr(Watch, "__init__", lambda *arguments: reads.append(original(*arguments)))
    with model.disable_adapter():
        hit(model, cache)
    assert [hit(model, cache), hit(model, cache), len(reads)] == [0, 96, 0]
    train(model)
    assert [hit(model, cache), hit(model, cache), len(reads)] == [0, 96, 1]


def test_a_model_can_still_be_copied_pickled_and_freed(connect):
    model = tiny.model(**WIDE)
    caches = [connect(model) for _ in range(3)]
    assert (hit(model, caches[0]), len(model._forward_pre_hooks)) == (0, 1)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (hit(twin, connect(twin)), len(twin._forward_pre_hooks)) == (96, 1)

    past = caches[0].restore(PROMPT)
    replaced = weakref.ref(model.lm_head.weight)
    model.lm_head = torch.nn.Identity()
    assert replaced() is None
    freed = [weakref.ref(caches[0]), weakref.ref(model)]
    del caches
    gc.collect()
    assert freed[0]() is None
    del model
    gc.collect()
    assert freed[1]() is None and past.get_seq_length() == 96
