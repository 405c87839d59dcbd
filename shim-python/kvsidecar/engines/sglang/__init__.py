"""SGLang's two ways to the sidecar: a HiCache storage backend, and a linker that loads layer by layer."""

from kvsidecar.engines.sglang._linker import KVSidecarLinker
from kvsidecar.engines.sglang._storage import KVSidecarStorage

__all__ = ["KVSidecarLinker", "KVSidecarStorage"]
