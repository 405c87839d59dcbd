"""An engine's paged KV tensors as buffers for the client.

A block's bytes are opaque: they are copied in the order in which they lie in memory, which is worked out
from the strides. That order is part of the layout, and so of the key.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvsidecar import _core
from kvsidecar.keys import Value

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Layer:
    """One layer's cache: one tensor (MHA with K and V together, or MLA), or several (a K, V pair)."""

    tensors: Sequence["Tensor"]
    block_dim: int = 0
    """The dimension that block ids index. In a cache that is addressed by token slot, a slot is a block."""
    table: int = 0
    """Which of the engine's block tables the layer uses."""


class BlockShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    memory_order: tuple[int, ...]


class LayerGroup(NamedTuple):
    """Layers whose blocks have the same shapes and dtypes."""

    layers: tuple[int, ...]
    tensors: tuple[BlockShape, ...]
    table: int


class _Paging(NamedTuple):
    tensor: "Tensor"
    table: int
    blocks: int
    block_stride: int
    offsets: list[int]
    piece_bytes: int
    block: BlockShape


def _paging(tensor: "Tensor", layer: Layer) -> _Paging:
    item = tensor.element_size()
    axes = [(size, stride * item) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    blocks, block_stride = axes.pop(layer.block_dim)
    order = sorted((axis for axis, (size, _) in enumerate(axes) if size > 1), key=lambda axis: -axes[axis][1])
    outer, piece = [axes[axis] for axis in order], item
    while outer and outer[-1][1] == piece:
        piece *= outer.pop()[0]
    steps = ([index * stride for index in range(size)] for size, stride in outer)
    offsets = [sum(step) for step in itertools.product(*steps)]
    dtype = str(tensor.dtype).removeprefix("torch.")
    block = BlockShape(tuple(size for size, _ in axes), dtype, tuple(order))
    return _Paging(tensor, layer.table, blocks, block_stride, offsets, piece, block)


class PagedKV:
    """The KV cache of one rank. A chunk of it is layer-major, so that one layer can be loaded alone."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        pagings = [[_paging(tensor, layer) for tensor in layer.tensors] for layer in layers]
        self._map = _core.BlockMap([paging[:-1] for tensors in pagings for paging in tensors])
        self._pagings = pagings
        self._first_tensor = [0, *itertools.accumulate(map(len, pagings))]
        self._block_bytes = [
            (layer.table, sum(len(paging.offsets) * paging.piece_bytes for paging in tensors))
            for layer, tensors in zip(layers, pagings, strict=True)
        ]
        members: dict[tuple[tuple[BlockShape, ...], int], list[int]] = {}
        for number, (layer, tensors) in enumerate(zip(layers, pagings, strict=True)):
            members.setdefault((tuple(paging.block for paging in tensors), layer.table), []).append(number)
        self.groups = [LayerGroup(tuple(numbers), *kind) for kind, numbers in members.items()]

    @property
    def layout(self) -> Value:
        """What goes into `Identity.layout`. It does not depend on how many blocks the engine has."""
        return self.groups

    def blocks(self, *tables: Sequence[int], layer: int | None = None) -> _core.Blocks:
        """A buffer over the given block ids, one list for each block table, of all layers or of one.

        A load passes over the bytes of a block whose id is -1.
        """
        layers = None if layer is None else range(layer, layer + 1)
        return self.chunks(_core.Tables(1, tables), layers)[0]

    def chunks(self, tables: _core.Tables, layers: range | None = None) -> _core.Chunks:
        """Like `blocks` for each of a run of chunks. It takes no longer for more of them."""
        layers = range(len(self._block_bytes)) if layers is None else layers
        if not 0 <= layers.start <= layers.stop <= len(self._block_bytes):
            raise IndexError(f"layer {layers.stop - 1} is not one of {len(self._block_bytes)}")
        return self._map.select(tables, self._first_tensor[layers.start], self._first_tensor[layers.stop])

    def offset(self, layer: int, *blocks: int) -> int:
        """Where a layer starts in a chunk that has this many blocks of each table."""
        return sum(size * blocks[table] for table, size in self._block_bytes[:layer])

    def _pieces(self, layer: int, *tables: Sequence[int]) -> list[tuple[int, int]]:
        """The address and the length of each piece that `blocks(*tables, layer=layer)` stores, in order."""
        return [
            (paging.tensor.data_ptr() + offset + block * paging.block_stride, paging.piece_bytes)
            for paging in self._pagings[layer]
            for offset in paging.offsets
            for block in tables[paging.table]
        ]

    def _gather(self, *tables: Sequence[int]) -> list["Tensor"]:
        """A copy of each tensor's bytes in a chunk, on its device, in the shape (planes, blocks, bytes).

        Laid end to end, they are the bytes that a put of `blocks(*tables)` stores.
        """
        import torch

        copies = []
        for paging in itertools.chain.from_iterable(self._pagings):
            tensor = paging.tensor
            memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            start = int(tensor.storage_offset()) * tensor.element_size()
            shape, strides = (paging.blocks, paging.piece_bytes), (paging.block_stride, 1)
            ids = torch.tensor(tables[paging.table], dtype=torch.long, device=tensor.device)
            planes = [memory.as_strided(shape, strides, start + offset)[ids] for offset in paging.offsets]
            copies.append(torch.stack(planes))
        return copies
