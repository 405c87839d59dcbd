"""The options and variables of vLLM that are known to change no KV, or nothing but its rounding.

Everything else is in the engine's identity, and in its family too unless it is in `LAYOUT`.
Add a name only after reading what vLLM does with it.
"""

from kvsidecar.engines._layer.options import Harmless

# What these choose is identified as it is in memory: the weights, the configuration, the code and the tokens.
_SOURCES = """
    *model_config.model *model_config.model_weights *model_config.tokenizer *model_config.tokenizer_mode
    *model_config.hf_config_path *model_config.hf_overrides *model_config.hf_text_config
    *model_config.hf_token *model_config.revision *model_config.code_revision
    *model_config.tokenizer_revision *model_config.config_format *model_config.trust_remote_code
    *model_config.skip_tokenizer_init *model_config.seed model_config.hf_config
    load_config.load_format load_config.download_dir load_config.model_loader_extra_config
    load_config.device load_config.ignore_patterns load_config.use_tqdm_on_load load_config.safetensors_*
    load_config.release_weight_page_cache load_config.pt_load_map_location
    load_config.shuffle_safetensors_files model_share_config weight_transfer_config
    speculative_config.model speculative_config.subfolder speculative_config.revision
    speculative_config.code_revision speculative_config.draft_load_config
    speculative_config.target_model_config speculative_config.target_parallel_config
    lora_config.default_mm_loras
"""

# These act on a request before the model does, or on its logits afterwards. Media are keyed as processed.
_REQUESTS = """
    *model_config.served_model_name *model_config.allowed_local_media_path *model_config.allowed_media_domains
    *model_config.max_logprobs *model_config.logprobs_mode *model_config.return_sampling_mask
    *model_config.use_fp64_gumbel *model_config.enable_trace_replay *model_config.enable_prompt_embeds
    *model_config.generation_config *model_config.override_generation_config *model_config.masked_token_ids
    *model_config.logits_processors *model_config.io_processor_plugin *model_config.renderer_num_workers
    *multimodal_config.limit_per_prompt *multimodal_config.enable_mm_embeds *multimodal_config.media_io_kwargs
    *multimodal_config.allow_missing_mm_embeddings *multimodal_config.mm_processor_cache_*
    *multimodal_config.mm_hasher_algorithm *multimodal_config.mm_shm_cache_*
    *multimodal_config.mm_tensor_ipc *multimodal_config.mm_ipc_gpu_memory_gb
    *multimodal_config.skip_mm_profiling *multimodal_config.interleave_mm_strings
    structured_outputs_config reasoning_config watermark_config
    speculative_config.num_speculative_tokens* speculative_config.prompt_lookup_*
    speculative_config.suffix_decoding_* speculative_config.rejection_sample_method
    speculative_config.draft_sample_method
"""

# How much runs at once, and in which order. The identity has the length where RoPE depends on it.
_CAPACITY = """
    *model_config.max_model_len *model_config.spec_target_max_model_len speculative_config.max_model_len
    cache_config.gpu_memory_utilization cache_config.kv_cache_memory_bytes cache_config.num_gpu_blocks*
    cache_config.num_cpu_blocks cache_config.kv_cache_size_tokens cache_config.kv_cache_max_concurrency
    cache_config.enable_prefix_caching cache_config.prefix_caching_hash_algo cache_config.prefix_match_unit
    cache_config.prefix_cache_retention_interval cache_config.hash_block_size
    cache_config.cache_hit_alignment_tokens cache_config.enable_mamba_shared_prefix_checkpoint
    cache_config.user_specified_*block_size cache_config._block_size_resolved
    cache_config.*extensible_kv_cache* cache_config.kv_offloading_*
    scheduler_config.max_num_* scheduler_config.max_async_kv_loads_per_step
    scheduler_config.max_long_partial_prefills scheduler_config.long_prefill_token_threshold*
    scheduler_config.pp_microbatch_min_tokens scheduler_config.enable_chunked_prefill
    scheduler_config.encoder_cache_size scheduler_config.policy scheduler_config.disable_chunked_mm_input
    scheduler_config.scheduler_cls scheduler_config.scheduler_reserve_full_isl scheduler_config.watermark
    scheduler_config.prefill_schedule_interval scheduler_config.*prefill_hold*
    scheduler_config.cache_aware_admission_* scheduler_config.async_scheduling*
    scheduler_config.stream_interval lora_config.max_loras lora_config.max_cpu_loras
    *model_config.*sleep_mode* *model_config.sleep_preserve_parameter_names
    *model_config.enable_cumem_allocator *model_config.enable_nccl_comm_suspend
    *model_config.checkpoint_prepare_on_startup offload_config.uva.* performance_mode
"""

# Where the processes run and how they talk. The experts of other data-parallel ranks are among the weights.
_PLACEMENT = """
    instance_id shutdown_timeout watchdog_config observability_config logging_config profiler_config
    kv_transfer_config kv_events_config ec_events_config ec_transfer_config ec_manager_config
    device_config.device
    *parallel_config.*data_parallel_* *parallel_config.dp_sync_interval *parallel_config.master_*
    *parallel_config.node_rank *parallel_config.nnodes *parallel_config.rank *parallel_config.world_size
    *parallel_config._api_process_* *parallel_config._coord_store_port *parallel_config.*numa_bind*
    *parallel_config.assigned_physical_gpu_ids *parallel_config.*timeout_seconds *parallel_config.ray_*
    *parallel_config.placement_group *parallel_config.distributed_executor_backend
    *parallel_config.worker_extension_cls *parallel_config.max_parallel_loading_workers
    *parallel_config.disable_custom_all_reduce *parallel_config.disable_nccl_for_dp_synchronization
    *parallel_config.enable_shm_tensor_arena *parallel_config.*all2all_backend* *parallel_config.enable_dbo
    *parallel_config.dbo_* *parallel_config.ubatch_size *parallel_config.elastic_ep_max_dp_size
    *parallel_config.*fault_tolerance* *parallel_config.enable_batch_sharded_sampling
    *parallel_config.eplb_config.window_size *parallel_config.eplb_config.step_interval
    *parallel_config.eplb_config.log_* *parallel_config.eplb_config.use_async
    *parallel_config.eplb_config.communicator
"""

