"""Notices when this process's weights are updated in place.

SGLang tells neither a storage backend nor a linker of that, and its page hashes stay the same. So the methods
that load weights, and the one that flushes the radix cache, are wrapped. SGLang's own hook registry cannot do
it: by the time we are loaded, it passes silently over any method that another plug-in has hooked.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvsidecar._namespace import Namespace

_UPDATES = (
    "begin_weight_update",
    "load_weights_from_distributed",
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)


class Weights:
    def __init__(self) -> None:
        self.namespaces: WeakSet[Namespace] = WeakSet()
        """Each is reset by an update."""
        self.unflushed = False
        """Whether the radix cache may hold KV from other weights than the present ones."""
        self.generation = 0
        """Zero for the weights that the engine started with. It is the same on every rank."""

    def updating(self) -> None:
        if not self.unflushed:
            self.unflushed = True
            for namespace in self.namespaces:
                namespace.reset()

    def flushed(self) -> None:
        # After a first update every flush counts: a trainer can write weights by RDMA, with no call to see.
        if self.unflushed or self.generation:
            self.generation += 1
            self.unflushed = False


@functools.cache
def watch() -> Weights:
    weights = Weights()
    for name in _UPDATES:
        _wrap(WeightUpdater, name, before=weights.updating)
    # Afterwards, because a flush is what stops the writes that are under way.
    _wrap(UnifiedRadixCache, "reset", after=weights.flushed)
    return weights


def _wrap(
    owner: type,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        before()
        result = method(*arguments, **options)
        after()
        return result

    setattr(owner, name, wrapped)
