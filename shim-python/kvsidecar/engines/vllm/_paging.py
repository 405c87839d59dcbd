"""How chunks relate to the engine's blocks and ranks, and which engines are refused."""

import math
from itertools import islice

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar.engines.vllm._release import Group, describe_group

# Whatever follows a prompt's last whole chunk is computed again, so chunks are short.
_CHUNK_TOKENS = 128
_SAMPLE_CHUNKS = 32
_KINDS = {"full_attention", "mla_attention", "sliding_window", "chunked_local_attention"}


class Paging:
    """It refuses a model that cannot be served right."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, chunk_tokens: int | None) -> None:
        self.groups = [describe_group(group) for group in cache.kv_cache_groups]
        _check_supported(config, self.groups)
        self.block_tokens = [group.block_tokens for group in self.groups]
        self.alignment = math.lcm(*self.block_tokens)
        self.chunk_tokens = chunk_tokens or max(1, _CHUNK_TOKENS // self.alignment) * self.alignment
        if self.chunk_tokens < 0 or self.chunk_tokens % self.alignment:
            raise ValueError(
                f"kvsidecar's chunk_tokens is {self.chunk_tokens}, "
                f"which is not a multiple of the engine's block size of {self.alignment}"
            )
        # Tensor-parallel ranks that hold the same bytes, as with MLA, share one part.
        self.replicas: int = cache.kv_tp_replicas
        self.parts_per_stage: int = config.parallel_config.tensor_parallel_size // self.replicas
        self.parts: int = self.parts_per_stage * config.parallel_config.pipeline_parallel_size

    def tables(self, block_ids: tuple[list[int], ...], chunk: int, start: int, end: int) -> list[list[int]]:
        """A chunk's blocks in each group: -1 outside the tokens `start:end`, and where the engine has none.

        Block 0 is vLLM's placeholder for one that has left a sliding window.
        """
        tokens = chunk * self.chunk_tokens, (chunk + 1) * self.chunk_tokens
        return [
            [(table[token // size] or -1) if start <= token < end else -1 for token in range(*tokens, size)]
            for table, size in zip(block_ids, self.block_tokens, strict=True)
        ]

    def sample(self, blocks: int) -> list[list[list[int]]]:
        """The tables of some chunks to try copying, with no two blocks in a row, as in an engine at work."""
        ids = iter(range(1, blocks, 2))
        sizes = [self.chunk_tokens // size for size in self.block_tokens]
        chunks = [[list(islice(ids, size)) for size in sizes] for _ in range(_SAMPLE_CHUNKS)]
        return [tables for tables in chunks if any(tables)]


def _check_supported(config: VllmConfig, groups: list[Group]) -> None:
    if not groups:
        raise ValueError("kvsidecar cannot serve a model that has no KV cache")
    for group in groups:
        if not group.layer_kinds <= _KINDS or not group.is_cacheable:
            kinds = " or ".join(sorted(group.layer_kinds - _KINDS or group.layer_kinds))
            raise ValueError(
                f"kvsidecar cannot serve this model's {kinds} layers: start it without the connector"
            )
    if not config.model_config.is_prefix_caching_supported:
        raise ValueError("kvsidecar cannot serve a model for which vLLM supports no prefix caching")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvsidecar cannot serve an engine with context parallelism")
    if parallel.nnodes > 1:
        raise ValueError("kvsidecar cannot serve an engine whose ranks are on several nodes")
