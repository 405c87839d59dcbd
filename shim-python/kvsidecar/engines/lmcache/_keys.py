"""The sidecar's keys for an LMCache engine's keys. A scheduler and its workers derive the same ones.

Each rank, and with `use_layerwise` each layer, has keys of its own rather than a part of a shared chunk:
LMCache's ranks store and look up by themselves, and may be on different nodes.
"""

import dataclasses
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future

from lmcache.utils import CacheEngineKey, LayerCacheEngineKey

from kvsidecar import _core, keys
from kvsidecar.engines._layer import background, weights
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Identities, Namespace, by_content
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.lmcache._release import Config, Metadata
from kvsidecar.engines.lmcache._settings import TENANT_TAG, EngineSettings

logger = logging.getLogger("kvsidecar")

BATCH = _core.BATCH
"""The most keys that the sidecar takes in one call. A hit ends there."""


def identify(identity: keys.Identity, settings: Settings) -> Future[Identities]:
    """Adds the weights that the identity's model names."""
    fingerprints = weights.of_model(identity.model, None, settings)

    def complete() -> Identities:
        content, older = fingerprints.result()
        return by_content(dataclasses.replace(identity, revision=older), content)

    return background.start(complete)


def tenant_of(engine_keys: Sequence[CacheEngineKey]) -> str | None:
    """That of one request's keys, if our connector has named it."""
    tags = dict(engine_keys[0].tags or ()) if engine_keys else {}
    return bytes.fromhex(tags[TENANT_TAG]).decode() if TENANT_TAG in tags else None


class EngineKeys:
    def __init__(self, client: EngineClient, config: Config, metadata: Metadata) -> None:
        if config.enable_blending:
            raise ValueError(
                "kvsidecar does not store the token positions that blending needs: "
                "turn enable_blending off, or take kvsidecar out of storage_plugins"
            )
        _warn_of_seeded_hashes(config.pre_caching_hash_algorithm)
        switches = ["save_only_first_rank", "remote_enable_mla_worker_id_as0"]
        self._ranks_share = metadata.use_mla and any(
            config.get_extra_config_value(name, True) for name in switches
        )
        self.ranks = range(1 if self._ranks_share else metadata.world_size)
        """The ranks that hold different bytes."""
        self.per_chunk: int = metadata.kv_shape[0] if config.use_layerwise else 1
        """How many keys one rank has for a chunk."""
        self._layerwise = config.use_layerwise
        self._chunk_tokens: int = config.chunk_size
        self._client = client
        settings = EngineSettings.of(config)
        identity = keys.Identity(
            model=metadata.model_name,
            revision=None,
            dtype=str(metadata.kv_dtype),
            layout=[
                "lmcache",
                metadata.kv_shape,
                metadata.use_mla,
                config.use_layerwise,
                config.use_gpu_connector_v3,
            ],
            chunk_tokens=config.chunk_size,
            split=[metadata.world_size, self._ranks_share, os.environ.get("VLLM_PP_LAYER_PARTITION")],
            extra={
                "hash": config.pre_caching_hash_algorithm,
                "weights_version": settings.weights_version,
            },
        )
        self._identities = identify(identity, settings)
        self._namespace = Namespace(client, self._identities, len(self.ranks) * self.per_chunk)

    def of(self, engine_keys: Sequence[CacheEngineKey]) -> list[bytes]:
        """One key for each, or none at all until the sidecar has been reached once."""
        root = self._namespace.root()
        if root is None:
            return []
        is_named = self._identities.result().older is None
        return [self._derive(root, key, key.model_name if is_named else "") for key in engine_keys]

    def older(self, engine_keys: Sequence[CacheEngineKey]) -> list[bytes]:
        """Their keys of version 1, or none if those are not read."""
        root = self._namespace.older_root()
        return [self._derive(root, key, key.model_name) for key in engine_keys] if root else []

    def look_up(self, engine_keys: Sequence[CacheEngineKey], pin: str | None = None) -> int:
        chain = self.of(engine_keys[:BATCH])
        count = self._client.lookup(chain, pin=pin, tenant=tenant_of(engine_keys))
        older = self.older(engine_keys[:BATCH]) if count < len(chain) else []
        if older and self._client.copy_chain(older, chain, count):
            return self._client.lookup(chain, pin=pin)
        return count

    def layers(self, key: CacheEngineKey) -> list[CacheEngineKey]:
        """The keys that make up the chunk that `key` belongs to."""
        return list(key.split_layers(self.per_chunk)) if self._layerwise else [key]

    def count_tokens(self, engine_keys: Sequence[CacheEngineKey]) -> int:
        """Each chunk counts once: on the first rank, and with its first layer."""
        firsts = [
            key
            for key in engine_keys
            if key.worker_id == 0 and not (isinstance(key, LayerCacheEngineKey) and key.layer_id)
        ]
        return len(firsts) * self._chunk_tokens

    def _derive(self, root: bytes, key: CacheEngineKey, model: str) -> bytes:
        rank = 0 if self._ranks_share else key.worker_id
        layer = key.layer_id if isinstance(key, LayerCacheEngineKey) else None
        # A tag is whatever JSON the request had. LMCache's own stores key by its text too.
        tags = {name: str(value) for name, value in key.tags or ()}
        return keys.derive(root, model, key.chunk_hash, rank, layer, tags)


def _warn_of_seeded_hashes(algorithm: str) -> None:
    if not algorithm.startswith("sha256") and os.environ.get("PYTHONHASHSEED", "random") in ("", "random"):
        logger.warning(
            "LMCache's %r chunk hashes differ between processes, so no other process, nor this one after "
            "a restart, will find these chunks: set pre_caching_hash_algorithm to sha256_cbor",
            algorithm,
        )
