"""Notices when this process's weights are updated in place.

SGLang tells neither a storage backend nor a linker of that, and its page hashes stay the same. So the methods
that load weights, and the one that flushes the radix cache, are wrapped. SGLang's own hook registry cannot do
it: by the time we are loaded, it passes silently over any method that another plug-in has hooked.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

from kvsidecar.engines._layer import weights
from kvsidecar.engines._layer.namespace import Resets
from kvsidecar.engines.sglang._identity import option, this_launch
from kvsidecar.engines.sglang._needs import UPDATE_METHODS


@functools.cache
def watch() -> Resets:
    # MLA's ranks read each other's pages, so they need the same keys after an update.
    resets = Resets(this_launch())
    launched = _checkpoint(option("model_path"), option("load_format"))

    def updating(arguments: Mapping[str, Any]) -> None:
        # An engine that has given its memory up loads the same files again when it wakes.
        load_format = arguments.get("load_format") or option("load_format")
        is_reload = launched and launched == _checkpoint(arguments.get("model_path"), load_format)
        if resets.generation or not is_reload:
            resets.begin()

    def flushed() -> None:
        # After a first update every flush counts: a trainer can write weights by RDMA, with no call to see.
        if resets.is_changing or resets.generation:
            resets.end()

    for name in UPDATE_METHODS.split():
        _wrap(WeightUpdater, name, before=updating)
    # Afterwards, because a flush is what stops the writes that are under way.
    _wrap(UnifiedRadixCache, "reset", after=flushed)
    return resets


def _checkpoint(path: str | None, load_format: object) -> object:
    """Equal only for the same files, unchanged and read in the same way. None if there are no files."""
    stamp = path and weights.change_stamp(path, option("revision"))
    return [stamp, load_format] if stamp else None


def _wrap(
    owner: type,
    name: str,
    before: Callable[[Mapping[str, Any]], None] = lambda arguments: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    method = getattr(owner, name)
    names = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        before(dict(zip(names, arguments, strict=False)) | options)
        result = method(*arguments, **options)
        after()
        return result

    setattr(owner, name, wrapped)
