"""The installed release of an engine: whether it has been tested, and whether it has what a module needs."""

import dis
import functools
import importlib
import inspect
import logging
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kvsidecar import __version__

logger = logging.getLogger("kvsidecar")

Needs = dict[str, str]
"""For a `module` or a `module:Class` of the engine, the names in it that are used, with spaces between."""


@dataclass(frozen=True)
class Release:
    """No behaviour may depend on these versions: a module probes for the feature that it wants."""

    engine: str
    installed: str
    newest_tested: str

    @property
    def series(self) -> str:
        """The installed version without its patch level."""
        return ".".join(self.installed.split(".")[:2])

    def warn_if_untested(self) -> None:
        """It warns once in a process."""
        _warn_if_untested(self)

    def check(self, needs: Needs) -> None:
        """Call it at start-up. It refuses a release that lacks any of `needs`, and names them all."""
        missing: list[str] = []
        for owner, names in needs.items():
            try:
                found = pkgutil.resolve_name(owner)
            except (ImportError, AttributeError):
                missing.append(owner)
                continue
            missing += [f"{owner}.{name}" for name in names.split() if not has(found, name)]
        if missing:
            raise self._refusal(f"it lacks {', '.join(missing)}")

    def exports(self, package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
        """A `__getattr__` for a package, given the module that each of its classes is in.

        A class is imported when it is asked for, so that a release that breaks one leaves the others usable.
        """

        def get(name: str) -> Any:
            if name not in modules:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            try:
                return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
            except (ImportError, AttributeError) as error:
                raise self._refusal(str(error)) from error

        return get

    def _refusal(self, cause: str) -> RuntimeError:
        self.warn_if_untested()
        return RuntimeError(
            f"kvsidecar {__version__} cannot work with {self.engine} {self.installed}: {cause}. "
            f"Upgrade kvsidecar, or use {self.engine} {self.newest_tested}"
        )


def has(owner: object, name: str) -> bool:
    """Whether a module or a class has `name`. A class's fields, and what its methods assign, count too."""
    if hasattr(owner, name):
        return True
    return inspect.isclass(owner) and any(name in _instance_attributes(base) for base in owner.__mro__)


@functools.cache
def _instance_attributes(owner: type) -> set[str]:
    names = set(inspect.get_annotations(owner))
    for method in filter(inspect.isfunction, vars(owner).values()):
        instructions = dis.get_instructions(inspect.unwrap(method))
        names.update(one.argval for one in instructions if one.opname == "STORE_ATTR")
    return names


@functools.cache
def _warn_if_untested(release: Release) -> None:
    installed = _numbers(release.installed)
    if not installed or installed > _numbers(release.newest_tested):
        logger.warning(
            "%s %s is newer than %s, the newest that kvsidecar %s was tested with. If it has changed in a "
            "way that the checks at start-up miss, requests are computed without the cache",
            release.engine,
            release.installed,
            release.newest_tested,
            __version__,
        )


def _numbers(version: str) -> list[int]:
    """Those that a version starts with, so that `1.2.post1` and `1.2+cpu` count as `1.2`."""
    start = re.match(r"\d+(\.\d+)*", version)
    return [int(number) for number in start[0].split(".")] if start else []
