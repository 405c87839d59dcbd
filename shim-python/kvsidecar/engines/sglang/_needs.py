"""All that the two connectors use of SGLang beside what they import, with the methods that they override."""

from kvsidecar.engines._layer.release import Needs

UPDATE_METHODS = (
    "begin_weight_update load_weights_from_distributed update_weights_from_disk update_weights_from_ipc "
    "update_weights_from_tensor"
)
_CACHE = "sglang.srt.mem_cache"

_COMMON_NEEDS: Needs = {
    "sglang.srt.lora.lora_registry:LoRARef": "lora_id lora_path",
    "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater": UPDATE_METHODS,
    "sglang.srt.runtime_context": "attention_backends get_context get_parallel process_model_config",
    "sglang.srt.runtime_context:RuntimeContext": "config_leaf",
    f"{_CACHE}.hicache_storage:PoolHitPolicy": "ALL_PAGES TRAILING_PAGES",
    f"{_CACHE}.hicache_storage:PoolName": "DRAFT DRAFT_SWA KV MAMBA SWA",
    f"{_CACHE}.hicache_storage:PoolTransfer": "device_indices hit_policy host_indices keys name",
    f"{_CACHE}.unified_radix_cache:UnifiedRadixCache": "reset",
}

STORAGE_NEEDS: Needs = {
    **_COMMON_NEEDS,
    f"{_CACHE}.hicache_storage:HiCacheStorage": (
        "batch_exists batch_exists_v2 batch_get batch_get_v1 batch_get_v2 batch_set batch_set_v1 "
        "batch_set_v2 clear get_stats register_mem_host_pool_v2 register_mem_pool_host"
    ),
    f"{_CACHE}.hicache_storage:HiCacheStorageConfig": (
        "attn_cp_rank attn_cp_size dcp_rank dcp_size extra_config is_mla_model pp_rank pp_size tp_rank "
        "tp_size"
    ),
    f"{_CACHE}.hicache_storage:HiCacheStorageExtraInfo": "extra_info prefix_keys",
    f"{_CACHE}.hicache_storage:PoolTransferResult": (
        "extra_pool_hit_pages kv_hit_pages restorable_prefix_pages"
    ),
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost": (
        "dtype get_page_buffer_meta layer_num layout page_size start_layer storage_format_tag"
    ),
    "sglang.srt.observability.metrics_collector:StorageMetrics": (
        "backup_bandwidth backup_pgs prefetch_bandwidth prefetch_pgs"
    ),
}

# The parallel context makes up attn_dcp_size, attn_tp_rank and attn_tp_size when they are read, which the
# linker does only at start-up.
LINKER_NEEDS: Needs = {
    **_COMMON_NEEDS,
    f"{_CACHE}.allocator.paged:PagedTokenToKVPoolAllocator": "get_kvcache",
    f"{_CACHE}.cache_init_params:CacheInitParams": (
        "attn_cp_cache_group attn_cp_rank attn_cp_size attn_tp_cache_group mtp_draft_device_pools "
        "mtp_draft_mamba_pools pp_size req_to_token_pool "
        "sidecar_draft_device_pools token_to_kv_pool_allocator tp_cache_group"
    ),
    f"{_CACHE}.memory_pool:DSATokenToKVPool": "index_k_with_scale_buffer",
    f"{_CACHE}.memory_pool:HybridLinearKVPool": "full_attention_layer_id_mapping full_kv_pool",
    f"{_CACHE}.memory_pool:HybridReqToTokenPool": (
        "mamba_ckpt_pool mamba_map mamba_pool ngram_pool short_conv_pool"
    ),
    f"{_CACHE}.memory_pool:MambaPool": "mamba_cache size",
    f"{_CACHE}.memory_pool:MambaPool.State": "conv temporal",
    f"{_CACHE}.ple_state_pool:ShortConvPool": "enabled",
    f"{_CACHE}.memory_pool:MHATokenToKVPool": (
        "dtype k_buffer k_scale_buffer kv_cache_layout layer_num native_k_scale_buffer page_size size "
        "v_buffer"
    ),
    f"{_CACHE}.memory_pool:MLATokenToKVPool": "kv_buffer kv_scale_buffer",
    f"{_CACHE}.swa_memory_pool:SWAKVPool": "full_kv_pool layers_mapping swa_kv_pool",
    f"{_CACHE}.unified_cache.component_type:ComponentType": "FULL MAMBA SWA",
    f"{_CACHE}.unified_cache.unified_cache_linker:LayerWiseLoadCounter": (
        "complete fail finish num_layers reset update_producer"
    ),
    f"{_CACHE}.unified_cache.unified_cache_linker:UnifiedCacheLinker": (
        "cancel_queued_load close finish_layer_wise_loading load lookup num_completed_offloads offload "
        "pop_completed_offload reset start_layer_wise_loading"
    ),
}
