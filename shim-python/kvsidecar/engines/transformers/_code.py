"""The code that a model runs: its classes' files, and their functions as they are in memory."""

import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvsidecar import keys
from kvsidecar.engines._layer import code
from kvsidecar.engines._layer.unseen import Unseen

LIBRARIES = {
    "accelerate",
    "huggingface_hub",
    "kernels",
    "peft",
    "torch",
    "transformers",
    *sys.stdlib_module_names,
}
# These load, save and drive a model. Other libraries patch them, and they compute no KV.
_BASES = {*PreTrainedModel.__mro__, *PreTrainedConfig.__mro__, GenerationMixin}


class Function(NamedTuple):
    owner: Any
    """A class or a Python module."""
    name: str
    value: Any


def functions(classes: Set[type], attention: Set[str]) -> list[Function]:
    """All that a patch could replace. The list is cheap to take, and `describe` is not."""
    own = _without_vllms({base for kind in classes for base in kind.__mro__}) - _BASES
    files = {sys.modules.get(kind.__module__) for kind in own if package(kind.__module__) != "torch"}
    found = [
        Function(owner, name, value)
        for owner in sorted(own | files - {None}, key=id)
        for name, value in vars(owner).items()
        if _is_code(owner, name, value)
    ]
    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        found += [Function(type(registry), name, registry.get(name)) for name in sorted(attention)]
    return found


def describe(objects: list[object], found: list[Function]) -> tuple[str, list[str]]:
    """A checksum of the code, and what of it cannot be seen."""
    unseen = [f"{one.owner.__name__}.{one.name} is patched" for one in found if _is_patched(one)]
    try:
        files = code.of_classes(_without_vllms(code.classes_of(objects)))
    except Unseen as reason:
        files = ""
        unseen.append(str(reason))
    instructions = sorted([one.name, *map(code.of_function, _layers(one.value))] for one in found)
    return hashlib.sha256(keys.encode([files, instructions])).hexdigest(), unseen


def home(function: object) -> str:
    """The module that defines a callable. `functools.wraps` can give a function another's `__module__`."""
    if isinstance(function, types.FunctionType):
        return str(function.__globals__.get("__name__"))
    return str(function.__module__ if inspect.isclass(function) else type(function).__module__)


def package(module: str) -> str:
    return module.partition(".")[0]


def _without_vllms(classes: set[type]) -> set[type]:
    """A vLLM in the same process adds a base and methods to a model's class, which only its own copy uses."""
    return {kind for kind in classes if package(kind.__module__) != "vllm"}


def _is_code(owner: Any, name: str, value: object) -> bool:
    if inspect.isclass(owner):
        is_vllms = name != "forward" and package(home(value)) == "vllm"
        # What a constructor has done is in the module's attributes.
        return callable(value) and name != "__init__" and not is_vllms
    # `torch.compile` keeps what it has compiled under such names.
    if name.startswith("__"):
        return False
    # A script that defines a model's class has other callables too, such as the model itself.
    is_library = package(owner.__name__) in LIBRARIES
    return callable(value) if is_library else isinstance(value, types.FunctionType | type | functools.partial)


def _is_patched(function: Function) -> bool:
    """A patch may read anything, such as its closure or its own module's variables."""
    owner, name, value = function
    is_file = inspect.ismodule(owner)
    expected = {*LIBRARIES, package(owner.__name__ if is_file else owner.__module__)}
    is_foreign = any(package(home(layer)) not in expected for layer in _layers(value))
    is_bound = isinstance(value, functools.partial | types.MethodType)
    if not (is_foreign or is_bound or any(map(_is_closure, _layers(value)))):
        return False
    return _defines(owner, name) if is_file else True


def _is_closure(function: object) -> bool:
    """Whether it reads variables of the function that made it, other than as a decorator does."""
    if not isinstance(function, types.FunctionType) or package(home(function)) in LIBRARIES:
        return False
    # `dataclasses` writes closures into a class's own module.
    is_written = not function.__code__.co_filename.startswith("<string>")
    variables = set(function.__code__.co_freevars) - {"__class__"}
    return is_written and bool(variables) and not hasattr(function, "__wrapped__")


def _defines(file: types.ModuleType, name: str) -> bool:
    """What a file only imports, such as a kernel, may come from anywhere."""
    try:
        return re.search(rf"^(def|class) {re.escape(name)}\b", inspect.getsource(file), re.M) is not None
    except (OSError, TypeError):
        return True


def _layers(function: object) -> Iterator[object]:
    """A function, and each one that it decorates."""
    yield function
    if isinstance(function, types.FunctionType | staticmethod) and hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)
