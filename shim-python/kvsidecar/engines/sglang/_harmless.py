"""The options and variables of SGLang that are known to change no KV, or nothing but its rounding.

Everything else is in the engine's identity, and in its family too unless it is in `LAYOUT`. Add a name only
after reading what SGLang does with it. The names of options are written out, so that one that a release adds
matches none.
"""

from kvsidecar.engines._layer.options import Harmless

# What these choose is identified as it is in memory: the weights, the configuration, the code and the tokens.
_SOURCES = """
    model_path revision load_format model_loader_extra_config trust_remote_code json_model_override_args
    download_dir model_checksum delete_ckpt_after_loading decrypted_config_file decrypted_draft_config_file
    weight_version random_seed tokenizer_path tokenizer_mode tokenizer_backend skip_tokenizer_init
    speculative_draft_model_path speculative_draft_model_revision speculative_draft_load_format
    startup_weight_load_mode custom_weight_loader weight_loader_disable_mmap
    weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads weight_loader_drop_cache_after_load
    remote_instance_weight_loader_seed_instance_ip remote_instance_weight_loader_seed_instance_service_port
    remote_instance_weight_loader_send_weights_group_ports remote_instance_weight_loader_backend
    remote_instance_weight_loader_start_seed_via_transfer_engine modelexpress_config
    checkpoint_engine_wait_weights_before_ready weight_cache_mode weight_cache_socket weight_cache_timeout
    weight_cache_transport modelopt_checkpoint_save_path modelopt_export_path lora_paths
"""

# These act on a request before the model does, or on its logits afterwards. Media are keyed as processed.
_REQUESTS = """
    served_model_name chat_template trust_request_chat_template hf_chat_template_name completion_template
    file_storage_path enable_cache_report return_input_ids return_output_ids reasoning_parser
    default_chat_template_kwargs enable_strict_thinking tool_call_parser tool_server sampling_defaults
    preferred_sampling_params allow_auto_truncate stream_interval batch_notify_size
    stream_response_default_include_usage incremental_streaming_output enable_response_store
    sampling_backend grammar_backend constrained_json_whitespace_pattern
    constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt enable_custom_logit_processor
    sampling_mask_max_tokens enable_fp32_lm_head allowed_media_domains allowed_local_media_paths
    allow_local_media_files allow_private_media_hosts media_url_max_file_size_mb media_url_timeout
    limit_mm_data_per_request mm_preprocess_cache_size_mb enable_dynamic_batch_tokenizer
    dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout enable_tokenizer_batch_encode
    disable_tokenizer_batch_decode speculative_num_steps speculative_num_draft_tokens
    speculative_accept_threshold_single speculative_accept_threshold_acc
"""

# How much runs at once, and in which order. A pool's layout is in its own keys.
_CAPACITY = """
    mem_fraction_static max_running_requests max_running_requests_cap _max_running_requests_explicitly_set
    max_queued_requests max_total_tokens chunked_prefill_size enable_dynamic_chunking enable_mixed_chunk
    max_prefill_tokens prefill_max_requests prefill_decode_interval prefill_decode_interval_min_bs
    schedule_policy schedule_conservativeness shortest_prefill_aging_factor enable_priority_scheduling
    disable_priority_preemption default_priority_value abort_on_priority_when_disabled
    schedule_low_priority_values_first priority_scheduling_preemption_threshold retraction_policy
    swa_full_tokens_ratio _swa_full_tokens_ratio_explicitly_set radix_eviction_policy
    radix_eviction_policy_config _radix_eviction_policy_explicitly_set disable_radix_cache
    disable_overlap_schedule num_continuous_decode_steps scheduler_recv_interval pp_max_micro_batch_size
    pp_async_batch_depth max_mamba_cache_size mamba_full_memory_ratio mamba_max_states_per_path
    max_host_loras max_device_loras device_lora_eviction_policy max_loaded_loras max_loras_per_batch
    lora_eviction_policy lora_drain_wait_threshold enable_lora_overlap_loading
    enable_prefill_delayer prefill_delayer_max_delay_passes prefill_delayer_token_usage_low_watermark
    prefill_delayer_forward_passes_buckets prefill_delayer_wait_seconds_buckets
    prefill_delayer_queue_min_ratio prefill_delayer_max_delay_ms min_free_slots_delay
    enable_memory_saver enable_weights_cpu_backup enable_draft_weights_cpu_backup
    enable_hierarchical_cache hicache_ratio hicache_size hicache_host_memory_fraction hicache_write_policy
    hicache_host_memory_mode hicache_io_backend hicache_mem_layout hicache_storage_backend
    hicache_storage_backend_extra_config hicache_storage_prefetch_policy
    hicache_storage_prefetch_retry_poll_interval hicache_storage_prefetch_retry_max_attempts
    enable_unified_cache_external_linker unified_cache_external_linker_backend
    unified_cache_external_linker_config
"""

