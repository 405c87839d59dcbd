"""The settings of an engine module, from its engine's configuration or else from the environment."""

import contextlib
import difflib
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import Self

_KINDS = {str: "text", float: "a number", int: "a whole number", bool: "true or false"}
_BOOLEANS = {"true": True, "false": False}
# How alike a name must be to one of ours to count as a misspelling of it, from 0 to 1.
_MISSPELLING = 0.7


@dataclass(frozen=True)
class Settings:
    """Those that every module has. Each falls back on `KVSIDECAR_<NAME>`. A subclass adds a module's own."""

    socket: str | None = None
    timeout: float = 2.0
    weights_version: str | None = None
    copy_method: str | None = None
    older_keys: bool = True
    share: str = "proved"
    tenant: str | None = None

    def __post_init__(self) -> None:
        if self.share not in ("proved", "exact"):
            raise ValueError(f"kvsidecar's setting 'share' must be proved or exact, not {self.share!r}")

    @classmethod
    def read(cls, given: Mapping[str, Any], *, prefix: str = "", shared: bool = False) -> "Self":
        """Takes the entries that start with `prefix`, and refuses a name or a value that it does not know.

        In a `shared` mapping the engine keeps settings of its own, so only a misspelt name is refused.
        """
        values: dict[str, Any] = {}
        for field in fields(Settings):
            if text := os.environ.get(f"KVSIDECAR_{field.name.upper()}", "").strip():
                values[field.name] = text

        types = typing.get_type_hints(cls)
        for entry, value in given.items():
            if not entry.startswith(prefix):
                continue
            name = entry.removeprefix(prefix)
            if name not in types:
                _refuse_name(name, list(types), only_if_misspelt=shared)
            elif value is not None:
                values[name] = value
        return cls(**{name: _convert(name, value, types[name]) for name, value in values.items()})


def _refuse_name(name: str, known: list[str], only_if_misspelt: bool) -> None:
    if meant := difflib.get_close_matches(name, known, n=1, cutoff=_MISSPELLING):
        raise ValueError(f"kvsidecar has no setting {name!r}: did you mean {meant[0]!r}?")
    if not only_if_misspelt:
        raise ValueError(f"kvsidecar has no setting {name!r}: it has {', '.join(known)}")


def _convert(name: str, value: object, annotation: Any) -> Any:
    """A value means the same with quotes and without."""
    kind, *_ = typing.get_args(annotation) or [annotation]
    text = str(value)
    with contextlib.suppress(ValueError, KeyError):
        return _BOOLEANS[text.strip().lower()] if kind is bool else kind(text)
    raise ValueError(f"kvsidecar's setting {name!r} must be {_KINDS[kind]}, not {value!r}")
