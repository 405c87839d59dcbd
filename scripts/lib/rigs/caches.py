"""A rank's KV cache in each of the engines' layouts, made of numpy arrays."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvsidecar import Client
from kvsidecar.engines._layer.conversion import Placement, RankCache, Read
from kvsidecar.engines._layer.layouts import Cached, Kind, stored_as
from kvsidecar.layout import Layer, PagedKV

# The order of the dimensions in memory: Layer, Block, Head, token (N), K or V (S), and a head's values (D).
VLLM = {name: name.replace("C", "SD") for name in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")}
SGLANG = {"nhd": "LSBNHD", "hnd": "LSBHND"}
HICACHE = {
    "layer_first": "SLBNHD",
    "page_first": "SBNLHD",
    "page_first_direct": "SBLNHD",
    "page_head": "SBHNLD",
}
ORDERS = VLLM | SGLANG | HICACHE
_DTYPES = {1: "float8_e4m3fn", 2: "bfloat16", 4: "float32"}


@dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    width: int
    item_bytes: int = 2


@dataclass(frozen=True)
class Engine:
    layout: str
    ranks: int
    block_tokens: int
    chunk_tokens: int


class Rank:
    """`wrap` makes a tensor of an array. The cache is zeros, and its blocks are shuffled."""

    def __init__(
        self, model: Model, engine: Engine, rank: int, tokens: int, wrap: Callable[[Any], Any]
    ) -> None:
        self._engine = engine
        self._copies = max(1, engine.ranks // model.heads)
        heads = max(1, model.heads // engine.ranks)
        self.heads = slice(rank // self._copies * heads, (rank // self._copies + 1) * heads)
        blocks = tokens // engine.block_tokens
        sizes = dict(
            zip("LSBNHD", (model.layers, 2, blocks, engine.block_tokens, heads, model.width), strict=True)
        )
        order = ORDERS[engine.layout]
        shape, dtype = [sizes[axis] for axis in order], np.dtype(f"i{model.item_bytes}")
        # As torch's memory is, it is aligned and in the system's default pages.
        memory = np.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype)
        self._array = memory.reshape(shape).transpose([order.index(axis) for axis in "LSBNHD"])
        self.table: list[int] = np.random.default_rng(rank).permutation(blocks).tolist()
        cached = [
            Cached(layer, name, wrap(pair[at]), _DTYPES[model.item_bytes], copies=self._copies)
            for layer, pair in enumerate(self._array)
            for at, name in enumerate(["keys", "values"])
        ]
        self.cache = RankCache(cached, rank)
        if engine.layout in VLLM:
            self._kv = PagedKV([Layer([wrap(pair)], block_dim=1) for pair in self._array])
        elif engine.layout in SGLANG:
            self._kv = PagedKV([Layer(list(map(wrap, pair))) for pair in self._array])
        else:
            self._kv = PagedKV([Layer([wrap(self._array)], block_dim=2)])

    @property
    def values(self) -> Any:
        """By layer, K or V, token, head and place in the head."""
        ordered = self._array[:, :, self.table]
        return ordered.reshape(*ordered.shape[:2], -1, *ordered.shape[4:])

    @values.setter
    def values(self, values: Any) -> None:
        self._array[:, :, self.table] = values.reshape(self._array.shape)

    def chunks(self) -> list[Any]:
        each = self._engine.chunk_tokens // self._engine.block_tokens
        return [self._kv.blocks(self.table[at : at + each]) for at in range(0, len(self.table), each)]

    def kind(self) -> Kind:
        size, ranks = self._engine.chunk_tokens, self._engine.ranks
        blocks = range(size // self._engine.block_tokens)
        fields = []
        for cached in self.cache.tensors:
            layer = 0 if self._engine.layout in HICACHE else cached.layer
            fields.append(
                stored_as(cached, size, self._kv._pieces(layer, blocks), self._kv.offset(layer, len(blocks)))
            )
        return Kind(tuple(fields), ranks, self._kv.blocks(blocks).nbytes, -size, 0)

    def load(self, client: Client, kind: Kind, keys: Sequence[Sequence[bytes]]) -> None:
        """From another kind of engine, with a list of keys for each of its ranks."""
        starts = range(0, -kind.start * len(keys[0]), -kind.start)
        read = Read(kind, keys, starts, [Placement(0, self._engine.block_tokens, self.table)])
        for get in self.cache.gets(read):
            assert client.get_into(get.keys, get.buffers) == len(starts)
