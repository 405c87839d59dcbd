"""LMCache's two connectors for vLLM, with all that decides a request's KV in LMCache's keys."""

from typing import TYPE_CHECKING, Any

from kvsidecar.engines.lmcache._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.lmcache._in_process import KVSidecarLMCacheConnector
    from kvsidecar.engines.lmcache._multiprocess import KVSidecarLMCacheMPConnector

__all__ = ["KVSidecarLMCacheConnector", "KVSidecarLMCacheMPConnector"]
_export = RELEASE.exports(
    "kvsidecar.engines.lmcache",
    {"KVSidecarLMCacheConnector": "_in_process", "KVSidecarLMCacheMPConnector": "_multiprocess"},
)


def __getattr__(name: str) -> Any:
    exported = _export(name)
    # LMCache's server imports this module too, and may have no vLLM.
    from kvsidecar.engines.vllm import _embeddings

    _embeddings.restore_for_caller()
    return exported
