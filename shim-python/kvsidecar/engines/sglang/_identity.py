"""All that decides the KV of a token in a running SGLang, beside its weights and the request."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from sglang.srt import runtime_context

from kvsidecar import keys
from kvsidecar.engines._layer import code, hardware, options
from kvsidecar.engines._layer.unseen import Unseen, private
from kvsidecar.engines.sglang import _harmless
from kvsidecar.engines.sglang._release import RELEASE

_PROCESSORS = ("image_processor", "video_processor", "audio_processor", "feature_extractor")


def option(name: str) -> Any:
    return runtime_context.get_context().config_leaf(name)


def all_options() -> dict[str, Any]:
    """Every field of `ServerArgs`, as SGLang has resolved it."""
    arguments = runtime_context.get_server_args()
    values = msgspec.structs.asdict(arguments)
    for name in values:
        # A field that is in none of SGLang's groups stays as it was given.
        with contextlib.suppress(ValueError):
            values[name] = option(name)
    return values


def of_launch() -> dict[str, keys.Value]:
    """The part that needs no model. Options at their defaults are left out, since the release sets those."""
    fields = msgspec.structs.fields(runtime_context.get_server_args())
    defaults = {field.name: field.default for field in fields}
    counted = {name: value for name, value in all_options().items() if name not in _harmless.OPTIONS}
    changed = {name: value for name, value in counted.items() if repr(value) != repr(defaults[name])}
    return options.of_values(changed) | of_variables() | {"engine": f"SGLang {RELEASE.installed}"}


def of_variables() -> dict[str, keys.Value]:
    return options.of_variables(("SGLANG_", "SGL_"), _harmless.VARIABLES)


def of_models(runners: Sequence[tuple[str, Any]], processor: object) -> dict[str, keys.Value]:
    """`runners` are those of the model and of its drafts, each with its role."""
    configs = [runner.model_config.hf_config for _, runner in runners]
    processors = {name: part for name in _PROCESSORS if (part := getattr(processor, name, None)) is not None}
    modules = [module for _, runner in runners for module in runner.model.modules()]
    methods = [module.quant_method for module in modules if getattr(module, "quant_method", None)]
    fields = options.of_values({"config": configs[0], "draft_configs": configs[1:], **processors})
    fields["hardware"] = hardware.kind(torch.device(option("device")))
    try:
        fields["code"] = code.of_objects([*modules, *methods, *configs, *processors.values()])
        fields["added code"] = code.of_additions([*modules, *methods, *configs])
    except Unseen as reason:
        fields["code"] = private(reason)
    return fields
