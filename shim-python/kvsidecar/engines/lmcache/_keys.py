"""The sidecar's keys for an LMCache engine's keys. A scheduler and its workers derive the same ones.

Each rank, and with `use_layerwise` each layer, has keys of its own rather than a part of a shared chunk:
LMCache's ranks store and look up by themselves, and may be on different nodes.
"""

import dataclasses
import logging
import os
import re
import traceback
from collections.abc import Sequence
from functools import partial

from lmcache.utils import CacheEngineKey, LayerCacheEngineKey

from kvsidecar import _core, keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._older.lmcache import ProgramRoots
from kvsidecar.engines.lmcache import _marks
from kvsidecar.engines.lmcache._release import Config, Metadata
from kvsidecar.engines.lmcache._settings import EngineSettings

logger = logging.getLogger("kvsidecar")

BATCH = _core.BATCH
"""The most keys that the sidecar takes in one call. A hit ends there."""

_ENGINES_MODULE = re.compile(r"(vllm|sglang|tensorrt_llm|lmcache(\.inprocess)?\.integration)\.")
_REFUSAL = (
    "LMCache's keys do not say which weights, options and adapter this engine computes with, so it would get "
    "wrong KV: give vLLM the kv_connector KVSidecarLMCacheConnector, with the kv_connector_module_path "
    "kvsidecar.engines.lmcache, or use kvsidecar's own connector for the engine"
)


def check_caller(metadata: Metadata) -> None:
    """A program that makes its own `LMCacheEngine` chooses the tags. In an engine, our connector must."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    is_engine = metadata.kv_connector_extra_config is not None or any(map(_ENGINES_MODULE.match, modules))
    if is_engine and not _has_our_connector(metadata):
        raise ValueError(_REFUSAL)


def tenant_of(engine_keys: Sequence[CacheEngineKey]) -> str | None:
    """That of one request's keys, if our connector has named it."""
    return _marks.tenant_of_tags(engine_keys[0].tags) if engine_keys else None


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
        keys_per_chunk = len(self.ranks) * self.per_chunk
        self._writer: Namespace | ProgramRoots
        if _has_our_connector(metadata):
            self._writer = Namespace(client, dataclasses.replace(identity, model=""), keys_per_chunk)
        else:
            self._writer = ProgramRoots(client, identity, settings, keys_per_chunk)
        self._copy_lane = client.lane("copy")

    def chains(self, engine_keys: Sequence[CacheEngineKey]) -> list[list[bytes]]:
        """Their keys under each root that is read, the one that is written first. There may be none yet."""
        if isinstance(self._writer, ProgramRoots):
            roots = self._writer.get()
            return [[root.key(key.model_name, *self._fields(key)) for key in engine_keys] for root in roots]
        if any(_marks.IDENTITY_TAG not in dict(key.tags or ()) for key in engine_keys):
            raise ValueError(_REFUSAL)
        root = self._writer.root(tenant_of(engine_keys))
        return [[keys.derive(root, *self._fields(key)) for key in engine_keys]]

    def look_up(self, engine_keys: Sequence[CacheEngineKey], pin: str | None = None) -> int:
        """It takes one round trip."""
        chains = self.chains(engine_keys[:BATCH])
        tenant = tenant_of(engine_keys)
        if len(chains) < 2:
            return self._client.lookup(chains[0], pin=pin, tenant=tenant) if chains else 0
        own, older = self._client.find([(chain, ()) for chain in chains], pin, tenant=tenant)
        if older.chunks > own.chunks:
            self._copy_lane.submit(partial(self._copy, chains, range(own.chunks, older.chunks), tenant), None)
        return max(own.chunks, older.chunks)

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

    def _fields(self, key: CacheEngineKey) -> tuple[int, int, int | None, dict[str, str]]:
        rank = 0 if self._ranks_share else key.worker_id
        layer = key.layer_id if isinstance(key, LayerCacheEngineKey) else None
        # A tag is whatever JSON the request had. LMCache's own stores key by its text too.
        tags = {name: str(value) for name, value in key.tags or ()}
        return key.chunk_hash, rank, layer, tags

    def _copy(self, chains: list[list[bytes]], chunks: range, tenant: str | None) -> None:
        """LMCache stores only what follows a hit, and a lookup finds that only after a hit in its chain."""
        own, older = chains
        for chunk, view in zip(chunks, self._client.view(older[chunks.start : chunks.stop]), strict=False):
            data = [bytearray(view.nbytes)]
            self._client.read([view], data)
            parent = own[chunk - 1] if chunk else None
            if not self._client.put([own[chunk]], data, parent=parent, tenant=tenant):
                return


def _has_our_connector(metadata: Metadata) -> bool:
    return _marks.CONNECTOR_ENTRY in (metadata.kv_connector_extra_config or {})


def _warn_of_seeded_hashes(algorithm: str) -> None:
    if not algorithm.startswith("sha256") and os.environ.get("PYTHONHASHSEED", "random") in ("", "random"):
        logger.warning(
            "LMCache's %r chunk hashes differ between processes, so no other process, nor this one after "
            "a restart, will find these chunks: set pre_caching_hash_algorithm to sha256_cbor",
            algorithm,
        )
