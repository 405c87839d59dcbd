"""An identity as short named texts, by which the sidecar tells people how two engines differ."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping

from kvsidecar import keys

# The sidecar's limits.
_FIELDS, _TEXT_BYTES = 256, 128

_SECRET = re.compile(r"(^|[._-])(token|secret|password|credentials?|(api|access|secret)_?key)$", re.I)


def fields(identity: keys.Identity) -> dict[str, str]:
    """Mappings are opened into `config.rope_theta` and the like, as deeply as the limit allows."""
    own = {field.name: getattr(identity, field.name) for field in dataclasses.fields(identity)}
    extra = own.pop("extra")
    del own["model"]
    named = own | {f"extra.{name}" if name in own else name: value for name, value in extra.items()}
    opened = {name: _readable(name, value) for name, value in named.items()}
    for depth in (3, 2, 1, 0):
        flat = [field for name, value in opened.items() for field in _flatten(name, value, depth)]
        if len(flat) <= _FIELDS:
            break
    return {shorten(name): shorten(text) for name, text in flat[:_FIELDS]}


def with_field(described: Mapping[str, str], name: str, value: str) -> dict[str, str]:
    return dict([(name, json.dumps(value)), *described.items()][:_FIELDS])


def _readable(name: str, value: object) -> object:
    """Plain JSON data, without what looks like a secret. Engines give their configurations as JSON text."""
    if isinstance(value, str) and _SECRET.search(name):
        return "(hidden)"
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return {str(inner): _readable(str(inner), item) for inner, item in value.items()}
    if isinstance(value, list | tuple):
        return [_readable(name, item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def _flatten(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if depth and value and isinstance(value, dict):
        for inner, item in value.items():
            yield from _flatten(f"{name}.{inner}", item, depth - 1)
    else:
        yield name, json.dumps(value, sort_keys=True, ensure_ascii=False)


def shorten(text: str, most_bytes: int = _TEXT_BYTES) -> str:
    """Texts that differ still do, by the digest at their end."""
    encoded = text.encode("utf-8", "backslashreplace")
    if len(encoded) <= most_bytes:
        return encoded.decode()
    digest = f"…{hashlib.sha256(encoded).hexdigest()[:12]}"
    return encoded[: most_bytes - len(digest.encode())].decode(errors="ignore") + digest
