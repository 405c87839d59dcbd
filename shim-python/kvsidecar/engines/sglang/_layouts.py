"""SGLang's pools and its options, in the terms in which engines of other kinds read each other."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from kvsidecar import keys
from kvsidecar.engines._layer import layouts, options
from kvsidecar.engines._layer.layouts import Cached, Kind
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines.sglang import _harmless
from kvsidecar.engines.sglang._identity import option

Views = list[dict[str, torch.Tensor]]
"""For each layer its keys and values, or its latents, by page, token, head and place in the head."""

# For each of HiCache's layouts, a host pool's tensor by layer, page, token, head and place in the head.
_HOST_ORDERS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "layer_first": lambda tensor, size: tensor.unflatten(1, (-1, size)),
    "page_first": lambda tensor, size: tensor.unflatten(0, (-1, size)).movedim(2, 0),
    "page_first_direct": lambda tensor, size: tensor.movedim(1, 0),
    "page_head": lambda tensor, size: tensor.permute(3, 0, 2, 1, 4),
}


class Pool(NamedTuple):
    """What a connector says of the pool that it copies."""

    views: Views
    pieces: Sequence[tuple[int, int]]
    """The address and the length of each piece that is stored of page 0."""
    rank: int
    ranks: int
    """Those among which the heads are split."""


def of_device_pool(pool: Any) -> Views:
    size = pool.page_size

    def by_page(tensor: torch.Tensor) -> torch.Tensor:
        if getattr(pool, "kv_cache_layout", None) == "hnd":
            return tensor.transpose(1, 2)
        if tensor.ndim != 3:
            raise Unseen(f"its KV cache has the layout {pool.kv_cache_layout}")
        return tensor[: len(tensor) // size * size].unflatten(0, (-1, size))

    if isinstance(pool, MLATokenToKVPool):
        return [{"latents": by_page(latents)} for latents in pool.kv_buffer]
    pairs = zip(pool.k_buffer, pool.v_buffer, strict=True)
    return [{"keys": by_page(own), "values": by_page(values)} for own, values in pairs]


def of_host_pool(pool: Any, has_latents: bool) -> Views:
    if pool.layout not in _HOST_ORDERS:
        raise Unseen(f"its host pool has the layout {pool.layout}")
    tensors = {"latents": pool.kv_buffer} if has_latents else {"keys": pool.k_buffer, "values": pool.v_buffer}
    ordered = {name: _HOST_ORDERS[pool.layout](tensor, pool.page_size) for name, tensor in tensors.items()}
    return [{name: tensor[layer] for name, tensor in ordered.items()} for layer in range(pool.layer_num)]


def check_plain(runner: Any) -> None:
    """Raises `Unseen` unless all of a prefix is in one pool, which is split over ranks only by its heads."""
    if type(runner.token_to_kv_pool) not in (MHATokenToKVPool, MLATokenToKVPool):
        raise Unseen(f"its KV pool is a {type(runner.token_to_kv_pool).__name__}")
    if option("speculative_algorithm"):
        raise Unseen("it has a draft model")
    for name in [name for name in ("nnodes", "pp_size", "attn_cp_size", "dcp_size") if option(name) > 1]:
        raise Unseen(f"its {name} is more than 1")


def describe(runner: Any, pool: Pool) -> tuple[list[Cached], Kind]:
    dtype = str(runner.token_to_kv_pool.dtype).removeprefix("torch.")
    copies = max(1, pool.ranks // runner.model_config.get_total_num_kv_heads())
    attention = {one.layer_id: one for one in _attention_layers(runner)}
    cached = []
    for layer, views in enumerate(pool.views):
        for name, view in views.items():
            scale = attention[layer].v_scale_float if name == "values" else attention[layer].k_scale_float
            cached.append(
                Cached(layer, name, view, dtype, float(view.element_size() > 1 or scale or 1), copies)
            )
    size = option("page_size")
    fields = tuple(layouts.stored_as(one, size, pool.pieces) for one in cached)
    return cached, Kind(fields, pool.ranks, sum(length for _, length in pool.pieces), -size, 0)


def traits(runner: Any, fields: Mapping[str, keys.Value]) -> dict[str, keys.Value]:
    """`fields` are those of the exact identity."""
    model = runtime_context.process_model_config()
    has_windows = any((one.sliding_window_size or 0) > 0 for one in _attention_layers(runner))
    found = dict(fields) | options.of_values(
        {
            "dtype": str(model.dtype),
            "overrides": json.loads(option("json_model_override_args")),
            "decrypted_config_file": option("decrypted_config_file"),
            "context_length": model.context_len if options.depends_on_length(fields["config"]) else None,
            "sliding windows": "as in SGLang" if has_windows else None,
        }
    )
    if getattr(model.hf_config, "quantization_config", None):
        found.pop("quantization", None)
    return options.traits(found, _harmless.LAYOUT)


def _attention_layers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
