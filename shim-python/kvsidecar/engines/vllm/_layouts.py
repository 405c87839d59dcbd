"""A worker's cache and its chunks, in the terms in which engines of other kinds read each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig

from kvsidecar.engines._layer import layouts
from kvsidecar.engines._layer.layouts import Cached
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines.vllm import _packing
from kvsidecar.engines.vllm._comparing import FP8
from kvsidecar.engines.vllm._formats import Format, Kind
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import layer_number
from kvsidecar.layout import PagedKV

_KINDS = {"full_attention", "mla_attention", "sliding_window"}


def of_cache(
    config: VllmConfig, paging: Paging, tensors: Mapping[str, torch.Tensor], replicas: Sequence[int]
) -> list[list[Cached]]:
    """Each layer's, in the order of a chunk. It raises `Unseen` for what cannot be described."""
    if config.speculative_config:
        raise Unseen("it has a draft model")
    if config.parallel_config.pipeline_parallel_size > 1:
        raise Unseen("its layers are split over a pipeline")
    probe = _packing.Probe(config.model_config.dtype)
    found = []
    for table, group in enumerate(paging.groups):
        if (others := group.layer_kinds - _KINDS) or not group.is_cacheable or group.is_replayed:
            raise Unseen(f"its model has {' and '.join(sorted(others)) or group.kind} layers")
        for name, spec in group.specs.items():
            layer = config.compilation_config.static_forward_context[name]
            tensor = tensors[name]
            if spec.state_content_bytes is not None or tensor.ndim != 4:
                raise Unseen("its KV cache is compressed, or packed with its scales")
            dtype = FP8.get(config.cache_config.cache_dtype) if tensor.element_size() == 1 else tensor.dtype
            kind = str(dtype or config.cache_config.cache_dtype).removeprefix("torch.")
            views = _latents(spec, tensor) if spec.max_tp_shards == 1 and not spec.head_size_v else None
            found.append(
                [
                    Cached(
                        layer_number(name),
                        part,
                        view,
                        kind,
                        _scale(layer, part, view),
                        replicas[table],
                        table,
                    )
                    for part, view in (views or probe.views(layer, tensor)).items()
                ]
            )
    numbers = [first.layer for first, *_ in found]
    if len(set(numbers)) < len(numbers) or min(numbers) < 0:
        raise Unseen("its caches are not one for each layer")
    return found


def of_chunks(format: Format, kv: PagedKV, layers: Sequence[Sequence[Cached]]) -> tuple[layouts.Kind, ...]:
    return tuple(_of_kind(format.paging, kind, kv, layers) for kind in (format.chain, *format.sides))


def _of_kind(paging: Paging, kind: Kind, kv: PagedKV, layers: Sequence[Sequence[Cached]]) -> layouts.Kind:
    sizes = paging.block_tokens
    spans = {(span.start * sizes[group], span.stop * sizes[group]) for group, span in kind.spans.items()}
    if len(spans) > 1:
        raise Unseen("its sliding windows are of several lengths")
    start, stop = spans.pop() if spans else (-paging.chunk_tokens, 0)
    tables = [range(len(kind.spans.get(group, ()))) for group in range(len(sizes))]
    counts = [len(table) for table in tables]
    fields = [
        layouts.stored_as(one, stop - start, kv._pieces(at, *tables), kv.offset(at, *counts), kind.replicas)
        for at, layer in enumerate(layers)
        for one in layer
        if one.table in kind.spans
    ]
    shards = paging.ranks // kind.replicas
    return layouts.Kind(tuple(fields), shards, kv.offset(len(layers), *counts), start, stop, kind.last)


def _latents(spec: Any, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if (tensor.shape[1], tensor.shape[3]) != (1, spec.head_size):
        raise Unseen("its latents are packed")
    return {"latents": tensor.transpose(1, 2)}


def _scale(layer: Any, part: str, view: torch.Tensor) -> float:
    """Only 8-bit caches are scaled."""
    if view.element_size() > 1:
        return 1.0
    if layer._k_scale.numel() > 1:
        raise Unseen("its KV cache has a scale for each head")
    return float(layer._v_scale_float if part == "values" else layer._k_scale_float)
