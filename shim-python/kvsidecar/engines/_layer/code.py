"""Identifies the code that a model runs, wherever its files lie and whatever its folder is called."""

import hashlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvsidecar import keys
from kvsidecar.engines._layer.unseen import Unseen

# A release of these is in the identity, or changes nothing but rounding. So only the files that define a
# model's own classes are read, which shows a patched installation.
_LIBRARIES = {"sglang", "transformers", "vllm"}
_IGNORED = {"torch", *sys.stdlib_module_names}


def of_objects(objects: Iterable[object]) -> str:
    """Give it a model's modules and its configuration, soon after their files were imported."""
    return of_classes(classes_of(objects))


def of_additions(objects: Iterable[object]) -> str | None:
    """The same for only the classes that no engine brings: remote code and plug-ins. None without any."""
    classes = {kind for kind in classes_of(objects) if _package(kind.__module__) not in _LIBRARIES | _IGNORED}
    return of_classes(classes) if classes else None


def classes_of(objects: Iterable[object]) -> set[type]:
    return {base for kind in {type(one) for one in objects} for base in kind.__mro__}


def of_classes(classes: set[type]) -> str:
    pending = {kind.__module__ for kind in classes if _package(kind.__module__) not in _IGNORED}
    found: set[str] = set()
    while pending:
        found.add(name := pending.pop())
        if _package(name) not in _LIBRARIES:
            pending |= set(_helpers(name)) - found
    sources = sorted({_source(name) for name in found})
    names = sorted({kind.__qualname__ for kind in classes})
    return hashlib.sha256(keys.encode([names, sources])).hexdigest()


def of_function(function: object) -> str:
    """Its instructions as they are in memory. The values that it closes over are the caller's to add."""
    return hashlib.sha256(keys.encode(_instructions(getattr(function, "__code__", None)))).hexdigest()


def _instructions(constant: object) -> keys.Value:
    if isinstance(constant, types.CodeType):
        return [constant.co_code, constant.co_names, [_instructions(one) for one in constant.co_consts]]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _helpers(name: str) -> Iterator[str]:
    """The modules of its own package that a module has imported, or imported something from."""
    for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
        if inspect.ismodule(value):
            source = value.__name__
        elif inspect.isfunction(value) or inspect.isclass(value):
            source = value.__module__ or ""
        else:
            continue
        if _package(source) == _package(name) and getattr(sys.modules.get(source), "__file__", None):
            yield source
    # A model's remote code is a folder of its own, and a constant does not say which file it is from.
    if _package(name) == "transformers_modules":
        folder = name.rpartition(".")[0]
        yield from (other for other in list(sys.modules) if other.rpartition(".")[0] == folder)


def _source(name: str) -> bytes:
    try:
        return hashlib.sha256(Path(inspect.getfile(sys.modules[name])).read_bytes()).digest()
    except (KeyError, OSError, TypeError) as error:
        raise Unseen(f"the model has code from {name!r}, whose file cannot be read") from error


def _package(module: str) -> str:
    return module.partition(".")[0]
