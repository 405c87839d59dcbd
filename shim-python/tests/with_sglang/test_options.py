"""Each of SGLang's options and variables is in the identity, unless it is known to be harmless."""

import msgspec
import pytest
from sglang.srt import runtime_context
from sglang.srt.environ import EnvField, envs
from sglang.srt.server_args import ServerArgs

from kvsidecar.engines.sglang import _harmless, _identity

pytest_plugins = ["with_sglang.pools"]

HARMFUL = """attention_backend context_length dtype enable_lora kv_cache_dtype lora_target_modules
    mm_process_config model_impl page_size quantization quantization_param_path speculative_algorithm
    tp_size"""


def test_each_field_changes_the_identity_or_is_on_the_harmless_list(configure):
    context, launched = runtime_context.get_context(), _identity.of_launch()
    counted = set()
    for name in ServerArgs.__struct_fields__:
        before = _identity.option(name)
        context.override("test", **{name: "another value"})
        if _identity.of_launch() != launched:
            counted.add(name)
        context.override("test", **{name: before})
    assert counted == {name for name in ServerArgs.__struct_fields__ if name not in _harmless.OPTIONS}
    assert counted >= set(HARMFUL.split())


def test_a_field_that_a_release_adds_counts(configure, monkeypatch):
    later = msgspec.defstruct("Later", [("log_in_base_two", bool, False)], bases=(ServerArgs,))
    given = msgspec.structs.asdict(runtime_context.get_server_args())

    def identity(**added):
        monkeypatch.setattr(runtime_context, "get_server_args", lambda: later(**given, **added))
        return _identity.of_launch()

    assert identity(log_in_base_two=True) != identity() == identity(log_in_base_two=False)


def test_each_variable_changes_the_identity_or_is_on_the_harmless_list(configure):
    declared = [name for name, field in vars(type(envs)).items() if isinstance(field, EnvField)]
    names = [name for name in declared if name.startswith("SGL") and not name.endswith("_PORT")]
    launched = _identity.of_variables()
    assert len(names) > 100
    for name in [*names, "SGLANG_ADDED_LATER", "SGL_ADDED_LATER"]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, "another value")
            assert (_identity.of_variables() == launched) == (name in _harmless.VARIABLES), name


def test_launches_that_differ_in_capacity_and_placement_are_alike(configure):
    launched = _identity.of_launch()
    configure(port=31000, mem_fraction_static=0.5, max_running_requests=2, random_seed=5, log_level="error")
    assert _identity.of_launch() == launched
    configure(disaggregation_mode="prefill", load_format="safetensors", chunked_prefill_size=128)
    assert _identity.of_launch() == launched


def test_a_file_that_an_option_names_counts_by_its_contents(configure, tmp_path):
    def identity(name, text):
        (tmp_path / name).write_text(text)
        runtime_context.get_context().override("test", quantization_param_path=str(tmp_path / name))
        return _identity.of_launch()

    assert identity("a", "1") == identity("b", "1") != identity("a", "2")
