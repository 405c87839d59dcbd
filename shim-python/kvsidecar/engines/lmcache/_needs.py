"""All that each plug-in uses of LMCache beside what it imports, with the methods that it overrides."""

from kvsidecar.engines._layer.release import Needs
from kvsidecar.engines.lmcache._release import IN_PROCESS, VLLM_ADAPTER, VLLM_CONNECTOR

_KEY_NEEDS: Needs = {
    "lmcache.utils:CacheEngineKey": "chunk_hash model_name split_layers tags with_new_worker_id worker_id",
    "lmcache.utils:LayerCacheEngineKey": "layer_id",
    f"{IN_PROCESS}.config:LMCacheEngineConfig": (
        "chunk_size enable_async_loading enable_blending extra_config get_extra_config_value "
        "pre_caching_hash_algorithm storage_plugins use_gpu_connector_v3 use_layerwise"
    ),
    f"{IN_PROCESS}.metadata:LMCacheMetadata": (
        "kv_connector_extra_config kv_dtype kv_shape model_name role use_mla worker_id world_size"
    ),
}

BACKEND_NEEDS: Needs = {
    **_KEY_NEEDS,
    "lmcache.v1.memory_management:MemoryAllocatorInterface": (
        "_adapt_shapes_and_dtypes allocate batched_allocate batched_free free"
    ),
    "lmcache.v1.memory_management:MemoryFormat": "KV_2LTD KV_MLA_FMT KV_T2D",
    "lmcache.v1.memory_management:MemoryObjMetadata": (
        "address dtype dtypes fmt phy_size ref_count shape shapes"
    ),
    "lmcache.v1.memory_management:TensorMemoryObj": (
        "byte_array invalidate metadata raw_data ref_count_down ref_count_up"
    ),
    f"{IN_PROCESS}.storage_backend.abstract_backend:StoragePluginInterface": (
        "batched_async_contains batched_contains batched_get_blocking batched_get_non_blocking "
        "batched_submit_put_task config contains get_allocator_backend local_cpu_backend loop metadata pin "
        "remove unpin"
    ),
    f"{IN_PROCESS}.storage_backend.local_cpu_backend:LocalCPUBackend": "allocate use_hot",
}

LOOKUP_NEEDS: Needs = {
    **_KEY_NEEDS,
    f"{IN_PROCESS}.lookup_client.abstract_client:LookupClientInterface": (
        "clear_lookup_status lookup lookup_cache supports_producer_reuse"
    ),
    f"{IN_PROCESS}.token_database:ChunkedTokenDatabase": "process_tokens",
}

CONNECTOR_NEEDS: Needs = {
    f"{IN_PROCESS}.manager:LMCacheManager": "_lookup_client close_lookup_client lmcache_engine_metadata",
    VLLM_ADAPTER: "_manager config",
    VLLM_CONNECTOR: "_lmcache_engine build_connector_meta get_num_new_matched_tokens request_finished",
    "vllm.config:VllmConfig": "kv_transfer_config parallel_config",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorRole": "SCHEDULER",
    "vllm.config:ParallelConfig": (
        "distributed_executor_backend nnodes_within_dp pipeline_parallel_size tensor_parallel_size"
    ),
    "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_cached_reqs",
    "vllm.sampling_params:SamplingParams": "extra_args",
    "vllm.v1.request:Request": (
        "arrival_time cache_salt kv_transfer_params lora_request prompt_embeds request_id sampling_params"
    ),
}

L2_NEEDS: Needs = {
    "lmcache.lmcache_native:Bitmap": "batched_set set",
    "lmcache.v1.distributed.api:MemoryLayoutDesc": "dtypes shapes",
    "lmcache.v1.distributed.api:ObjectKey": "cache_salt chunk_hash kv_rank model_name object_group_id",
    "lmcache.v1.distributed.l2_adapters.base:L2AdapterInterface": (
        "delete pop_completed_store_tasks query_load_result query_lookup_and_lock_result report_status "
        "submit_load_task submit_lookup_and_lock_task submit_store_task submit_unlock"
    ),
    "lmcache.v1.memory_management:TensorMemoryObj": "byte_array get_dtypes get_shapes get_size",
}
