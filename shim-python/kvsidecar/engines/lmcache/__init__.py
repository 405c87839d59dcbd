"""LMCache on the sidecar: a storage backend, a lookup client, and an L2 adapter for its server."""

from typing import TYPE_CHECKING

from kvsidecar.engines.lmcache._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.lmcache.backend import KVSidecarBackend
    from kvsidecar.engines.lmcache.l2 import KVSidecarL2Adapter
    from kvsidecar.engines.lmcache.lookup import KVSidecarLookupClient

__all__ = ["KVSidecarBackend", "KVSidecarL2Adapter", "KVSidecarLookupClient"]
__getattr__ = RELEASE.exports(
    __name__, {"KVSidecarBackend": "backend", "KVSidecarL2Adapter": "l2", "KVSidecarLookupClient": "lookup"}
)
