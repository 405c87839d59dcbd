"""An engine's client, and the root that its keys start from."""

import hashlib
import secrets
from typing import Any

from kvsidecar import _core, _description, keys
from kvsidecar.client import Client


def label(model: str) -> str:
    """A model's name, shortened if it is past the sidecar's limit."""
    encoded = model.encode("utf-8", "replace")
    if len(encoded) <= _core.MODEL_NAME_BYTES:
        return encoded.decode()
    return f"{hashlib.sha256(encoded).hexdigest()[:16]}…{encoded[-400:].decode(errors='ignore')}"


def connect(model: str, socket: str | None = None, **options: Any) -> Client:
    return Client(socket, model=label(model), **options)


class Namespace:
    """Mixes an engine's resets into its identity.

    A reset means that the weights may have changed in place. The engine then takes a nonce that nobody else
    learns, since a restarted engine loads the weights on disk again. It also gives the sidecar a second one
    for engines that start later, so that they see nothing older either.

    It also describes the identity to the sidecar, which counts tokens by that and says how two engines
    differ. `keys_per_chunk` is for an engine whose lookups have a key for each rank or layer.
    """

    def __init__(self, client: Client, identity: keys.Identity, keys_per_chunk: int = 1) -> None:
        self._connection = client._connection
        self._identity = identity.root()
        self._root: bytes | None = None
        fields = _description.fields(identity)
        self._connection.describe(self._identity, fields, identity.chunk_tokens, keys_per_chunk, False)

    def root(self) -> bytes | None:
        """None until the sidecar has been reached once, which this may wait a timeout for."""
        if self._root is None and (nonce := self._connection.nonce()) is not None:
            # A reset may have come in while we waited.
            self._root = self._root or keys.derive(self._identity, nonce)
        return self._root

    def reset(self) -> None:
        self._root = keys.derive(self._identity, secrets.token_bytes(16))
        self._connection.reset(secrets.randbits(63) | 1)
