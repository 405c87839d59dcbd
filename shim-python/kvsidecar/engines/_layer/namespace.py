"""Keys of version 3: a hash of the writer's root, and of a chain over the tokens that all writers share.

Keys are stored, so what these functions return for given arguments must never change.
"""

import hashlib
import struct
from collections.abc import Sequence

from kvsidecar import keys
from kvsidecar.engines._layer import description
from kvsidecar.engines._layer.client import EngineClient, label

_LINK_TOKENS = 64


class Namespace:
    """An engine's exact identity. When that changes, the engine makes another namespace.

    It describes the identity to the sidecar, which counts tokens by that and says how two engines differ.
    `keys_per_chunk` is for an engine whose lookups have a key for each rank or layer.
    """

    def __init__(self, client: EngineClient, identity: keys.Identity, keys_per_chunk: int = 1) -> None:
        self.identity = identity
        self._client = client
        self._root = identity.root()
        fields = description.fields(identity)
        client._connection.describe(
            self._root, fields, identity.chunk_tokens, keys_per_chunk, True, label(client.served_name)
        )

    def root(self, tenant: str | None = None) -> bytes:
        """For a request that names this tenant. It raises `ValueError` for a name that cannot be used."""
        return keys.derive(self._root, "keys", 3, self._client.tenants(tenant))


def chunk_key(root: bytes, prefix: bytes, extra: keys.Value = None) -> bytes:
    """`prefix` is a `TokenChain`'s digest at the chunk's end. `extra` is what else came before that."""
    return keys.derive(root, prefix, extra)


def chunk_keys(root: bytes, tokens: Sequence[int], chunk_tokens: int) -> list[bytes]:
    """The keys of the whole chunks in plain text."""
    chain = TokenChain()
    ends = range(chunk_tokens, len(tokens) + 1, chunk_tokens)
    return [chunk_key(root, chain.digest(tokens, end)) for end in ends]


class TokenChain:
    """Digests of one sequence's prefixes, which are SGLang's hashes of pages of 64 tokens.

    A link is the SHA-256 of the link before it and of 64 tokens, each as 4 little-endian bytes. A prefix
    that ends between two links has a shorter last one.
    """

    def __init__(self) -> None:
        self._links = [b""]

    def digest(self, tokens: Sequence[int], end: int) -> bytes:
        whole, rest = divmod(end, _LINK_TOKENS)
        for start in range((len(self._links) - 1) * _LINK_TOKENS, end - rest, _LINK_TOKENS):
            self._links.append(_link(self._links[-1], tokens[start : start + _LINK_TOKENS]))
        return _link(self._links[whole], tokens[end - rest : end]) if rest else self._links[whole]


def _link(previous: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(previous + struct.pack(f"<{len(tokens)}I", *tokens)).digest()
