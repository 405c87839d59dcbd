"""A worker's side of the audit: it compares blocks that the engine has just computed with stored chunks."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig

from kvsidecar.engines._layer.audit import TOLERANCES, Comparison, Result, find_mismatch
from kvsidecar.engines._layer.client import EngineClient

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LAYER_NAME = re.compile(r"(.*?)\.(\d+)(\.|$)")


class _Field(NamedTuple):
    """Bytes of a block that are numbers of one dtype."""

    where: slice
    dtype: torch.dtype


class Fresh(NamedTuple):
    """A copy of one chunk's blocks, for each layer."""

    key: bytes
    part: int
    layers: list[torch.Tensor]


class Comparer:
    def __init__(
        self, config: VllmConfig, client: EngineClient, layers: Sequence[tuple[str, Any, torch.Tensor]]
    ) -> None:
        """`layers` has each one's name, spec and tensor, in the order of a chunk."""
        self._client = client
        self._dtype: torch.dtype = config.model_config.dtype
        self._names = [name for name, _, _ in layers]
        self._fields = [
            [] if _is_draft(config, name) else _fields(config, spec, tensor) for name, spec, tensor in layers
        ]
        self.can_compare = self._dtype in TOLERANCES and any(self._fields)

    def compare(self, chunks: Sequence[Fresh]) -> Result:
        comparisons = [comparison for chunk in chunks for comparison in self._comparisons(chunk)]
        return Result(bool(comparisons), find_mismatch(comparisons, self._dtype))

    def _comparisons(self, chunk: Fresh) -> Iterator[Comparison]:
        sizes = [layer.numel() for layer in chunk.layers]
        stored = torch.empty(sum(sizes), dtype=torch.uint8)
        if not sum(sizes) or not self._client.get_into([chunk.key], [stored], part=chunk.part):
            return
        layers = zip(self._names, self._fields, chunk.layers, stored.split(sizes), strict=True)
        for name, fields, fresh, old in layers:
            for field in fields if fresh.numel() else []:
                yield Comparison(name, _rows(fresh, field), _rows(old.view(fresh.shape), field))


def _rows(planes: torch.Tensor, field: _Field) -> torch.Tensor:
    blocks = planes.cpu().transpose(0, 1).flatten(1)[:, field.where]
    return blocks.flatten().clone().view(field.dtype).view(len(blocks), -1)


def _fields(config: VllmConfig, spec: Any, tensor: torch.Tensor) -> list[_Field]:
    """None for a format that packs scales with its values."""
    if hasattr(spec, "shapes"):
        fields = []
        start = 0
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            end = start + math.prod(shape) * dtype.itemsize
            fields.append(_Field(slice(start, end), dtype))
            start = end
        # The first is the convolution's, which has room for draft tokens too.
        fields = fields[1:] if config.speculative_config else fields
    elif spec.state_content_bytes is not None:
        fields = []
    elif tensor.dtype == torch.uint8 and not spec.max_tp_shards:
        fields = [_Field(slice(None), FP8.get(config.cache_config.cache_dtype, tensor.dtype))]
    else:
        fields = [_Field(slice(None), tensor.dtype)]
    return [field for field in fields if field.dtype in TOLERANCES]


def _is_draft(config: VllmConfig, layer: str) -> bool:
    """A draft's KV changes no answer. Its layers follow the model's own, or have another prefix."""
    own = _LAYER_NAME.match(next(iter(config.compilation_config.static_forward_context)))
    name = _LAYER_NAME.match(layer)
    if not config.speculative_config or not own or not name:
        return False
    return name[1] != own[1] or int(name[2]) >= config.model_config.get_total_num_hidden_layers()
