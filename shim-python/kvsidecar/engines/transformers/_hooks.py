"""Tells a restored cache of each forward pass that it is given to.

The hooks are plain functions that hold nothing, so a model can still be copied, pickled and freed.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from transformers import PreTrainedModel

from kvsidecar.engines.transformers import _code, _inputs
from kvsidecar.engines.transformers._identity import LiveModel
from kvsidecar.engines.transformers._record import Restored

_lock = threading.Lock()
_models: weakref.WeakKeyDictionary[torch.nn.Module, LiveModel] = weakref.WeakKeyDictionary()
_owners: weakref.WeakKeyDictionary[torch.nn.Module, LiveModel] = weakref.WeakKeyDictionary()


def attach(model: PreTrainedModel) -> LiveModel:
    """It adds nothing the second time.

    The models inside it get hooks too, since a caller of `forward` passes by those of the outermost.
    """
    with _lock:
        if model not in _models:
            _models[model] = LiveModel(model)
        for module in model.modules():
            if not isinstance(module, PreTrainedModel):
                continue
            _owners[module] = _models[model]
            # A vLLM in the same process leaves this mark, with which a call would pass by the hooks.
            vars(module).pop("do_not_compile", None)
            if _before not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_before, with_kwargs=True)
            if _after not in module._forward_hooks.values():
                module.register_forward_hook(_after, with_kwargs=True)
        return _models[model]


def _before(module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    for value in (*arguments, *named.values()):
        if isinstance(value, Restored):
            _begin(value, module, arguments, named)


def _after(module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
    for value in (*arguments, *named.values()):
        if isinstance(value, Restored):
            _end(value, module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(
    cache: Restored, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    model = _models.get(module) or _owners.get(module)
    try:
        cache.begin_pass(module, model, _inputs.of_forward(module, arguments, named))
    except ValueError:
        _remove_peft_hooks(module)
        raise


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(cache: Restored, module: torch.nn.Module) -> None:
    cache.end_pass(module)


def _remove_peft_hooks(model: torch.nn.Module) -> None:
    """PEFT leaves a call's hooks behind when it raises, and later calls would get its `adapter_names`."""
    for module in model.modules():
        for number, hook in list(module._forward_pre_hooks.items()):
            if isinstance(hook, functools.partial) and _code.package(_code.home(hook.func)) == "peft":
                del module._forward_pre_hooks[number]
                module._forward_pre_hooks_with_kwargs.pop(number, None)
