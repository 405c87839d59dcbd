"""All that the two connectors use of SGLang beside what they import, with the methods that they override."""

from kvsidecar.engines._layer.release import Needs

_CACHE = "sglang.srt.mem_cache"
_MANAGERS = "sglang.srt.managers"

# What cannot be checked here counts as unseen if it is missing, and is not shared:
# - moe_ep_rank, moe_ep_size and moe_tp_rank, which the parallel context makes up when they are read;
# - a model runner's token_to_kv_pool, and a host pool's k_buffer, v_buffer and kv_buffer;
# - routed_experts_weights_of_layer, which only a mixture of experts has;
# - mm_items, with the feature, modality, model_specific_data, offsets and precomputed_embeddings of each,
#   which are read only in the releases whose page hashes do not cover media.
_COMMON_NEEDS: Needs = {
    "msgspec.structs": "asdict fields",
    "msgspec.structs:FieldInfo": "default name",
    "numpy": "ndarray",
    "psutil:Process": "create_time",
    "sglang.srt.configs.model_config:ModelConfig": "context_len dtype get_total_num_kv_heads hf_config",
    "sglang.srt.eplb.expert_location:ExpertLocationMetadata": "physical_to_logical_map_cpu",
    "sglang.srt.layers.linear:LinearBase": "quant_method",
    "sglang.srt.layers.radix_attention:RadixAttention": (
        "k_scale_float layer_id sliding_window_size v_scale_float"
    ),
    "sglang.srt.lora.lora:LoRAAdapter": "added_tokens_embeddings config embedding_layers layers scaling",
    "sglang.srt.lora.lora:LoRALayer": "weights",
    "sglang.srt.lora.lora_config:LoRAConfig": "added_tokens_config hf_config",
    "sglang.srt.lora.lora_manager:LoRAManager": "lora_refs loras",
    "sglang.srt.lora.lora_registry:LoRARef": "lora_id lora_name lora_path",
    f"{_MANAGERS}.schedule_batch:Req": (
        "cache_salt extra_key finished input_embeds kv_hints lora_id multi_item_delimiter_indices "
        "multimodal_inputs origin_input_ids positional_embed_overrides skip_radix_cache_insert token_type_ids"
    ),
    f"{_MANAGERS}.schedule_batch:ScheduleBatch": "forward_mode",
    f"{_MANAGERS}.scheduler:Scheduler": (
        "_add_request_to_queue _prefetch_kvcache _request_dispatcher draft_worker flush_cache "
        "init_request_dispatcher is_initializing process_input_requests processor "
        "run_batch tp_worker tree_cache weight_updater"
    ),
    f"{_MANAGERS}.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": "_session offload_tags",
    f"{_MANAGERS}.tp_worker:TpModelWorker": (
        "load_lora_adapter load_lora_adapter_from_tensors model_runner weight_update_runners"
    ),
    "sglang.srt.model_executor.forward_batch_info:ForwardMode": "is_extend",
    "sglang.srt.model_executor.model_runner:ModelRunner": "lora_manager model model_config",
    "sglang.srt.runtime_context": (
        "attention_backends get_context get_parallel get_server_args process_model_config"
    ),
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
