"""All that the connector uses of vLLM beside what it imports.

Its hooks are here too, since one that a release has renamed would never be called.
"""

from kvsidecar.engines._layer.release import Needs

NEEDS: Needs = {
    "transformers:PreTrainedConfig": "to_dict",
    "vllm.config:VllmConfig": (
        "cache_config compilation_config ec_transfer_config instance_id kv_transfer_config load_config "
        "lora_config model_config num_hash_lookahead_tokens num_prefill_lookahead_tokens offload_config "
        "parallel_config speculative_config"
    ),
    "vllm.config:CacheConfig": "cache_dtype enable_prefix_caching",
    "vllm.config:CompilationConfig": "static_forward_context",
    "vllm.config:ECTransferConfig": "is_ec_consumer",
    "vllm.config:KVTransferConfig": (
        "is_kv_consumer is_kv_producer kv_connector_extra_config kv_load_failure_policy"
    ),
    "vllm.config:LoadConfig": "download_dir load_format",
    "vllm.config:LoRAConfig": "enable_tower_connector_lora",
    "vllm.config:ModelConfig": (
        "disable_sliding_window dtype get_total_num_hidden_layers get_total_num_kv_heads hf_config "
        "config_format hf_config_path hf_overrides "
        "hf_text_config is_moe is_prefix_caching_supported max_model_len model "
        "model_weights multimodal_config quantization quantization_config revision served_model_name"
    ),
    "vllm.config:MultiModalConfig": (
        "allow_missing_mm_embeddings enable_mm_embeds mm_processor_cache_gb mm_processor_cache_type "
        "mm_processor_kwargs"
    ),
    "vllm.config:OffloadConfig": "prefetch",
    "vllm.config:PrefetchOffloadConfig": "offload_group_size",
    "vllm.config:ParallelConfig": (
        "data_parallel_size decode_context_parallel_size enable_elastic_ep enable_eplb "
        "pipeline_parallel_size prefill_context_parallel_size tensor_parallel_size"
    ),
    "vllm.config:SpeculativeConfig": "draft_model_config method model revision",
    "vllm.distributed.kv_events:BlockRemoved": "block_hashes group_idx medium",
    "vllm.distributed.kv_events:BlockStored": (
        "block_hashes block_size extra_keys group_idx kv_cache_spec_kind kv_cache_spec_sliding_window "
        "lookahead_token_ids lora_id lora_name medium parent_block_hash session_id token_ids"
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": (
        "_get_connector_metadata _kv_cache_config _kv_transfer_config _vllm_config "
        "bind_connector_metadata bind_gpu_block_pool build_connector_meta build_connector_worker_meta "
        "get_external_cache_hit_sources get_num_new_matched_tokens on_new_request "
        "get_transfer_results handle_preemptions has_pending_block_frees "
        "has_pending_push_work register_kv_caches requires_kv_delivery reset_cache "
        "set_xfer_handshake_metadata_pp_aware shutdown start_load_kv take_events unregister_kv_caches "
        "update_connector_output update_state_after_alloc wait_for_save"
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorTransferResults": (
        "failed_recving finished_recving"
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.base:SupportsHMA": "request_finished_all_groups",
    "vllm.distributed.parallel_state:GroupCoordinator": "cpu_group rank_in_group world_size",
    "vllm.envs": "VLLM_BATCH_INVARIANT",
    "vllm.engine.arg_utils:EngineArgs": "create_engine_config enable_mm_embeds",
    "vllm.lora.model_manager:LoRAModelManager": "list_adapters",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_adapter_manager",
    "vllm.model_executor.layers.attention:Attention": "head_size head_size_v impl kv_cache num_kv_heads",
    "vllm.model_executor.layers.linear:RowParallelLinear": "input_size_per_partition quant_method",
    "vllm.lora.request:LoRARequest": "adapter_id load_inplace lora_int_id lora_name lora_path name",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "data identifier mm_position modality",
    "vllm.multimodal.inputs:MultiModalKwargsItem": "get_data",
    "vllm.multimodal.inputs:PlaceholderRange": "is_embed length offset",
    "vllm.v1.attention.backend:AttentionBackend": "get_name",
    "vllm.v1.core.block_pool:BlockPool": (
        "blocks enable_kv_cache_events evict_blocks free_blocks hash_block_size kv_event_queue "
        "num_hash_lookahead_tokens reset_prefix_cache touch"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
    "vllm.v1.core.kv_cache_utils": (
        "generate_block_hash_extra_keys maybe_convert_block_hash resolve_block_hashes to_event_extra_keys"
    ),
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_hash block_id ref_cnt",
    "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads get_block_ids",
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "kv_connector_block_state num_scheduled_tokens preempted_req_ids"
    ),
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "kv_cache_manager requests reset_prefix_cache running schedule"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool",
    "vllm.v1.engine.core:EngineCore": "model_executor",
    "vllm.v1.executor:Executor": "collective_rpc is_sleeping",
    "vllm.v1.kv_cache_interface:AttentionSpec": "head_size max_tp_shards num_kv_heads state_content_bytes",
    "vllm.v1.kv_cache_interface:MambaSpec": "dtypes shapes",
    "vllm.v1.kv_cache_interface:KVCacheConfig": (
        "cache_hit_alignment_tokens kv_cache_groups kv_tp_replicas needs_kv_cache_zeroing num_blocks "
        "prefix_cache_retention_interval"
    ),
    "vllm.v1.metrics.cache_hit_source:CacheHitSource": "DISK EXTERNAL_UNSPECIFIED HOST",
    "vllm.v1.outputs:KVConnectorOutput": "failed_recving finished_recving kv_connector_worker_meta",
    "vllm.v1.request:Request": (
        "_all_token_ids _block_hasher all_token_ids block_hashes cache_salt is_finished kv_transfer_params "
        "lora_request mm_features num_computed_tokens "
        "num_in_flight_tokens num_output_placeholders num_output_tokens num_prompt_tokens "
        "num_tokens prompt_embeds prompt_is_token_ids request_id "
        "arrival_time kv_hints resumable session_id shared_prefix_boundary status stop_reason"
    ),
    "vllm.v1.kv_hints:KvHintsEnvelope": "actions",
    "vllm.v1.kv_hints:KvHintAction": "action_type action_version payload",
    "vllm.v1.request:RequestStatus": (
        "FINISHED_ABORTED FINISHED_LENGTH_CAPPED FINISHED_STOPPED RUNNING WAITING_FOR_REMOTE_KVS"
    ),
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "add_lora lora_manager",
    "vllm.v1.worker.worker_base:WorkerBase": "get_model vllm_config",
}

# cpu_linear, do_kv_cache_update, get_draft_model, and a layer's weight, _k_scale, _k_scale_float and
# _v_scale_float are not checked, since they belong to a platform or a backend.
# Without one of them, an engine only shares less.
