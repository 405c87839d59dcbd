"""All that differs between SGLang's releases."""

from typing import Any

import sglang

from kvsidecar.engines._layer.release import Release

RELEASE = Release("SGLang", sglang.__version__, newest_tested="1.0.1")


def is_replicated(storage_config: Any) -> bool:
    """Whether all tensor-parallel ranks hold the same KV pages. With MLA, a draft's KV in them can differ."""
    return bool(getattr(storage_config, "is_rank_replicated", storage_config.is_mla_model))


def every_rank_writes_drafts(storage_class: type) -> bool:
    """Whether a backend can ask for an MHA draft's pages from each rank, beside MLA pages from the first."""
    return hasattr(storage_class, "rank_keyed_mha_drafts")


def ready_recorder(linker: Any) -> Any:
    """A function whose result has the events that must happen before a copy touches pages."""
    if hasattr(linker, "record_transfer_ready"):
        return lambda: [event for event in linker.record_transfer_ready() if event is not None]
    base = "sglang.srt.mem_cache.unified_cache.unified_cache_linker:UnifiedCacheLinker"
    RELEASE.check({base: "record_offload_ready"})
    return linker.record_offload_ready


def make_states_wait(requests: Any, counter: Any) -> None:
    """Has each recurrent layer wait for its load. Later releases do so themselves."""
    if hasattr(requests, "register_layer_transfer_counter"):
        requests.register_layer_transfer_counter(counter)


def hashes_cover_media(request: Any) -> bool:
    """Whether SGLang's page hashes have a digest of each medium's contents and shape.

    Earlier releases have 64 bits of the pixels alone, or whatever number the client has sent in their place.
    """
    return hasattr(request, "media_prefix_identity")


def name_adapter_in_events(scheduler: Any, request: Any, name: str) -> None:
    """Later releases find the name for a KV event by the request's extra key."""
    if hasattr(scheduler, "_record_kv_event_lora_name"):
        scheduler._record_kv_event_lora_name(request, name)
