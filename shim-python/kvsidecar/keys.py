"""Key derivation, version 1: a SHA-256 chain from all that decides a chunk's bytes.

Keys are stored, so what these functions return for given arguments must never change.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kvsidecar import _core

Value: TypeAlias = "bool | int | float | str | bytes | Sequence[Value] | Mapping[str, Value] | None"

_DERIVE = b"kvsidecar/derive/1"
_LINK = b"kvsidecar/link/1"


def encode(value: Value) -> bytes:
    """Gives each value bytes of its own: every item carries its type and its length."""
    # The first two are what every link of a chain is made of.
    if isinstance(value, bytes):
        tag, body = b"b", value
    elif isinstance(value, (list, tuple)):
        tag, body = b"l", b"".join(map(encode, value))
    elif value is None or isinstance(value, bool):
        tag, body = b"n" if value is None else b"t" if value else b"f", b""
    elif isinstance(value, int):
        tag, body = b"i", b"%d" % value
    elif isinstance(value, float):
        tag, body = b"d", struct.pack("<d", value)
    elif isinstance(value, str):
        tag, body = b"s", value.encode("utf-8", "surrogatepass")
    elif isinstance(value, Mapping):
        tag, body = b"m", b"".join(sorted(encode(name) + encode(item) for name, item in value.items()))
    else:
        raise TypeError(f"a key cannot depend on a {type(value).__name__}: it has no stable encoding")
    return tag + struct.pack("<Q", len(body)) + body


def derive(parent: bytes, *values: Value) -> bytes:
    """A key that depends on another and on `values`, such as a request's adapter, salt or tags."""
    return hashlib.sha256(_DERIVE + encode([parent, *values])).digest()


def derive_each(parents: Sequence[bytes], *values: Value) -> list[bytes]:
    """`derive` for each parent."""
    return _core.hash_each(_DERIVE, b"", ord("b"), parents, b"".join(map(encode, values)))


def derive_for_each(
    parent: bytes, firsts: Sequence[bytes], *values: Value, as_text: bool = False
) -> list[bytes]:
    """`derive` for each first value, before the others. `as_text` takes those for strings in UTF-8."""
    tag = ord("s" if as_text else "b")
    return _core.hash_each(_DERIVE, encode(parent), tag, firsts, b"".join(map(encode, values)))


@dataclass(frozen=True)
class Identity:
    """What two engines must have in common to use each other's KV."""

    model: str
    revision: str | None
    """A commit, or a fingerprint of the weights."""
    dtype: str
    layout: Value
    chunk_tokens: int
    split: Value = None
    """How the model is divided over ranks."""
    extra: Mapping[str, Value] = field(default_factory=dict)
    """Whatever else changes the KV: quantization, RoPE settings, the attention backend."""

    def root(self) -> bytes:
        fields = [self.model, self.revision, self.dtype, self.layout, self.chunk_tokens, self.split]
        return hashlib.sha256(b"kvsidecar/root/1" + encode([*fields, self.extra])).digest()


def link(parent: bytes, tokens: Sequence[int], extra: Value = None) -> bytes:
    """The key of the chunk after `parent`. `extra` is what else went into it, such as an image's hash."""
    return links(parent, tokens, range(1), len(tokens), extra)[0]


def links(
    parent: bytes, tokens: Sequence[int], starts: range, covered: int, extra: Value = None
) -> list[bytes]:
    """The keys of the chunks after `parent`, each of which has `covered` tokens from its start on."""
    steps = (starts.start, starts.step, len(starts))
    return _core.linked_keys(_LINK, parent, tokens, steps, covered, encode(extra))


def chain(root: bytes, tokens: Sequence[int], chunk_tokens: int) -> list[bytes]:
    """The keys of the whole chunks in `tokens`."""
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}")
    return links(root, tokens, range(0, len(tokens) - chunk_tokens + 1, chunk_tokens), chunk_tokens)


def scoped(identity: bytes, hashes: Iterable[int], tags: Mapping[str, str] | None = None) -> list[bytes]:
    """The keys that integer hashes in a `LookupRequestMsg` stand for, given its `lmcache.tag.*` entries."""
    return _core.scoped_keys(identity, list((tags or {}).items()), list(hashes))
