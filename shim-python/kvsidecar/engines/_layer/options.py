"""An engine's options as a part of its identity. Each counts unless it is known to be harmless.

So an option that a release adds can cost a miss, and never a wrong hit.
"""

import dataclasses
import enum
import fnmatch
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from kvsidecar import keys
from kvsidecar.engines._layer import code
from kvsidecar.engines._layer.unseen import Unseen, private

_DEPTH = 16
_LARGEST_FILE_BYTES = 256 << 20
# Where a transformers configuration was read from, and by which release.
_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
# Kubernetes sets these for a Service that is named after the engine.
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)")


class Harmless:
    """Names with white space between them. A `*` stands for any text."""

    def __init__(self, names: str) -> None:
        self._pattern = re.compile("|".join(map(fnmatch.translate, names.split())))

    def __contains__(self, name: str) -> bool:
        return self._pattern.fullmatch(name) is not None


def of_config(config: Any, harmless: Harmless) -> dict[str, keys.Value]:
    """The fields of nested dataclasses, by dotted names. Those at their defaults are left out."""
    return of_values(dict(_changed_fields(config, "", harmless)))


def of_variables(prefixes: tuple[str, ...], harmless: Harmless) -> dict[str, keys.Value]:
    """Those of this process's environment variables that are the engine's own."""
    names = [name for name in os.environ if name.startswith(prefixes) and name not in harmless]
    return of_values({name: os.environ[name] for name in names if not _SERVICE_VARIABLE.fullmatch(name)})


def of_values(values: Mapping[str, object]) -> dict[str, keys.Value]:
    """A value that is a file's path stands for the file's contents."""
    described: dict[str, keys.Value] = {}
    for name, value in values.items():
        try:
            described[name] = _contents(value) or plain(value)
        except Unseen as reason:
            described[name] = private(f"its option {name} {reason}")
    return described


def traits(fields: Mapping[str, keys.Value], ignored: Harmless) -> dict[str, keys.Value]:
    """The fields of an identity that its family has too. An empty one is as good as none."""
    return {
        name: value for name, value in fields.items() if name not in ignored and value not in (None, [], {})
    }


def depends_on_length(config: keys.Value) -> bool:
    """Whether a model has one of the two kinds of RoPE that are scaled by the engine's longest prompt."""
    return any(f"'{kind}'" in repr(config) for kind in ("longrope", "dynamic"))


def plain(value: Any, depth: int = _DEPTH) -> keys.Value:
    """Data that is equal in two processes if the values are alike, and differs if they are not."""
    if isinstance(value, enum.Enum):
        return str(value.name)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if not depth:
        raise Unseen("is nested too deeply to be read")
    if isinstance(value, Mapping):
        return {str(name): plain(item, depth - 1) for name, item in value.items() if name not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    if isinstance(value, Set):
        return sorted((plain(item, depth - 1) for item in value), key=keys.encode)
    if inspect.isclass(value):
        return value.__qualname__
    if inspect.isfunction(value):
        closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
        return [code.of_function(value), plain([closed_over, value.__defaults__], depth - 1)]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth - 1)
    if hasattr(value, "to_dict"):
        return plain(value.to_dict(), depth - 1)
    if getattr(value, "__dict__", None):
        return [type(value).__qualname__, plain(vars(value), depth - 1)]
    if " at 0x" in repr(value):
        raise Unseen(f"has a {type(value).__qualname__}, which cannot be read")
    return repr(value)


def _changed_fields(config: Any, prefix: str, harmless: Harmless) -> Iterator[tuple[str, object]]:
    for field in dataclasses.fields(config):
        name = prefix + field.name
        value = getattr(config, field.name, None)
        if name in harmless:
            continue
        if dataclasses.is_dataclass(value) and not hasattr(value, "to_dict"):
            if field.default is None:
                yield name, True
            yield from _changed_fields(value, f"{name}.", harmless)
        elif not _is_default(value, field):
            yield name, value


def _is_default(value: object, field: "dataclasses.Field[Any]") -> bool:
    # pydantic keeps a default inside a description of the field.
    default = getattr(field.default, "default", field.default)
    is_simple = value is None or isinstance(value, bool | int | float | str)
    return is_simple and type(value) is type(default) and value == default


def _contents(value: object) -> str | None:
    if not isinstance(value, str | Path) or not os.path.isfile(value):
        return None
    try:
        if os.path.getsize(value) > _LARGEST_FILE_BYTES:
            raise Unseen("names a file that is too large to read")
        return f"a file with the SHA-256 {hashlib.sha256(Path(value).read_bytes()).hexdigest()}"
    except OSError as error:
        raise Unseen(f"names a file that cannot be read: {error.strerror}") from error
