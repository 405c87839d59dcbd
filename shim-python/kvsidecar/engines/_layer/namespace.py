"""The root that an engine's keys start from, and what becomes of it when the weights change in place."""

import secrets
from weakref import WeakSet

from kvsidecar import Client, keys
from kvsidecar.engines._layer import description
from kvsidecar.engines._layer.client import EngineClient


class Resets:
    """The changes to the weights of a running engine.

    While the weights change, nothing is cached. Afterwards the keys depend on `launch`, which no other engine
    knows, since a restarted engine loads the weights on disk again. The ranks of one engine that must read
    each other's chunks give the same `launch`. The sidecar also gets a new nonce for engines that start
    later, so that they see nothing older either.
    """

    def __init__(self, launch: str | None = None) -> None:
        self.launch = launch or secrets.token_hex(16)
        self.generation = 0
        """How many changes have ended."""
        self.is_changing = False
        self.namespaces: WeakSet[Namespace] = WeakSet()

    def begin(self) -> None:
        """Call it before the weights change. It waits for the sidecar, up to the timeout."""
        if not self.is_changing:
            self.is_changing = True
            for namespace in self.namespaces:
                namespace.hide_from_later_engines()

    def end(self) -> None:
        """Call it once the engine holds no KV from the weights before."""
        self.generation += 1
        self.is_changing = False


class Namespace:
    """Mixes an engine's resets into its identity.

    It also describes the identity to the sidecar, which counts tokens by that and says how two engines
    differ. `keys_per_chunk` is for an engine whose lookups have a key for each rank or layer.
    """

    def __init__(
        self, client: Client, identity: keys.Identity, keys_per_chunk: int = 1, resets: Resets | None = None
    ) -> None:
        self._connection = client._connection
        self._identity = identity.root()
        self._first_root: bytes | None = None
        self._resets = resets or Resets()
        self._resets.namespaces.add(self)
        fields = description.fields(identity)
        tallies_loads = isinstance(client, EngineClient)
        self._connection.describe(
            self._identity, fields, identity.chunk_tokens, keys_per_chunk, tallies_loads
        )

    def root(self) -> bytes | None:
        """None while the weights change, and until the sidecar has been reached, which it may wait for."""
        if self._first_root is None and (nonce := self._connection.nonce()) is not None:
            self._first_root = keys.derive(self._identity, nonce)
        if self._resets.is_changing:
            return None
        if self._resets.generation:
            return keys.derive(self._identity, self._resets.launch, self._resets.generation)
        return self._first_root

    def reset(self) -> None:
        """For an engine that says only afterwards that its weights may have changed."""
        self._resets.begin()
        self._resets.end()

    def hide_from_later_engines(self) -> None:
        self._connection.reset(secrets.randbits(63) | 1)

    def close(self) -> None:
        """Call it before closing the client, if the `Resets` live on."""
        self._resets.namespaces.discard(self)
