"""SGLang's device pools as buffers for the client. A pool of a kind that is not known here is refused."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MambaPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvsidecar import _core
from kvsidecar.engines.sglang._audits import PageFormat
from kvsidecar.keys import Value
from kvsidecar.layout import Layer, PagedKV

# Most tensors have a row for each token slot, and some have one for each page.
_BY_SLOT, _BY_PAGE = 0, 1
_SAMPLE_PAGES = 64


class DevicePool:
    """The layers of a model that share slot numbers."""

    def __init__(
        self,
        layers: Mapping[int, list[Layer]],
        page_size: int,
        slots: int,
        form: list[Value],
        replicated: bool,
    ) -> None:
        """`layers` has the tensors of each of the model's layers that is in the pool."""
        self._kv = PagedKV([layer for group in layers.values() for layer in group])
        self._page_size = page_size
        self._page_count = slots // page_size
        tensors = [tensor for group in layers.values() for layer in group for tensor in layer.tensors]
        self.device: torch.device = tensors[0].device
        dtypes = {tensor.dtype for tensor in tensors}
        self.page_format = PageFormat(dtypes.pop() if len(dtypes) == 1 else None, len(layers))
        self.replicated = replicated
        """Whether all tensor-parallel ranks hold the same bytes."""
        self.layout: Value = [*form, list(layers), self._kv.layout]
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, layers.values()))])
        self.numbers = {layer: range(*bound) for layer, bound in zip(layers, bounds, strict=True)}

    def pages(self, slots: torch.Tensor) -> torch.Tensor:
        """A slot mapping with a row for each page. A slot of -1 is one that a load leaves alone."""
        return slots.cpu().reshape(-1, self._page_size)

    def ids(self, pages: torch.Tensor) -> torch.Tensor:
        """Each page's number, or -1."""
        return pages.amax(dim=-1) // self._page_size

    def whole(self, pages: torch.Tensor) -> _core.Chunks:
        return self._kv.chunks(self._tables(pages))

    def by_layer(self, pages: torch.Tensor, layers: range) -> Iterator[tuple[_core.Chunks, int] | None]:
        """Each of these layers of the pages, and where it starts in a chunk. None if another pool has it."""
        tables = self._tables(pages)
        for numbers in map(self.numbers.get, layers):
            yield (
                (self._kv.chunks(tables, numbers), self._kv.offset(numbers[0], self._page_size, 1))
                if numbers
                else None
            )

    def copy_of(self, page: torch.Tensor) -> torch.Tensor:
        """The bytes that would be stored."""
        copies = self._kv._gather(page.tolist(), [int(self.ids(page))])
        return torch.cat([tensor.flatten() for tensor in copies])

    def first_pieces(self) -> list[tuple[int, int]]:
        """The address and the length of each piece that is stored of page 0."""
        layers = itertools.chain.from_iterable(self.numbers.values())
        return [piece for layer in layers for piece in self._kv._pieces(layer, range(self._page_size), [0])]

    def sample(self) -> _core.Chunks:
        """Some pages to try copying, with no two in a row."""
        pages = torch.arange(1, min(self._page_count + 1, 2 * _SAMPLE_PAGES), 2, device="cpu")
        return self.whole(pages[:, None] * self._page_size + torch.arange(self._page_size, device="cpu"))

    def _tables(self, pages: torch.Tensor) -> _core.Tables:
        return _core.Tables(len(pages), [pages.flatten().numpy(), self.ids(pages).numpy()])


def of_cache(cache: Any, requests: Any) -> Mapping[PoolName, DevicePool]:
    if type(cache) is HybridLinearKVPool:
        full = sorted(cache.full_attention_layer_id_mapping)
        if not full:
            raise unsupported("a model with recurrent layers only")
        return {PoolName.KV: _attention(cache.full_kv_pool, full), PoolName.MAMBA: _states(requests)}
    if type(cache) is not SWAKVPool:
        return {PoolName.KV: _attention(cache, range(cache.layer_num))}
    places = sorted(cache.layers_mapping.items(), key=lambda item: item[1])
    full = [layer for layer, (_, sliding) in places if not sliding]
    if not full:
        raise unsupported("a model with sliding-window layers only")
    pools = {PoolName.KV: _attention(cache.full_kv_pool, full)}
    if window := [layer for layer, (_, sliding) in places if sliding]:
        pools[PoolName.SWA] = _attention(cache.swa_kv_pool, window)
    return pools


def unsupported(what: str) -> ValueError:
    return ValueError(f"KVSidecarLinker does not support {what}: use the HiCache backend, KVSidecarStorage")


def _attention(pool: Any, model_layers: Sequence[int]) -> DevicePool:
    layers = {layer: _layers(pool, index) for index, layer in enumerate(model_layers)}
    # Every kind of fp8 is kept in uint8 tensors, so the tensors do not tell the dtype.
    form: list[Value] = [str(pool.dtype), getattr(pool, "kv_cache_layout", None)]
    return DevicePool(layers, pool.page_size, pool.size, form, isinstance(pool, MLATokenToKVPool))


def _states(requests: Any) -> DevicePool:
    """A slot holds one sequence's states, and is stored as the page at whose end they are."""
    pool = requests.mamba_pool
    has_others = requests.short_conv_pool.enabled or requests.ngram_pool.enabled
    if type(pool) is not MambaPool or requests.mamba_ckpt_pool is not None or has_others:
        raise unsupported("recurrent states that are quantized, or kept in several pools")
    # A model with convolutions alone has an empty temporal state.
    tensors = [tensor for tensor in (pool.mamba_cache.temporal, *pool.mamba_cache.conv) if tensor.numel()]
    layers = {layer: [Layer([one[index] for one in tensors])] for layer, index in requests.mamba_map.items()}
    return DevicePool(layers, 1, pool.size, [], replicated=False)


def _layers(pool: Any, index: int) -> list[Layer]:
    # Exact types, because a subclass can keep state elsewhere, and a load without it would be garbage.
    kind = type(pool)
    if kind is MHATokenToKVPool:
        if pool.k_scale_buffer is not None or pool.native_k_scale_buffer is not None:
            raise unsupported("a KV cache with a scale for each token")
        table = _BY_SLOT if pool.kv_cache_layout == "nhd" else _BY_PAGE
        return [Layer([pool.k_buffer[index], pool.v_buffer[index]], table=table)]
    if kind not in (MLATokenToKVPool, DSATokenToKVPool):
        raise unsupported(f"the KV pool {kind.__name__}")
    if pool.kv_scale_buffer is not None:
        raise unsupported("a KV cache with a scale for each token")
    layers = [Layer([pool.kv_buffer[index]], table=_BY_SLOT)]
    # A layer that reuses the top-k of the one before has no index keys.
    if kind is DSATokenToKVPool and len(index_keys := pool.index_k_with_scale_buffer[index]):
        layers.append(Layer([index_keys], table=_BY_PAGE))
    return layers
