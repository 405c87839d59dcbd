"""The connector for LMCache inside the engine. A request's identity is a tag."""

import importlib
import logging
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.request import Request

from kvsidecar.engines.lmcache import _marks, _needs, _release
from kvsidecar.engines.lmcache._identified import Identified
from kvsidecar.engines.lmcache._release import Config
from kvsidecar.engines.lmcache._requests import LIMIT, Requests
from kvsidecar.engines.lmcache._settings import EngineSettings
from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

logger = logging.getLogger("kvsidecar")

LMCacheConnector: Any = pkgutil.resolve_name(_release.VLLM_CONNECTOR)


class KVSidecarLMCacheConnector(Identified, LMCacheConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any) -> None:
        _release.RELEASE.check(_needs.CONNECTOR_NEEDS)
        self._prepare(vllm_config)
        given = vllm_config.kv_transfer_config.kv_connector_extra_config
        given[_marks.CONNECTOR_ENTRY] = True
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            _keep_ranks_apart(given)
        super().__init__(vllm_config, role, kv_cache_config)
        self._config: Config = self._lmcache_engine.config
        self._lookups: KVSidecarLookupClient | None = None
        # A worker's: the configs of the loads that LMCache is about to start, in their order.
        self._loading: list[dict[str, Any]] = []
        # The requests whose loads have failed. A step that was planned before then computes wrong KV.
        self._failed: set[str] = set()
        self._has_limited_stores = False
        if role == KVConnectorRole.SCHEDULER:
            settings = EngineSettings.of(self._config)
            self._requests = Requests(vllm_config, settings, self._guard, _mark, self._has_siblings)
            self._replace_lookup_client(vllm_config)

    # The scheduler's calls.

    def request_finished(self, request: Request, block_ids: list[int]) -> Any:
        if self._lookups is not None:
            self._lookups.cancel_lookup(request.request_id)
        return super().request_finished(request, block_ids)

    def _forgo_hit(self, request: Request) -> None:
        self._lmcache_engine.load_specs[request.request_id].lmcache_cached_tokens = 0

    def _request_id(self, transfer: Any) -> str:
        return str(transfer.req_id)

    def _replace_lookup_client(self, vllm_config: VllmConfig) -> None:
        if obstacle := _obstacle(self._config, vllm_config.parallel_config):
            logger.warning("lookups go through LMCache's own client, because %s", obstacle)
            return
        manager = self._lmcache_engine._manager
        self._lookups = KVSidecarLookupClient(self._config, manager.lmcache_engine_metadata)
        # Closing it would end the ZeroMQ context, and wait for ever for a worker that is in this process.
        self._unused_lookups = manager._lookup_client
        manager._lookup_client = self._lookups

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        # LMCache leaves a request's tags out of its layer-wise loads and stores.
        if self._config.use_layerwise and (engine := self._lmcache_engine.lmcache_engine):
            engine.retrieve_layer = partial(self._retrieve_layers, engine.retrieve_layer)
            engine.store_layer = partial(self._store_layers, engine.store_layer)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        # LMCache forgets the last step's loads as it starts this step's, which can be after the forward pass.
        self._lmcache_engine.layerwise_retrievers = []
        self._has_limited_stores = False

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        loads = [one for one in self._transfers() if one.load_spec and one.load_spec.can_load]
        for load in self._refused(loads):
            self._fail(load)
        self._loading = [load.request_configs for load in loads if load.load_spec.can_load]
        super().start_load_kv(forward_context, **kwargs)
        if invalid := self._lmcache_engine._invalid_block_ids:
            self._failed.update(
                one.req_id
                for one in self._transfers()
                if not invalid.isdisjoint(self._blocks(one.slot_mapping))
            )

    def save_kv_layer(self, *arguments: Any, **more: Any) -> None:
        if self._config.use_layerwise and self.has_connector_metadata():
            self._limit_stores()
        super().save_kv_layer(*arguments, **more)

    def wait_for_save(self) -> None:
        self._limit_stores()
        super().wait_for_save()

    def get_finished(self, finished_req_ids: set[str]) -> Any:
        self._failed -= finished_req_ids
        return super().get_finished(finished_req_ids)

    def _blocks(self, slots: torch.Tensor) -> set[int]:
        return set((slots // self._vllm_config.cache_config.block_size).tolist())

    def _transfers(self) -> list[Any]:
        return list(self._get_connector_metadata().requests)

    def _fail(self, load: Any) -> None:
        """vLLM then computes those tokens."""
        spec = load.load_spec
        spec.can_load = False
        slots = load.slot_mapping[spec.vllm_cached_tokens : spec.lmcache_cached_tokens]
        self._lmcache_engine._invalid_block_ids.update(self._blocks(slots))

    def _limit_stores(self) -> None:
        """It acts once in a step, after the step's loads have started."""
        if self._has_limited_stores:
            return
        self._has_limited_stores = True
        # A producer stores a request whatever its `can_save` says.
        is_producer = self._lmcache_engine.kv_role == "kv_producer"
        stores = [one for one in self._transfers() if is_producer or one.save_spec.can_save]
        for store in self._refused(stores, are_stores=True):
            _cut(store, 0)
        for store in stores:
            limit = 0 if store.req_id in self._failed else store.request_configs.get(LIMIT)
            if limit is not None and limit < len(store.token_ids):
                _cut(store, limit - limit % self._config.chunk_size)

    def _retrieve_layers(self, retrieve: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        return retrieve(*arguments, **more | {"request_configs": self._loading.pop(0)})

    def _store_layers(self, store: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        configs = next(one.request_configs for one in self._transfers() if one.req_id == more["req_id"])
        return store(*arguments, **more | {"request_configs": configs})


def _mark(identity: bytes, tenant: str | None) -> tuple[None, dict[str, str]]:
    return None, _marks.tags(identity, tenant)


def _cut(store: Any, tokens: int) -> None:
    """LMCache then stores no more than these leading tokens."""
    store.token_ids = store.token_ids[:tokens]
    store.slot_mapping = store.slot_mapping[:tokens]
    store.save_spec.skip_leading_tokens = min(store.save_spec.skip_leading_tokens, tokens)


def _keep_ranks_apart(given: dict[str, Any]) -> None:
    """With MLA, LMCache takes all ranks to hold the same bytes, but a pipeline's stages hold other layers."""
    apart = {"save_only_first_rank": False, "remote_enable_mla_worker_id_as0": False}
    config = importlib.import_module(_release.VLLM_UTILS).lmcache_get_or_create_config()
    config.extra_config = (config.extra_config or {}) | apart
    if isinstance(given.get("lmcache.extra_config"), dict):
        given["lmcache.extra_config"] |= apart


def _obstacle(config: Any, parallel: Any) -> str | None:
    classes = (
        config.get_extra_config_value(f"storage_plugin.{name}.class_name")
        for name in config.storage_plugins or ()
    )
    if "KVSidecarBackend" not in classes:
        return "KVSidecarBackend is not among its storage_plugins"
    if config.enable_blending:
        return "kvsidecar does not store blended chunks"
    if config.enable_async_loading:
        return "with enable_async_loading, a worker loads only what it has looked up itself"
    if config.use_layerwise:
        return "a layer-wise load cannot report a miss, so each worker has to pin its own chunks"
    # Ray spreads ranks over nodes without saying so.
    is_on_ray = parallel.distributed_executor_backend == "ray" and parallel.tensor_parallel_size > 1
    if parallel.pipeline_parallel_size > 1 or parallel.nnodes_within_dp > 1 or is_on_ray:
        return "the scheduler cannot see the chunks of other pipeline stages or nodes"
    return None
