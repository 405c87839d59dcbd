"""Finds how a backend packs a block, which can differ with the hardware under one shape and one name."""

import contextlib
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, hardware


def of_engine(config: VllmConfig, device: torch.device) -> list[keys.Value]:
    """Call it before the engine's first step. Where a layer cannot be probed, the hardware stands in."""
    layers = [one for one in config.compilation_config.static_forward_context.values() if _has_cache(one)]
    kinds = {(type(one), type(getattr(one, "impl", None)), _form(one.kv_cache)): one for one in layers}
    return [_probe(layer, config.model_config.dtype) or hardware.kind(device) for layer in kinds.values()]


def _has_cache(layer: Any) -> bool:
    return len(getattr(layer, "kv_cache", ())) > 0


def _form(cache: Any) -> object:
    return (cache.shape, cache.dtype) if isinstance(cache, torch.Tensor) else None


def _probe(layer: Any, dtype: torch.dtype) -> str | None:
    """Has the backend write known values into the block that vLLM keeps for padding, and hashes the bytes."""
    if type(layer) is not Attention or not isinstance(cache := layer.kv_cache, torch.Tensor):
        return None
    tokens = cache.shape[2]
    generator = torch.Generator().manual_seed(0)
    shapes = [(tokens, layer.num_kv_heads, size) for size in (layer.head_size, layer.head_size_v)]
    # Small whole numbers are exact in every format.
    key, value = (torch.randint(1, 5, shape, generator=generator, device="cpu") for shape in shapes)
    slots = torch.arange(tokens, device=cache.device)
    with torch.inference_mode():
        before = cache[0].clone()
        cache[0].zero_()
        try:
            with contextlib.suppress(Exception):
                pair = (one.to(cache.device, dtype) for one in (key, value))
                layer.impl.do_kv_cache_update(layer, *pair, cache, slots)
                if checksum.memory(cache[0]).any():
                    return checksum.of_tensors({"block": cache[0].contiguous()})
            return None
        finally:
            cache[0].copy_(before)
