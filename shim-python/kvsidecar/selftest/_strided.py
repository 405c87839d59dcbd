"""Loads from another kind of engine, whose two ranks each store two heads, one after the other."""

import time

import torch

from kvsidecar import Client
from kvsidecar.engines._layer.conversion import Placement, RankCache, Read
from kvsidecar.engines._layer.layouts import Cached, Field, Kind
from kvsidecar.selftest._rig import KIB, Cache, Rig, fresh_keys, require

_LAYERS, _SHARDS, _HEADS, _WIDTH = 8, 2, 2, 128
_BLOCK_TOKENS, _CHUNK_BLOCKS = 16, 8
_NAMES = ("keys", "values")
_CHUNK_TOKENS = _BLOCK_TOKENS * _CHUNK_BLOCKS
_SHARD = (_LAYERS, len(_NAMES), _CHUNK_BLOCKS, _HEADS, _BLOCK_TOKENS, _WIDTH)


def strided_loads(rig: Rig) -> str:
    chunks = rig.batch_bytes // 4 // (_SHARDS * 2 * torch.Size(_SHARD).numel())
    stored = rig.noise(_SHARDS, chunks, *_SHARD[:-1], 2 * _WIDTH).view(torch.int16)
    # By layer, name, block, token, head and place in the head.
    expected = stored.permute(2, 3, 1, 4, 6, 0, 5, 7).flatten(2, 3).flatten(4, 5)
    target = torch.zeros(expected.shape, dtype=expected.dtype, device=rig.device)
    cache = RankCache(
        [Cached(layer, name, target[layer, at], "bfloat16") for layer, at, name in _tensors()], 0
    )
    blocks = torch.randperm(chunks * _CHUNK_BLOCKS).tolist()
    starts = range(0, chunks * _CHUNK_TOKENS, _CHUNK_TOKENS)

    speeds = []
    for method, client in rig.each_method(Cache(rig, 8 * KIB).sources):
        require(
            client.calibrate(cache.sample(), method=method if rig.is_cuda else None),
            f"{method} failed its trial",
        )
        keys = [fresh_keys(chunks) for _ in stored]
        for shard_keys, shard in zip(keys, stored, strict=True):
            require(client.put(shard_keys, list(shard)) == chunks, "the chunks were not stored")
        target.zero_()
        rig.synchronize()
        seconds = _load(
            client, cache, Read(_kind(stored[0, 0]), keys, starts, [Placement(0, _BLOCK_TOKENS, blocks)])
        )
        require(
            torch.equal(target[:, :, blocks], expected), f"by {method}, a chunk came back with other bytes"
        )
        speeds.append(f"{target.nbytes / seconds / 1e9:.1f} GB/s by {method}")
    return f"pieces of {2 * _WIDTH} bytes are equal bit for bit, at {', '.join(speeds)}"


def _tensors() -> list[tuple[int, int, str]]:
    return [(layer, at, name) for layer in range(_LAYERS) for at, name in enumerate(_NAMES)]


def _kind(shard: torch.Tensor) -> Kind:
    by_layer, by_name, by_block, by_head, by_token, item = (
        stride * shard.element_size() for stride in shard.stride()
    )
    strides = (by_block, by_token, by_head, item)
    fields = [
        Field(
            layer,
            name,
            "bfloat16",
            1.0,
            1,
            _BLOCK_TOKENS,
            _HEADS,
            _WIDTH,
            layer * by_layer + at * by_name,
            strides,
        )
        for layer, at, name in _tensors()
    ]
    return Kind(tuple(fields), _SHARDS, shard.nbytes, -_CHUNK_TOKENS, 0)


def _load(client: Client, cache: RankCache, read: Read) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    for get in cache.gets(read):
        require(client.get_into(get.keys, get.buffers) == len(get.keys), "a miss")
    return time.perf_counter() - start
