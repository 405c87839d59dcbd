"""vLLM's LMCache connector, with tags on requests that must not share KV, and with our lookup client."""

import copy
import logging
import pkgutil
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvsidecar import keys
from kvsidecar.engines._layer.requests import named_tenant
from kvsidecar.engines.lmcache import _needs, _release
from kvsidecar.engines.lmcache._settings import TAGS_REQUESTS, TENANT_TAG
from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

logger = logging.getLogger("kvsidecar")

_TENANT_CONFIG = f"lmcache.tag.{TENANT_TAG}"

LMCacheConnector: Any = pkgutil.resolve_name(_release.VLLM_CONNECTOR)


class KVSidecarLMCacheConnector(LMCacheConnector):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        _release.RELEASE.check(_needs.CONNECTOR_NEEDS)
        vllm_config.kv_transfer_config.kv_connector_extra_config[TAGS_REQUESTS] = True
        super().__init__(vllm_config, role, kv_cache_config)
        self._lookups: KVSidecarLookupClient | None = None
        if role != KVConnectorRole.SCHEDULER:
            return
        config = self._lmcache_engine.config
        manager = self._lmcache_engine._manager
        if obstacle := _obstacle(config, vllm_config.parallel_config):
            logger.warning("lookups go through LMCache's own client, because %s", obstacle)
            return
        self._lookups = KVSidecarLookupClient(config, manager.lmcache_engine_metadata)
        manager.close_lookup_client()
        manager._lookup_client = self._lookups

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        # vLLM calls this before it schedules a request, so the stores get the same tag.
        configs = _request_configs(request)
        given = request.kv_transfer_params
        if configs or (isinstance(given, dict) and _TENANT_CONFIG in given):
            params = request.sampling_params = copy.copy(request.sampling_params)
            extra = params.extra_args = dict(params.extra_args or {})
            kept = dict(extra.get("kv_transfer_params") or {})
            # A gateway checks `tenant`, so a caller must not be able to name one by its tag.
            kept.pop(_TENANT_CONFIG, None)
            extra["kv_transfer_params"] = kept | configs
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        _release.mark_resumed_requests(scheduler_output.scheduled_cached_reqs)
        return super().build_connector_meta(scheduler_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> Any:
        if self._lookups is not None:
            self._lookups.cancel_lookup(request.request_id)
        return super().request_finished(request, block_ids)


def _request_configs(request: Any) -> dict[str, Any]:
    """What changes a request's KV, or who may share it, and is missing from LMCache's keys."""
    if request.sampling_params is None:
        return {}
    if request.lora_request is not None or request.prompt_embeds is not None:
        return _uncached(request)
    configs = {}
    try:
        if tenant := named_tenant(request.kv_transfer_params):
            configs[_TENANT_CONFIG] = tenant.encode().hex()
    except ValueError as error:
        logger.warning("a request is not cached: %s", error)
        return _uncached(request)
    if request.cache_salt is not None:
        configs["lmcache.tag.kvsidecar"] = keys.derive(b"", request.cache_salt).hex()
    return configs


def _uncached(request: Any) -> dict[str, Any]:
    alone = keys.derive(b"", request.request_id, request.arrival_time)
    return {"lmcache.tag.kvsidecar": alone.hex(), "lmcache.skip_save": True}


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
