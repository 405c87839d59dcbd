"""vLLM's LMCache connector with our lookup client in it, since LMCache has no setting that loads one."""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector import LMCacheConnectorV1

from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

logger = logging.getLogger("kvsidecar")


class KVSidecarLMCacheConnector(LMCacheConnectorV1):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._lookups: KVSidecarLookupClient | None = None
        if role != KVConnectorRole.SCHEDULER:
            return
        config, manager = self._lmcache_engine.config, self._lmcache_engine._manager
        if obstacle := _obstacle(config, vllm_config.parallel_config):
            logger.warning("lookups go through LMCache's own client, because %s", obstacle)
            return
        self._lookups = KVSidecarLookupClient(config, manager.lmcache_engine_metadata)
        manager.close_lookup_client()
        manager._lookup_client = self._lookups

    def request_finished(self, request: Any, block_ids: list[int]) -> Any:
        if self._lookups is not None:
            self._lookups.cancel_lookup(request.request_id)
        return super().request_finished(request, block_ids)


def _obstacle(config: Any, parallel: Any) -> str | None:
    if config.enable_blending:
        return "kvsidecar does not store blended chunks"
    if config.enable_async_loading:
        return "with enable_async_loading, a worker loads only what it has looked up itself"
    if config.use_layerwise:
        return "a layer-wise load cannot report a miss, so each worker has to pin its own chunks"
    if parallel.pipeline_parallel_size > 1 or parallel.nnodes > 1:
        return "the scheduler cannot see the chunks of other pipeline stages or nodes"
    return None