# Where the processes run and how they talk. The experts of other ranks are among the weights.
_PLACEMENT = """
    host port nccl_port grpc_mode grpc_port grpc_worker_threads grpc_response_timeout_secs gated_launch_port
    engine_info_bootstrap_port fastapi_root_path enable_http2 http2_max_concurrent_streams
    http2_initial_connection_window_size enable_http_worker_reuseport ssl_keyfile ssl_certfile ssl_ca_certs
    ssl_keyfile_password enable_ssl_refresh api_key admin_api_key sidecar sidecar_args skip_server_warmup
    warmups tokenizer_worker_num detokenizer_worker_num mm_processor_worker_num mm_io_worker_num
    dist_timeout dist_init_addr nnodes node_rank dp_size load_balance_method base_gpu_id gpu_id_step numa_node
    use_ray enable_p2p_check pre_warm_nccl enable_nccl_nvls disable_custom_all_reduce mooncake_ib_device
    watchdog_timeout soft_watchdog_timeout sleep_on_idle custom_sigquit_handler gc_threshold
    gc_freeze_on_idle_secs disaggregation_mode disaggregation_transfer_backend disaggregation_bootstrap_port
    disaggregation_ib_device disaggregation_decode_enable_radix_cache
    disaggregation_decode_enable_offload_kvcache disaggregation_decode_retraction_backup
    disaggregation_decode_extra_slots disaggregation_decode_polling_interval num_reserved_decode_tokens
    disaggregation_decode_radix_cache_prompt_only disaggregation_decode_allocation_policy
    disaggregation_enable_kv_checksum enable_pd_role_switch encoder_bootstrap_port encoder_register_urls
    eplb_algorithm eplb_rebalance_num_iterations eplb_rebalance_layers_per_chunk
    eplb_min_rebalancing_utilization_threshold expert_distribution_recorder_mode
    expert_distribution_recorder_buffer_size expert_balancedness_report_mode
"""

_LOGGING = """
    log_level log_level_http log_requests log_requests_level log_requests_format log_requests_target
    log_schedule_decisions uvicorn_access_log_exclude_prefixes crash_dump_folder decode_log_interval
    enable_request_time_stats_logging gc_warning_threshold_secs enable_metrics enable_mfu_metrics
    enable_metrics_for_all_schedulers tokenizer_metrics_custom_labels_header
    tokenizer_metrics_allowed_custom_labels extra_metric_labels bucket_time_to_first_token
    bucket_inter_token_latency bucket_e2e_request_latency prompt_tokens_buckets generation_tokens_buckets
    kv_events_config load_publish_endpoint load_snapshot_publish_interval enable_forward_pass_metrics
    forward_pass_metrics_worker_id forward_pass_metrics_ipc_name enable_trace trace_modules
    otlp_traces_endpoint otlp_service_name export_metrics_to_file export_metrics_to_file_dir stat_loggers
    enable_layerwise_nvtx_marker enable_profile_cuda_graph
"""

