"""vLLM's KV connector. `docs/vllm.md` has the configuration."""

from typing import TYPE_CHECKING

from kvsidecar.engines.vllm._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.vllm._connector import KVSidecarConnector

__all__ = ["KVSidecarConnector"]
__getattr__ = RELEASE.exports(__name__, {"KVSidecarConnector": "_connector"})
