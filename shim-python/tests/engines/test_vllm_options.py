"""Every field of vLLM's configuration changes the identity, or is on the harmless list."""

import dataclasses
import typing

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config

from engines import tiny
from kvsidecar import keys
from kvsidecar.engines._layer import options
from kvsidecar.engines.vllm import _harmless
from kvsidecar.engines.vllm._identity import of_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


def make(model, **arguments):
    return EngineArgs(model, skip_tokenizer_init=True, **arguments).create_engine_config()


def sections(kind):
    if (
        isinstance(kind, type)
        and kind.__module__.startswith("vllm.config")
        and dataclasses.is_dataclass(kind)
    ):
        return [kind]
    return [section for inner in typing.get_args(kind) for section in sections(inner)]


def walk(section, prefix=""):
    """Each field with its owner. A section that this engine lacks is there, and blank, during its turn."""
    for field in dataclasses.fields(section):
        name, value = prefix + field.name, getattr(section, field.name, None)
        yield name, section, field.name
        if value is None and sections(field.type):
            vars(section)[field.name] = blank = object.__new__(sections(field.type)[0])
            yield from walk(blank, f"{name}.")
            vars(section)[field.name] = None
        elif sections(type(value)):
            yield from walk(value, f"{name}.")


def is_harmless(name):
    parts = name.split(".")
    return any(".".join(parts[:end]) in _harmless.OPTIONS for end in range(1, len(parts) + 1))


def test_changing_a_field_changes_the_identity_unless_it_is_harmless(model):
    config, counted, harmless = make(model), set(), set()
    for name, section, field in walk(config):
        before, value = options.of_config(config, _harmless.OPTIONS), getattr(section, field, None)
        vars(section)[field] = "changed"
        has_changed = options.of_config(config, _harmless.OPTIONS) != before
        vars(section)[field] = value
        assert has_changed != is_harmless(name), name
        (counted if has_changed else harmless).add(name)
    assert len(counted) > 200 and len(harmless) > 200
    assert counted >= {
        "model_config.dtype",
        "model_config.quantization",
        "model_config.disable_sliding_window",
        "model_config.multimodal_config.mm_processor_kwargs",
        "cache_config.cache_dtype",
        "cache_config.block_size",
        "parallel_config.tensor_parallel_size",
        "lora_config.target_modules",
        "attention_config.backend",
        "speculative_config.draft_model_config.hf_config",
        "additional_config",
    }


@pytest.mark.parametrize("path", ["", "model_config", "cache_config", "scheduler_config", "load_config"])
def test_a_field_that_a_release_adds_counts(model, path):
    config = make(model)
    section = getattr(config, path, config)
    added = [("added", int, dataclasses.field(default=0))]
    section.__class__ = dataclasses.make_dataclass("Later", added, bases=(type(section),), kw_only=True)
    before = of_config(config)
    vars(section)["added"] = 1
    assert of_config(config) != before


def test_the_models_configuration_counts_as_it_is_in_memory_and_its_length_where_rope_needs_it(model):
    def identity(**arguments):
        return keys.encode(of_config(make(model, **arguments)))

    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}}
    assert identity(max_model_len=512) == identity(hf_overrides={"rms_norm_eps": 1e-6}) == identity()
    assert identity(hf_overrides={"rms_norm_eps": 0.5}) != identity()
    assert identity(hf_overrides=dynamic, max_model_len=512) != identity(hf_overrides=dynamic)


QUANTIZATIONS = [
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}},
    },
]


@pytest.mark.parametrize("described", QUANTIZATIONS, ids=lambda described: described["quant_method"])
def test_a_quantization_is_read_alike_each_time(described):
    def read():
        quantization = get_quantization_config(described["quant_method"]).from_config(dict(described))
        return options.of_values({"quant_config": quantization})

    assert read() == read()


def test_a_data_parallel_ranks_configuration_is_that_of_the_others(model):
    ranks = [make(model, data_parallel_size=2) for _ in range(2)]
    vars(ranks[1].parallel_config).update(
        data_parallel_rank=1, data_parallel_rank_local=1, data_parallel_index=1
    )
    assert of_config(ranks[0]) == of_config(ranks[1]) == of_config(make(model))