# The same sums in another order, as in a batch of another size. A prefiller and its decoder differ in these.
_COMPILATION = """
    cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_max_bs_decode
    cuda_graph_max_bs_prefill cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_prefill_max_context
    cuda_graph_max_seq_len_prefill cuda_graph_persistence cuda_graph_persistence_config disable_cuda_graph
    disable_prefill_cuda_graph disable_decode_cuda_graph disable_cuda_graph_padding enable_cudagraph_gc
    enable_torch_compile torch_compile_max_bs disable_flashinfer_autotune flashinfer_autotune_skip_ops
"""

OPTIONS = Harmless(_SOURCES + _REQUESTS + _CAPACITY + _PLACEMENT + _LOGGING + _COMPILATION)

# Engines of one family may differ in these fields of their identities. The files and the overrides stand in
# for the first line. The rest change only where KV lies or how it is rounded, or do nothing to plain text.
LAYOUT = Harmless("""
    engine share code config draft_configs hardware
    image_processor video_processor audio_processor feature_extractor
    device page_size kv_cache_dtype quantization_param_path tp_size attn_dp_size ep_size moe_dense_tp_size
    enable_dp_lm_head enable_tp_lm_head_all_to_all dcp_comm_backend boundary_reduction enable_tf32_matmul
    attention_backend decode_attention_backend prefill_attention_backend triton_attention_num_kv_splits
    moe_runner_backend moe_a2a_backend fp8_gemm_runner_backend bf16_gemm_backend enable_eplb
    ep_num_redundant_experts ep_dispatch_algorithm flashinfer_allreduce_fusion_backend enable_symm_mem
    disable_chunked_prefix_cache disable_shared_experts_fusion _moe_runner_backend_explicitly_set
    enable_lora max_lora_rank lora_target_modules lora_backend max_lora_chunk_size
    speculative_moe_runner_backend _speculative_moe_runner_backend_explicitly_set
    _speculative_draft_quantization_explicitly_set disaggregation_decode_first_token_stream
    mm_enable_dp_encoder mm_process_config mm_feature_transport mm_attention_backend encoder_transfer_backend
    SGLANG_USE_CUDA_IPC_TRANSPORT SGLANG_DISABLE_OUTLINES_DISK_CACHE SGLANG_ENABLE_DETERMINISTIC_INFERENCE
""")

VARIABLES = Harmless("""
    SGLANG_RUN_ID SGLANG_*_IP SGLANG_BACKUP_PORT_BASE SGLANG_*TIMEOUT* SGLANG_DP_RANK SGLANG_DISAGGREGATION_*
    SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE SGLANG_BLOCK_NONZERO_RANK_CHILDREN SGLANG_IS_FIRST_RANK_ON_NODE
    SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS SGLANG_CPU_OMP_THREADS_BIND SGLANG_SET_CPU_AFFINITY
    SGLANG_*NUMA_BIND* SGLANG_MOONCAKE_* SGLANG_USE_PICKLE_IPC SGLANG_ADMIN_API_KEY SGLANG_*HEALTH*
    SGLANG_LOG_* SGLANG_LOGGING_* SGLANG_JIT_LOG_* SGLANG_PROFILE_* SGLANG_TORCH_PROFILER_DIR SGLANG_OTLP_*
    SGLANG_TRACE_ASYNC* SGLANG_ENABLE_METRICS_* SGLANG_CUDA_COREDUMP* SGLANG_CACHE_DIR SGLANG_*_CACHE_DIR
    SGLANG_HF_CACHE_READ_ONLY SGLANG_USE_MODELSCOPE SGLANG_BUILD_* SGLANG_IMAGE_TAG
    SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK SGLANG_ENABLE_STRICT_MEM_CHECK_* SGLANG_EMPTY_CACHE_INTERVAL
    SGLANG_FLASHINFER_WORKSPACE_SIZE SGLANG_SYMM_MEM_PREALLOC_GB_SIZE SGLANG_VLM_*CACHE_SIZE_MB
    SGLANG_MM_FEATURE_CACHE_MB SGLANG_*_NUM_MAX_DISPATCH_TOKENS_PER_RANK SGLANG_SCHEDULER_SKIP_ALL_GATHER
    SGLANG_ENABLE_TORCH_COMPILE SGLANG_MEMORY_SAVER_CUDA_GRAPH
""")
