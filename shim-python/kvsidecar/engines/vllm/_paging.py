"""How chunks relate to the engine's blocks, and which engines are refused."""

import math
from itertools import islice

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar.engines.vllm._release import Group, describe_group

# Whatever follows a prompt's last whole chunk is computed again, so chunks are short.
_CHUNK_TOKENS = 128
_SAMPLE_CHUNKS = 32
_KINDS = {
    "full_attention",
    "mla_attention",
    "sliding_window",
    "sliding_window_mla",
    "chunked_local_attention",
    "mamba",
}


class Paging:
    """It refuses a model that cannot be served right."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, chunk_tokens: int | None) -> None:
        self.groups = [describe_group(group) for group in cache.kv_cache_groups]
        _check_supported(config, self.groups)
        self.block_tokens = [group.block_tokens for group in self.groups]
        self.alignment = math.lcm(*self.block_tokens)
        self.has_states = any(group.is_state for group in self.groups)
        # vLLM has a state to give only at the last block of a prompt, wherever that is.
        usual = (
            self.alignment if self.has_states else max(1, _CHUNK_TOKENS // self.alignment) * self.alignment
        )
        self.chunk_tokens = chunk_tokens or usual
        if self.chunk_tokens < 0 or self.chunk_tokens % self.alignment:
            raise ValueError(
                f"kvsidecar's chunk_tokens is {self.chunk_tokens}, "
                f"which is not a multiple of the engine's block size of {self.alignment}"
            )
        if self.has_states and self.chunk_tokens != usual:
            raise ValueError(
                f"kvsidecar's chunk_tokens is {self.chunk_tokens}, but a model with recurrent states needs "
                f"the engine's block size of {self.alignment}: leave it out"
            )
        self.shared_by: int = cache.kv_tp_replicas
        """How many tensor-parallel ranks vLLM itself knows to hold the same bytes in every layer."""
        parallel = config.parallel_config
        self.ranks: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size

    def sample(self, blocks: int) -> list[list[list[int]]]:
        """The tables of some chunks to try copying, with no two blocks in a row, as in an engine at work."""
        ids = iter(range(1, blocks, 2))
        sizes = [self.chunk_tokens // group.block_tokens * group.is_cacheable for group in self.groups]
        chunks = [[list(islice(ids, size)) for size in sizes] for _ in range(_SAMPLE_CHUNKS)]
        return [tables for tables in chunks if any(tables)]


def _check_supported(config: VllmConfig, groups: list[Group]) -> None:
    if not groups:
        raise ValueError("kvsidecar cannot serve a model that has no KV cache")
    for group in groups:
        if not group.is_on_device:
            raise ValueError(
                "kvsidecar cannot serve a KV cache that vLLM keeps in host memory, as with HiSparse"
            )
        if group.is_cacheable and (unknown := group.layer_kinds - _KINDS):
            kinds = " or ".join(sorted(unknown))
            raise ValueError(
                f"kvsidecar cannot serve this model's {kinds} layers: start it without the connector"
            )
        if group.is_state and not config.cache_config.enable_prefix_caching:
            raise ValueError(
                "kvsidecar can serve this model's mamba layers only with --enable-prefix-caching, "
                "without which vLLM keeps no state to store"
            )
    if not config.model_config.is_prefix_caching_supported:
        raise ValueError("kvsidecar cannot serve a model for which vLLM supports no prefix caching")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvsidecar cannot serve an engine with context parallelism")
