"""What decides a serving engine's KV in its model's modules, beside their parameters.

A call into the engine can change all of it, so it is read whenever the weights are.
"""

import types
from collections.abc import Iterable
from typing import Any

import torch

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, code
from kvsidecar.engines._layer.unseen import Unseen

_LIBRARIES = {"sglang", "torch", "transformers", "vllm"}
# A table of positions is as long as the engine's longest prompt, which is harmless.
_POSITIONS = 256


def state(name: str, module: Any, dtype: torch.dtype) -> keys.Value:
    """Its buffers, its numbers such as scales and epsilons, and any patch of its class's `forward`.

    It raises `Unseen` for a hook of the user's, which may do anything. `dtype` is the model's.
    """
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [module.forward] if "forward" in vars(module) else []
    if any(_package(hook) not in _LIBRARIES for hook in hooks):
        raise Unseen(f"a {type(module).__name__} of its model has a hook")
    forward = type(module).forward
    is_patched = _package(forward) not in {*_LIBRARIES, *map(_package, type(module).__mro__)}
    buffers = dict(_buffers(module, dtype))
    patch = is_patched and code.of_function(forward)
    return [name, buffers and checksum.of_tensors(buffers), _numbers(module), patch]


def _buffers(module: Any, dtype: torch.dtype) -> Iterable[tuple[str, torch.Tensor]]:
    """Those that a checkpoint can set, and those of RoPE. Others may be scratch memory."""
    for key, buffer in module.named_buffers(recurse=False):
        if key.endswith("cos_sin_cache"):
            # An engine casts it at its first step.
            yield key, buffer[:_POSITIONS].to(dtype)
        elif key == "inv_freq" or key not in module._non_persistent_buffers_set:
            yield key, buffer


def _numbers(module: Any) -> dict[str, float]:
    """Kernels fill private fields in at their first use, so those are left out."""
    return {key: value for key, value in vars(module).items() if type(value) is float and key[0] != "_"}


def _package(callable_object: Any) -> str:
    """Where it is defined. `functools.wraps` can give a function another's `__module__`."""
    inner = getattr(callable_object, "__func__", None) or getattr(callable_object, "func", callable_object)
    if isinstance(inner, types.FunctionType):
        return str(inner.__globals__.get("__name__")).partition(".")[0]
    return str(inner.__module__ if isinstance(inner, type) else type(inner).__module__).partition(".")[0]
