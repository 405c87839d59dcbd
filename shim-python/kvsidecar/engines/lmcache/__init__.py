"""LMCache on the sidecar: a storage backend, a lookup client, and an L2 adapter for its server."""

from kvsidecar.engines.lmcache.backend import KVSidecarBackend
from kvsidecar.engines.lmcache.l2 import KVSidecarL2Adapter
from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

__all__ = ["KVSidecarBackend", "KVSidecarL2Adapter", "KVSidecarLookupClient"]
