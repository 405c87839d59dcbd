"""LMCache on the sidecar: a storage backend, a lookup client, an L2 adapter, and two connectors for vLLM."""

from typing import TYPE_CHECKING, Any

from kvsidecar.engines.lmcache import connector
from kvsidecar.engines.lmcache._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.lmcache.backend import KVSidecarBackend
    from kvsidecar.engines.lmcache.connector import KVSidecarLMCacheConnector, KVSidecarLMCacheMPConnector
    from kvsidecar.engines.lmcache.l2 import KVSidecarL2Adapter
    from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

__all__ = [
    "KVSidecarBackend",
    "KVSidecarL2Adapter",
    "KVSidecarLMCacheConnector",
    "KVSidecarLMCacheMPConnector",
    "KVSidecarLookupClient",
]
_export = RELEASE.exports(
    __name__, {"KVSidecarBackend": "backend", "KVSidecarL2Adapter": "l2", "KVSidecarLookupClient": "lookup"}
)


def __getattr__(name: str) -> Any:
    return getattr(connector, name) if name in connector.__all__ else _export(name)
