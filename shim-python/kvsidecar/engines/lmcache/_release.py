"""All that differs between LMCache's releases."""

import importlib
import importlib.util
import pkgutil
from typing import Any, TypeAlias

import lmcache

from kvsidecar.engines._layer.release import Release

RELEASE = Release("LMCache", lmcache.__version__, newest_tested="0.5.7.post1")

# Where the parts that run inside an engine are. vLLM's own connector does not find them once they have moved.
if importlib.util.find_spec("lmcache.inprocess"):
    IN_PROCESS = "lmcache.inprocess.v1"
    VLLM_ADAPTER = "lmcache.inprocess.integration.vllm.vllm_v1_adapter:LMCacheConnectorV1Impl"
    VLLM_UTILS = "lmcache.inprocess.integration.vllm.utils"
    VLLM_CONNECTOR = "lmcache.integration.vllm.lmcache_connector_v1:LMCacheConnectorV1Dynamic"
else:
    IN_PROCESS = "lmcache.v1"
    VLLM_ADAPTER = "lmcache.integration.vllm.vllm_v1_adapter:LMCacheConnectorV1Impl"
    VLLM_UTILS = "lmcache.integration.vllm.utils"
    VLLM_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector:LMCacheConnectorV1"
MP_CONNECTOR = "lmcache.integration.vllm.lmcache_mp_connector:LMCacheMPConnector"

Config: TypeAlias = Any
"""An `LMCacheEngineConfig`."""
Metadata: TypeAlias = Any
"""An `LMCacheMetadata`."""


def in_process(name: str) -> Any:
    """A `module:Class` of those that run inside an engine."""
    return pkgutil.resolve_name(f"{IN_PROCESS}.{name}")


def pin_seconds(config: Config) -> tuple[float, float]:
    """How long a pin lasts, and how often that is checked. Later releases have no settings for them."""
    return getattr(config, "pin_timeout_sec", 300), getattr(config, "pin_check_interval_sec", 30)


def local_memory_tags() -> Any:
    """Only a release that has these tags asks for them."""
    api = importlib.import_module("lmcache.v1.distributed.api")
    return api.MemoryTags(api.MemorySegment.DRAM, api.MemoryResidency.LOCAL)


def resumed_requests(running: Any) -> set[str]:
    """LMCache raises unless vLLM says which running requests were resumed. Later vLLMs send those as new."""
    return getattr(running, "resumed_req_ids", set())
