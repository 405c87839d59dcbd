"""One walk over a model's modules, which finds all that they hold. It reads no tensor's values."""

import enum
import functools
import inspect
import types
from collections.abc import Mapping, Set
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvsidecar import keys
from kvsidecar.engines._layer import code, options
from kvsidecar.engines.transformers._code import LIBRARIES, home, package

_DEPTH = 8
_SCALARS = {type(None), bool, int, float, str, bytes}
# Any other attribute counts, so one that a release adds can cost a miss, and never a wrong hit.
_HARMLESS = options.Harmless(
    """name_or_path generation_config loss_type _loss_function hf_device_map hf_quantizer peft_config
    _is_hf_initialized _hf_peft_config_loaded _weight_conversions _*_plan *_tied_weights_keys
    _keep_in_fp32_modules* _no_split_modules _skip_keys_device_placement _keys_to_ignore_on_*
    _output_capturing_hooks_installed _require_grads_hook* gradient_checkpointing _gradient_checkpointing_func
    _compiled_call* _last_compile_config _previous_cache_length model_tags warnings_issued
    _is_buffer _is_param persistent _kernels_mode _use_kernels _dynamo_*
    generate prepare_inputs_for_generation to cuda mlu musa npu sdaa xpu"""
)
# Saving a model sets the first two, and the weights have their own dtypes.
_HARMLESS_CONFIG = {"architectures", "dtype", "use_cache"}
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_HOOK_OWNERS = {"accelerate", "kvsidecar", "transformers"}


class Survey:
    """It holds the model's tensors, so it must not be kept."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.modules: dict[str, torch.nn.Module] = dict(model.named_modules())
        self.parameters: dict[str, torch.Tensor] = {}
        self.other_tensors: dict[str, torch.Tensor] = {}
        """Buffers, and those in attributes, such as a quantized weight's scales."""
        self.objects: list[object] = [*self.modules.values(), model.config]
        """All whose classes may have a part in the computation."""
        self.attention: set[str] = set()
        """The implementations that its configurations name."""
        self.unseen: list[tuple[str, int]] = []
        """What cannot be read, each with a number that changes when it is replaced."""
        self.config = self._config(model.config)
        self._names = {id(module): name for name, module in self.modules.items()}
        self._names[id(model.config)] = "config"
        self.attributes = [self._module(name, module) for name, module in self.modules.items()]
        self._hooks("every module", torch.nn.modules.module._global_forward_pre_hooks)
        self._hooks("every module", torch.nn.modules.module._global_forward_hooks)

    def _module(self, path: str, module: torch.nn.Module) -> keys.Value:
        fields = vars(module)
        found: dict[str, keys.Value] = {}
        for name in sorted(fields.keys() - _MODULE_FIELDS):
            value = fields[name]
            if _is_harmless(name) or _changes_nothing(module, name, value):
                continue
            if name == "_hf_hook" or (callable(value) and hasattr(type(module), name)):
                self.unseen.append((f"the {name} of a {type(module).__name__} is patched", id(value)))
            else:
                found[name] = self._value(f"{path}.{name}", value, _DEPTH)
        for name, tensor in module._parameters.items():
            found[name] = tensor is not None and self._tensor(f"{path}.{name}", tensor, self.parameters)
        for name, buffer in module._buffers.items():
            found[name] = self._value(f"{path}.{name}", buffer, _DEPTH)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            self._hooks(f"a {type(module).__name__}", hooks)
        # A module that stands in two places is walked once, so each place names it.
        children = {name: self._names.get(id(child)) for name, child in module._modules.items()}
        return [path, type(module).__qualname__, found, list(children.items())]

    def _hooks(self, owner: str, hooks: Mapping[int, Any]) -> None:
        for number, hook in hooks.items():
            if package(home(getattr(hook, "__func__", hook))) not in _HOOK_OWNERS:
                self.unseen.append((f"{owner} has a hook", number))

    def _tensor(self, path: str, tensor: torch.Tensor, into: dict[str, torch.Tensor]) -> keys.Value:
        if id(tensor) in self._names:
            return self._names[id(tensor)]
        self._names[id(tensor)] = path
        into[path] = tensor
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self.objects.append(tensor)
        fields = {name: value for name, value in vars(tensor).items() if not _is_harmless(name)}
        return self._value(path, fields, _DEPTH) if fields else True

    def _value(self, path: str, value: Any, depth: int) -> keys.Value:
        if type(value) in _SCALARS:
            return value  # type: ignore[no-any-return]
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, torch.Tensor):
            return self._tensor(path, value, self.other_tensors)
        if isinstance(value, PreTrainedConfig):
            self._names[id(value)] = path
            return self._config(value)
        if isinstance(value, enum.Enum | torch.dtype | Set) or inspect.isclass(value):
            return options.plain(value)
        if isinstance(value, torch.device):
            return str(value.type)
        if inspect.ismodule(value) or inspect.isbuiltin(value):
            return str(value.__name__)
        if isinstance(value, types.FunctionType) and _is_fixed(value):
            return [value.__qualname__, _instructions(value)]
        if hasattr(value, "tolist"):
            return options.plain(value)
        parts = _parts(value)
        if parts is None or not depth:
            self.unseen.append((f"a module holds a {type(value).__name__} that cannot be read", id(value)))
            return None
        if package(type(value).__module__) not in LIBRARIES:
            self.objects.append(value)
        described = {str(name): self._value(f"{path}.{name}", part, depth - 1) for name, part in parts}
        return [type(value).__qualname__, described]

    def _config(self, config: PreTrainedConfig) -> keys.Value:
        self.attention.add(str(config._attn_implementation))
        entries = {name: value for name, value in config.to_dict().items() if name not in _HARMLESS_CONFIG}
        # `to_dict` leaves out which kernels are chosen.
        chosen = {name: value for name, value in vars(config).items() if "_implementation" in name}
        return options.plain(entries | chosen)


def _changes_nothing(module: torch.nn.Module, name: str, value: Any) -> bool:
    if name == "_hf_hook":
        return all(package(home(hook)) == "accelerate" for hook in getattr(value, "hooks", [value]))
    if name == "rope_deltas":
        # Models for images keep here how far the last request's images shifted its positions.
        return value is None or not value.any()
    if name not in ("forward", "_old_forward"):
        return False
    # accelerate's wrapper calls `_hf_hook` and `_old_forward`, which are judged on their own.
    if isinstance(value, functools.partial):
        return package(home(value.func)) == "accelerate"
    method = getattr(value, "_torchdynamo_orig_callable", value)
    return bool(method == types.MethodType(type(module).forward, module))


def _is_fixed(function: types.FunctionType) -> bool:
    """Whether its instructions say what it does, as those of a closure or of a lambda may not."""
    is_plain = not function.__closure__ and "<" not in function.__qualname__
    return is_plain or package(home(function)) in LIBRARIES


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, functools.partial):
        return list(enumerate([value.func, value.args, value.keywords]))
    if isinstance(value, types.MethodType):
        return list(enumerate([value.__func__, value.__self__]))
    if isinstance(value, types.FunctionType) or not hasattr(value, "__dict__"):
        return None
    return [(name, part) for name, part in vars(value).items() if not _is_harmless(name)]


@functools.cache
def _is_harmless(name: str) -> bool:
    return name in _HARMLESS


@functools.lru_cache(maxsize=256)
def _instructions(function: types.FunctionType) -> str:
    return code.of_function(function)
