"""The root that an engine's keys start from, and what becomes of it when the weights change in place."""

import contextlib
import dataclasses
import logging
import secrets
import time
from concurrent.futures import Future, wait
from typing import NamedTuple
from weakref import WeakSet

from kvsidecar import keys
from kvsidecar.engines._layer import description
from kvsidecar.engines._layer.client import EngineClient, label

logger = logging.getLogger("kvsidecar")


class Identities(NamedTuple):
    current: keys.Identity
    older: keys.Identity | None = None
    """What keys of version 1 were made from, if chunks may be stored under those."""


def by_content(older: keys.Identity, weights: str | None, **extra: keys.Value) -> Identities:
    """Version 2 has the weights' fingerprint in place of a name and a revision, where there is one.

    `extra` replaces the other entries that have a path in them.
    """
    if weights is None:
        return Identities(older)
    entries = {**older.extra, **extra, "weights": weights}
    return Identities(dataclasses.replace(older, model="", revision=None, extra=entries), older)


def without_paths(config: object) -> object:
    """A transformers configuration, as plain data, without the folder that it was read from."""
    if not isinstance(config, dict):
        return config
    ignored = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
    return {name: without_paths(value) for name, value in config.items() if name not in ignored}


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
            if not self.generation:
                logger.warning("the weights are changed in place, so this engine shares no more with others")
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
        self,
        client: EngineClient,
        identities: Future[Identities],
        keys_per_chunk: int = 1,
        resets: Resets | None = None,
    ) -> None:
        self._client = client
        self._identities = identities
        self._keys_per_chunk = keys_per_chunk
        self._patient_until = time.monotonic() + client.timeout
        self._identity: bytes | None = None
        self._first_root: bytes | None = None
        self._older_root: bytes | None = None
        self._resets = resets or Resets()
        self._resets.namespaces.add(self)
        identities.add_done_callback(self._describe)

    def root(self, tenant: str | None = None) -> bytes | None:
        """The root of a request's tenant, or else of the one in the settings.

        It is None while the weights change, and until they are identified and the sidecar has been reached.
        It may wait for the sidecar, and within the first timeout of its life for the weights.
        """
        root = self._shared_root()
        tenant = self._client._tenant(tenant)
        return keys.derive(root, "tenant", tenant) if root and tenant else root

    def older_root(self, tenant: str | None = None) -> bytes | None:
        """The root of version 1, if a miss should be looked for under that too. Call `root` first."""
        has_changed = self._resets.is_changing or self._resets.generation
        is_read = self._client.reads_older_keys and not self._client._tenant(tenant)
        return self._older_root if is_read and not has_changed else None

    def reset(self) -> None:
        """For an engine that says only afterwards that its weights may have changed."""
        self._resets.begin()
        self._resets.end()

    def hide_from_later_engines(self) -> None:
        self._client._connection.reset(secrets.randbits(63) | 1)

    def close(self) -> None:
        """Call it before closing the client, if the `Resets` live on."""
        self._resets.namespaces.discard(self)

    def _shared_root(self) -> bytes | None:
        if self._first_root is None:
            self._find_roots()
        if self._resets.is_changing or self._identity is None:
            return None
        if self._resets.generation:
            return keys.derive(self._identity, self._resets.launch, self._resets.generation)
        return self._first_root

    def _find_roots(self) -> None:
        if not wait([self._identities], max(0.0, self._patient_until - time.monotonic())).done:
            return
        current, older = self._identities.result()
        # The callback may not have run yet.
        self._describe(self._identities)
        nonce = self._client._connection.nonce()
        if nonce is None:
            return
        if nonce and not self._resets.generation and not self._resets.is_changing:
            logger.warning(
                "this engine shares nothing with other pods, since an earlier one changed the weights of %r "
                "in place: run `kvsidecar clear --model` with that name, and restart it",
                self._client.model,
            )
        self._older_root = keys.derive(older.root(), nonce) if older else None
        self._first_root = keys.derive(current.root(), nonce)

    def _describe(self, identities: Future[Identities]) -> None:
        if self._identity is not None or identities.exception():
            return
        identity = identities.result().current
        root = identity.root()
        fields = description.fields(identity)
        # The client may have been closed meanwhile.
        with contextlib.suppress(ValueError):
            self._client._connection.describe(
                root,
                fields,
                identity.chunk_tokens,
                self._keys_per_chunk,
                True,
                label(self._client.served_name),
            )
        self._identity = root
