"""The connector's settings, and what it needs to know of the engine's KV cache."""

import difflib
import math
from dataclasses import dataclass, fields

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, get_kv_cache_spec_kind, iter_layer_specs

# Whatever follows a prompt's last whole chunk is computed again, so chunks are short.
_CHUNK_TOKENS = 128
_KINDS = {"full_attention", "mla_attention", "sliding_window", "chunked_local_attention"}


@dataclass(frozen=True)
class Settings:
    """The keys of `kv_connector_extra_config`."""

    socket: str | None = None
    timeout: float = 2.0
    chunk_tokens: int | None = None
    weights_version: str | None = None
    fixed_weights: bool = False

    @classmethod
    def read(cls, config: VllmConfig) -> "Settings":
        given, names = (
            config.kv_transfer_config.kv_connector_extra_config,
            [field.name for field in fields(cls)],
        )
        for name in given.keys() - names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ValueError(f"kvsidecar has no setting {name!r}; the nearest is {nearest!r}")
        for name, kind in [("timeout", int | float), ("chunk_tokens", int), ("fixed_weights", bool)]:
            if given.get(name) is not None and not isinstance(given[name], kind):
                raise ValueError(f"kvsidecar's {name} cannot be {given[name]!r}: write it without quotes")
        return cls(**{name: value for name, value in given.items() if value is not None})


class Paging:
    """How chunks relate to the engine's blocks and ranks. It refuses a model that cannot be served right."""

    def __init__(self, config: VllmConfig, cache: KVCacheConfig, settings: Settings) -> None:
        _check_supported(config, cache)
        self.block_tokens: list[int] = [group.kv_cache_spec.block_size for group in cache.kv_cache_groups]
        self.alignment = math.lcm(*self.block_tokens)
        self.chunk_tokens = settings.chunk_tokens or max(1, _CHUNK_TOKENS // self.alignment) * self.alignment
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


def _check_supported(config: VllmConfig, cache: KVCacheConfig) -> None:
    if not cache.kv_cache_groups:
        raise ValueError("kvsidecar cannot serve a model that has no KV cache")
    for group in cache.kv_cache_groups:
        for spec in iter_layer_specs(group.kv_cache_spec):
            kind = (
                "non-causal attention"
                if getattr(spec, "non_causal", False)
                else get_kv_cache_spec_kind(spec).value
            )
            if kind not in _KINDS or not spec.prefix_cacheable or group.host_resident:
                raise ValueError(
                    f"kvsidecar cannot serve this model's {kind} layers ({type(spec).__name__}): "
                    "start it without the connector"
                )
    if not config.model_config.is_prefix_caching_supported:
        raise ValueError("kvsidecar cannot serve a model for which vLLM supports no prefix caching")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvsidecar cannot serve an engine with context parallelism")
    if parallel.nnodes > 1:
        raise ValueError("kvsidecar cannot serve an engine whose ranks are on several nodes")