# The same sums in another order, as in a batch of another size. A prefiller and its decoder differ in these.
_COMPILATION = """
    optimization_level *model_config.enforce_eager speculative_config.enforce_eager
    compilation_config.mode compilation_config.backend compilation_config.*custom_ops
    compilation_config.*cudagraph* compilation_config.*cache_dir compilation_config.debug_dump_path
    compilation_config.compile_* compilation_config.*compilation_time compilation_config.splitting_ops
    compilation_config.ir_enable_torch_wrap compilation_config.inductor_compile_config
    compilation_config.use_inductor_graph_partition compilation_config.dynamic_shapes_config
    compilation_config.pass_config compilation_config.fast_moe_cold_start compilation_config.traced_files
    compilation_config.static_* compilation_config.decoder_replay_trim_threshold
    kernel_config.ir_op_priority kernel_config.enable_*_autotune kernel_config.enable_*_warmup
    attention_config.*_splits_for_cuda_graph
"""

OPTIONS = Harmless(_SOURCES + _REQUESTS + _CAPACITY + _PLACEMENT + _COMPILATION)

# Engines of one family may differ in these fields of their identities. The files and the overrides stand in
# for the first two lines. The rest change only where KV lies or how it is rounded, or act only on media and
# adapters.
LAYOUT = Harmless("""
    engine share weights code config processor packing model_config model_config.dtype quant_config
    model_config.word_embeddings_untied_by_checkpoint cache_config.sliding_window parallel_config.is_moe_model
    cache_config.block_size cache_config.kv_cache_layout cache_config.cache_dtype
    cache_config.effective_attention_block_size scheduler_config.disable_hybrid_kv_cache_manager
    parallel_config.tensor_parallel_size parallel_config.enable_expert_parallel parallel_config.enable_eplb
    parallel_config.eplb_config.* parallel_config.expert_placement_strategy parallel_config.dcp_*
    parallel_config.enable_ep_weight_filter device_config.device_type
    attention_config.backend attention_config.backend_per_kind attention_config.flash_attn_version
    attention_config.use_trtllm_attention attention_config.mla_prefill_backend attention_config.flex_attn_*
    attention_config.flashinfer_paged_backend attention_config.trtllm_ragged_backend
    attention_config.sparse_mla_prefill_workspace_factor
    kernel_config.moe_backend kernel_config.linear_backend
    mamba_config.*backend lora_config lora_config.* scheduler_config.is_multimodal_model
    model_config.multimodal_config model_config.multimodal_config.mm_*
    VLLM_KV_CACHE_LAYOUT VLLM_USE_V2_MODEL_RUNNER VLLM_USE_DEEP_GEMM VLLM_USE_FLASHINFER_MOE_*
""")

VARIABLES = Harmless("""
    VLLM_*HOST VLLM_*_IP VLLM_*TIMEOUT* VLLM_RPC_BASE_PATH VLLM_DIST_IDENT VLLM_DP_* VLLM_RAY_* VLLM_NIXL_*
    VLLM_MOONCAKE_* VLLM_P2P_* VLLM_*SHM_BUFFER_NAME VLLM_MQ_* VLLM_MSGPACK_* VLLM_WORKER_MULTIPROC_METHOD
    VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_PROCESS_NAME_PREFIX
    VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_SKIP_P2P_CHECK VLLM_NCCL_* VLLM_CUDART_SO_PATH
    VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_*CUDA_COMPATIBILITY* VLLM_GPU_NIC_PCIE_MAPPING VLLM_NIC_SELECTION_VARS
    VLLM_CPU_KVCACHE_SPACE VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_MEMORY_PROFILER_*
    VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_DEEP_GEMM_WARMUP
    VLLM_TARGET_DEVICE VLLM_BUILD_* VLLM_IMAGE_TAG VLLM_CONFIG_ROOT VLLM_CACHE_ROOT VLLM_*ASSETS_CACHE*
    VLLM_*_CACHE_DIR VLLM_*COMPILE_CACHE* VLLM_USE_AOT_COMPILE VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH
    VLLM_*USAGE_* VLLM_DO_NOT_TRACK VLLM_*LOGGING* VLLM_LOG_* VLLM_*_LOG_* VLLM_*_FOR_PROFILING VLLM_GC_DEBUG
    VLLM_API_KEY VLLM_SERVER_DEV_MODE VLLM_HTTP_* VLLM_*RUST_* VLLM_MEDIA_* VLLM_MAX_MEDIA_* VLLM_MAX_AUDIO_*
    VLLM_MAX_IMAGE_PIXELS VLLM_MAX_N_SEQUENCES VLLM_ENABLE_*_API* VLLM_TOOL_* VLLM_XGRAMMAR_CACHE_MB
    VLLM_USE_FLASHINFER_SAMPLER VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_*
    VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES VLLM_SKIP_MODEL_NAME_VALIDATION
""")
