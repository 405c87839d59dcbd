"""All that each plug-in uses of LMCache beside what it imports, with the methods that it overrides."""

from kvsidecar.engines._layer.release import Needs
from kvsidecar.engines.lmcache._release import (
    IN_PROCESS,
    MP_CONNECTOR,
    VLLM_ADAPTER,
    VLLM_CONNECTOR,
    VLLM_UTILS,
)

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

_VLLM_NEEDS: Needs = {
    "vllm.config:CacheConfig": "block_size",
    "vllm.config:VllmConfig": "cache_config kv_transfer_config model_config parallel_config",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": (
        "_get_connector_metadata _vllm_config bind_connector_metadata build_connector_worker_meta "
        "has_connector_metadata on_new_request"
    ),
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorRole": "SCHEDULER",
    "vllm.v1.core.sched.output:NewRequestData": "mm_features prompt_token_ids req_id sampling_params",
    "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_cached_reqs scheduled_new_reqs",
    "vllm.v1.outputs:KVConnectorOutput": "kv_connector_worker_meta",
    "vllm.v1.request:Request": (
        "cache_salt kv_hints kv_transfer_params lora_request mm_features num_prompt_tokens prompt_embeds "
        "prompt_is_token_ids prompt_token_ids request_id resumable sampling_params"
    ),
}
_HOOKS = (
    "build_connector_meta get_finished get_num_new_matched_tokens register_kv_caches request_finished "
    "save_kv_layer shutdown start_load_kv update_connector_output wait_for_save"
)
_ADAPTER_MODULE, _, _ = VLLM_ADAPTER.partition(":")

CONNECTOR_NEEDS: Needs = {
    **_VLLM_NEEDS,
    f"{IN_PROCESS}.cache_engine:LMCacheEngine": "retrieve_layer store_layer",
    f"{IN_PROCESS}.manager:LMCacheManager": "_lookup_client lmcache_engine_metadata",
    f"{_ADAPTER_MODULE}:LMCacheConnectorMetadata": "requests",
    f"{_ADAPTER_MODULE}:LoadSpec": "can_load lmcache_cached_tokens vllm_cached_tokens",
    f"{_ADAPTER_MODULE}:ReqMeta": "load_spec req_id request_configs save_spec slot_mapping token_ids",
    f"{_ADAPTER_MODULE}:SaveSpec": "can_save skip_leading_tokens",
    VLLM_ADAPTER: "_invalid_block_ids _manager config kv_role layerwise_retrievers lmcache_engine load_specs",
    VLLM_CONNECTOR: f"_lmcache_engine {_HOOKS}",
    VLLM_UTILS: "lmcache_get_or_create_config",
    "vllm.config:ParallelConfig": (
        "distributed_executor_backend nnodes_within_dp pipeline_parallel_size tensor_parallel_size"
    ),
}

MP_CONNECTOR_NEEDS: Needs = {
    **_VLLM_NEEDS,
    MP_CONNECTOR: f"_eager_prefetch lazy_offload worker_adapter {_HOOKS}",
    "lmcache.integration.vllm.lmcache_mp_metadata:LMCacheMPConnectorMetadata": "requests",
    "lmcache.integration.vllm.lmcache_mp_metadata:LMCacheMPRequestMetadata": (
        "direction op request_configs request_id"
    ),
    "lmcache.integration.vllm.lmcache_mp_metadata:LMCacheMPRequestTracker": "cache_salt max_offload_tokens",
    "lmcache.integration.vllm.vllm_multi_process_adapter:LMCacheMPWorkerAdapter": (
        "_completed_store_requests _dropped_retrieves _failed_request_ids _failed_store_requests "
        "error_block_ids"
    ),
    "lmcache.integration.vllm.vllm_multi_process_adapter:LoadStoreOp": "flat_block_ids",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups",
    "vllm.v1.kv_cache_interface:KVCacheSpecKind": "FULL_ATTENTION",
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
