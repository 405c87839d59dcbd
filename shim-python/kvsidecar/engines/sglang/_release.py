"""All that differs between SGLang's releases."""

from typing import Any

import sglang

from kvsidecar.engines._layer.release import Release, has

RELEASE = Release("SGLang", sglang.__version__, newest_tested="1.0.1")

# Options that change the KV, and that the oldest release does not have.
_LATER_OPTIONS = (
    "cp_kv_layout",
    "enable_dsa_fp4_indexer",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_hi_engram",
    "engram_config",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "speculative_dflash_draft_kv_ring",
    "training_free_loop",
)


def later_options() -> list[str]:
    from sglang.srt.server_args import ServerArgs

    return [name for name in _LATER_OPTIONS if has(ServerArgs, name)]


def is_replicated(storage_config: Any) -> bool:
    """Whether all tensor-parallel ranks hold the same KV pages. With MLA, a draft's KV in them can differ."""
    return bool(getattr(storage_config, "is_rank_replicated", storage_config.is_mla_model))


def every_rank_writes_drafts(storage_class: type) -> bool:
    """Whether a backend can ask for an MHA draft's pages from each rank, beside MLA pages from the first."""
    return hasattr(storage_class, "rank_keyed_mha_drafts")


def ready_recorder(linker: Any) -> Any:
    """A function whose result has the events that a copy must `synchronize` with before it touches pages."""
    if hasattr(linker, "record_transfer_ready"):
        return lambda: [linker.record_transfer_ready()]
    base = "sglang.srt.mem_cache.unified_cache.unified_cache_linker:UnifiedCacheLinker"
    RELEASE.check({base: "record_offload_ready"})
    return linker.record_offload_ready


def make_states_wait(requests: Any, counter: Any) -> None:
    """Has each recurrent layer wait for its load. Later releases do so themselves."""
    if hasattr(requests, "register_layer_transfer_counter"):
        requests.register_layer_transfer_counter(counter)
