"""Finds how a backend packs a block, which can differ with the hardware under one shape and one name.

It has the backend write known values into the block that vLLM keeps for padding. So call it before the
engine's first step.
"""

import contextlib
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, hardware
from kvsidecar.engines._layer.unseen import Unseen


def of_engine(config: VllmConfig, device: torch.device) -> list[keys.Value]:
    """For the exact identity. Where a layer cannot be probed, the hardware stands in."""
    layers = [one for one in config.compilation_config.static_forward_context.values() if _has_cache(one)]
    kinds = {(type(one), type(getattr(one, "impl", None)), _form(one.kv_cache)): one for one in layers}
    return [_digest(layer, config.model_config.dtype) or hardware.kind(device) for layer in kinds.values()]


class Probe:
    """Finds where each key and value lies. It asks one layer of each kind."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._found: dict[object, dict[str, tuple[int, list[int], list[int]]]] = {}

    def views(self, layer: Any, cache: torch.Tensor) -> dict[str, torch.Tensor]:
        """The keys and the values, each by block, token, head and place in the head."""
        if type(layer) is not Attention or layer.kv_cache.data_ptr() != cache.data_ptr():
            raise Unseen(f"its {type(layer).__name__} layers cannot be probed")
        kind = (type(layer.impl), _form(cache), cache.stride(), layer.head_size)
        if kind not in self._found:
            self._found[kind] = {name: self._find(layer, at) for at, name in enumerate(["keys", "values"])}
        return {
            name: cache.as_strided(
                [len(cache), *shape], [cache.stride(0), *strides], int(cache.storage_offset()) + offset
            )
            for name, (offset, shape, strides) in self._found[kind].items()
        }

    def _find(self, layer: Any, which: int) -> tuple[int, list[int], list[int]]:
        shapes = _shapes(layer)
        shape = shapes[which]
        grid = torch.meshgrid(*map(torch.arange, layer.kv_cache.shape[1:]), indexing="ij")
        places = (torch.stack(grid, dim=-1) * torch.tensor(layer.kv_cache.stride()[1:])).sum(-1)

        def written(marks: torch.Tensor) -> list[int]:
            pair = [marks if at == which else torch.zeros(other) for at, other in enumerate(shapes)]
            block = _write(layer, pair, self._dtype).cpu()
            return sorted(places[checksum.bits(block) != 0].tolist())

        def place_of(*index: int) -> int:
            marks = torch.zeros(shape)
            marks[tuple(min(at, size - 1) for at, size in zip(index, shape, strict=True))] = 1
            return min(written(marks), default=0)

        first = place_of(0, 0, 0)
        strides = [place_of(*step) - first for step in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]]
        marks = torch.randint(2, shape, generator=torch.Generator().manual_seed(0))
        expected = first + (marks.nonzero() * torch.tensor(strides)).sum(1)
        if min(strides) < 0 or written(marks) != sorted(expected.tolist()):
            raise Unseen("its attention backend packs a block in no regular order")
        return first, list(shape), strides


def _has_cache(layer: Any) -> bool:
    return len(getattr(layer, "kv_cache", ())) > 0


def _form(cache: Any) -> object:
    return (cache.shape, cache.dtype) if isinstance(cache, torch.Tensor) else None


def _shapes(layer: Any) -> list[tuple[int, int, int]]:
    return [
        (layer.kv_cache.shape[2], layer.num_kv_heads, size) for size in (layer.head_size, layer.head_size_v)
    ]


def _digest(layer: Any, dtype: torch.dtype) -> str | None:
    if type(layer) is not Attention or not isinstance(layer.kv_cache, torch.Tensor):
        return None
    generator = torch.Generator().manual_seed(0)
    with contextlib.suppress(Exception):
        # Small whole numbers are exact in every format.
        pair = [torch.randint(1, 5, shape, generator=generator, device="cpu") for shape in _shapes(layer)]
        block = _write(layer, pair, dtype)
        if checksum.memory(block).any():
            return checksum.of_tensors({"block": block})
    return None


def _write(layer: Any, pair: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """What a block of zeros becomes with these keys and values. The block gets its contents back."""
    cache = layer.kv_cache
    slots = torch.arange(cache.shape[2], device=cache.device)
    with torch.inference_mode():
        before = cache[0].clone()
        cache[0].zero_()
        try:
            layer.impl.do_kv_cache_update(layer, *(one.to(cache.device, dtype) for one in pair), cache, slots)
            return cache[0].clone(memory_format=torch.contiguous_format)
        finally:
            cache[0].copy_(before)
