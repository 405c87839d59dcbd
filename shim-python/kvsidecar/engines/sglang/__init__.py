"""SGLang's two ways to the sidecar: a HiCache storage backend, and a linker that loads layer by layer."""

from typing import TYPE_CHECKING

from kvsidecar.engines.sglang._release import RELEASE

if TYPE_CHECKING:
    from kvsidecar.engines.sglang._linker import KVSidecarLinker
    from kvsidecar.engines.sglang._storage import KVSidecarStorage

__all__ = ["KVSidecarLinker", "KVSidecarStorage"]
__getattr__ = RELEASE.exports(__name__, {"KVSidecarLinker": "_linker", "KVSidecarStorage": "_storage"})
