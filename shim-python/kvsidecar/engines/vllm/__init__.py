"""vLLM's KV connector. `docs/vllm.md` has the configuration."""

from kvsidecar.engines.vllm._connector import KVSidecarConnector

__all__ = ["KVSidecarConnector"]
