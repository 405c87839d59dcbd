"""Keys of version 3: a hash of the writer's root, and of a chain over the tokens that all writers share.

Keys are stored, so what these functions return for given arguments must never change.
"""

import hashlib
import struct
from collections.abc import Sequence

from kvsidecar import _core, keys
from kvsidecar.engines._layer import description
from kvsidecar.engines._layer.client import EngineClient, label

LINK_TOKENS = 64


class Namespace:
    """An engine's exact identity. When that changes, the engine makes another namespace.

    It describes the identity to the sidecar, which counts tokens by that and says how two engines differ.
    `keys_per_chunk` is for an engine whose lookups have a key for each rank or layer.
    """

    def __init__(self, client: EngineClient, identity: keys.Identity, keys_per_chunk: int = 1) -> None:
        self.identity = identity
        self._client = client
        self._root = identity.root()
        self._keys_per_chunk = keys_per_chunk
        self._fields = description.fields(identity)
        self._unshared: list[str] = []
        client.namespace = self
        self._describe()

    def root(self, tenant: str | None = None) -> bytes:
        """For a request that names this tenant. It raises `ValueError` for a name that cannot be used."""
        return root_of(self._root, self._client.tenants(tenant))

    def add_field(self, name: str, text: str) -> None:
        """Tells the sidecar something that is not a part of the identity."""
        self._fields = description.with_field(self._fields, name, text)
        self._describe()

    def set_unshared(self, reasons: Sequence[str]) -> None:
        """Tells the sidecar why the engine does not read some other kinds."""
        unshared = [description.shorten(reason, _core.REASON_BYTES) for reason in reasons[: _core.REASONS]]
        if unshared != self._unshared:
            self._unshared = unshared
            self._describe()

    def _describe(self) -> None:
        # A client has one description, which is that of its latest namespace.
        if self._client.namespace is self:
            sizes = (self.identity.chunk_tokens, self._keys_per_chunk)
            self._client._connection.describe(
                self._root, self._fields, *sizes, True, label(self._client.served_name), self._unshared
            )


def root_of(identity: bytes, tenants: Sequence[str]) -> bytes:
    return keys.derive(identity, "keys", 3, list(tenants))


def labelled(root: bytes, label: bytes) -> bytes:
    """`label` stands for how an engine makes its chunks up, and for the rank if each has keys of its own."""
    return keys.derive(root, label)


def side_keys(anchors: Sequence[bytes], side: int) -> list[bytes]:
    return keys.derive_each(anchors, "side", side)


def tail_key(key: bytes) -> bytes:
    return keys.derive(key, "tail")


def keys_of_prefixes(root: bytes, prefixes: Sequence[bytes], extra: keys.Value = None) -> list[bytes]:
    """Each prefix is a `TokenChain`'s digest at a chunk's end. `extra` is what else came before them."""
    return keys.derive_for_each(root, prefixes, extra)


def chunk_keys(root: bytes, tokens: Sequence[int], chunk_tokens: int) -> list[bytes]:
    """The keys of the whole chunks in plain text."""
    ends = range(chunk_tokens, len(tokens) + 1, chunk_tokens)
    return keys_of_prefixes(root, TokenChain().digests(tokens, ends))


class TokenChain:
    """Digests of one sequence's prefixes, which are SGLang's hashes of pages of 64 tokens.

    A link is the SHA-256 of the link before it and of 64 tokens, each as 4 little-endian bytes. A prefix
    that ends between two links has a shorter last one. With other `link_tokens` they are the hashes of
    pages of that size. A salt starts the chain as it does in SGLang.
    """

    def __init__(self, salt: str | None = None, link_tokens: int = LINK_TOKENS) -> None:
        self._first = (0, b"" if salt is None else _seed(salt))
        self._last = self._first
        self._size = link_tokens

    def digests(self, tokens: Sequence[int], ends: range) -> list[bytes]:
        """It goes on from the last call's end if it can."""
        last = self._last
        link = last if last[0] < ends.start else self._first
        digests, self._last = _core.token_digests(
            tokens, link, self._size, (ends.start, ends.step, len(ends))
        )
        return digests

    def digest(self, tokens: Sequence[int], end: int) -> bytes:
        return self.digests(tokens, range(end, end + 1))[0]


def _seed(salt: str) -> bytes:
    encoded = salt.encode("utf-8", "surrogatepass")
    return hashlib.sha256(
        b"sglang-cache-namespace-v1\0\1" + struct.pack("<Q", len(encoded)) + encoded
    ).digest()
