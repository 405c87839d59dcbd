"""vLLM's KV connector. `docs/vllm.md` has the configuration."""

from typing import TYPE_CHECKING, Any

from kvsidecar.engines.vllm import _embeddings
from kvsidecar.engines.vllm._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.vllm._connector import KVSidecarConnector

__all__ = ["KVSidecarConnector"]
_export = RELEASE.exports(__name__, {"KVSidecarConnector": "_connector"})


def __getattr__(name: str) -> Any:
    exported = _export(name)
    _embeddings.restore_for_caller()
    return exported
