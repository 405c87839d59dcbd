"""The keys of SGLang's pages under the engine's exact identity.

A chunk is one page of one pool on one rank. The rank is in the key and is not a part of the chunk: SGLang
takes the shortest hit over its ranks anyway, and ranks on other nodes have other sidecars.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolName

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace, keys_of_prefixes, labelled
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import private
from kvsidecar.engines.sglang import _identity
from kvsidecar.engines.sglang._engine import RunningEngine


class Version(NamedTuple):
    """The engine as it is with one set of weights."""

    weights: str
    namespace: Namespace
    root: bytes


class Keys:
    def __init__(self, client: EngineClient, settings: Settings, engine: RunningEngine | None) -> None:
        self._client = client
        self._engine = engine
        self.fields = _identity.of_launch() | (engine.fields if engine else {})
        """The identity beside the weights."""
        self.fields |= {"weights_version": settings.weights_version, "share": settings.share}
        self._dtype = str(runtime_context.process_model_config().dtype)
        self._page_tokens: int = _identity.option("page_size")
        self._lock = threading.Lock()
        self._version: Version | None = None
        self.formats: dict[str, bytes] = {}

    def add_pool(self, pool: PoolName, layout: keys.Value, split: keys.Value) -> None:
        self.formats[pool] = format_of(pool, layout, split)

    def version(self) -> Version | None:
        """None while nothing may be cached."""
        weights = self._engine.updates.checksum() if self._engine else _unseen_weights()
        if weights is None:
            return None
        with self._lock:
            if self._version is None or self._version.weights != weights:
                fields = self.fields | {"weights": weights}
                identity = keys.Identity("", None, self._dtype, None, self._page_tokens, extra=fields)
                namespace = Namespace(self._client, identity)
                self._version = Version(weights, namespace, namespace.root())
            return self._version

    def confirm_load(self, version: Version) -> bool:
        """Whether this rank still has these weights."""
        return self._engine is None or self._engine.updates.confirm_load(version.weights)

    def confirm_save(self, version: Version) -> bool:
        """Whether every rank still has them."""
        return self._engine is None or self._engine.updates.confirm_save(version.weights)

    def own(self, version: Version, pool: PoolName, hashes: Sequence[str]) -> list[bytes]:
        root = labelled(version.root, label_of(self.formats[pool]))
        return keys_of_prefixes(root, list(map(bytes.fromhex, hashes)))


def format_of(pool: PoolName, layout: keys.Value, split: keys.Value) -> bytes:
    return keys.encode([str(pool), layout, split])


def label_of(format: bytes) -> bytes:
    return keys.derive(b"", format)


@functools.cache
def _unseen_weights() -> str:
    return private("its connector was not made by SGLang's scheduler, and cannot see the model")
