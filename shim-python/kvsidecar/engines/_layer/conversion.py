"""Loads another writer's chunks into one rank's cache, and compares them with what the rank has computed."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvsidecar import _core
from kvsidecar.engines._layer import layouts
from kvsidecar.engines._layer.layouts import Cached, Field, Kind


class Placement(NamedTuple):
    """The blocks of one table that hold a request's tokens from `first` on. A load passes over -1."""

    first: int
    block_tokens: int
    ids: Sequence[int]

    def slots(self, tokens: range) -> list[int]:
        """For each token its place in the cache, or -1."""
        return _core.slots(*self, [tokens.start], tokens.stop - tokens.start, tokens.step)


class Read(NamedTuple):
    """Some chunks of one kind, and where their tokens go. It can be pickled."""

    kind: Kind
    keys: Sequence[Sequence[bytes]]
    """One list if shards are the parts of a chunk, or else one for each shard."""
    starts: Sequence[int]
    """The first token of each chunk."""
    placements: Sequence[Placement]

    def of_shard(self, shard: int) -> tuple[Sequence[bytes], int]:
        """Its keys, and its part of those chunks."""
        return (self.keys[shard], 0) if len(self.keys) > 1 else (self.keys[0], shard)


class Get(NamedTuple):
    shard: int
    keys: Sequence[bytes]
    part: int
    buffers: _core.Chunks


class _Target(NamedTuple):
    """What the rank takes from one shard."""

    map: _core.FieldMap
    layers: list[int]
    tables: tuple[tuple[int, int], ...]
    """Each of the engine's tables that it uses, with how many tokens are in a row in both layouts."""


class RankCache:
    def __init__(self, tensors: Sequence[Cached], rank: int) -> None:
        self.tensors = tensors
        self.rank = rank
        self._targets = functools.cache(self._find_targets)

    def shards(self, kind: Kind) -> list[int]:
        """Those that have any of the rank's heads."""
        return list(self._targets(kind))

    def gets(self, read: Read) -> list[Get]:
        """One for each of those shards."""
        return next(self.by_layer(read, [None]))

    def by_layer(self, read: Read, layers: Sequence[int | None]) -> Iterator[list[Get]]:
        """The same for each of these layers in turn. None stands for all."""
        length, targets = read.kind.stop - read.kind.start, self._targets(read.kind)
        slots = {
            (table, run): _core.slots(*read.placements[table], read.starts, length, run)
            for table, run in {table for target in targets.values() for table in target.tables}
        }
        tables = {
            used: _core.Tables(len(read.starts), [slots[table] for table in used])
            for used in {target.tables for target in targets.values()}
        }
        for layer in layers:
            gets = []
            for shard, target in targets.items():
                if fields := [at for at, own in enumerate(target.layers) if layer in (own, None)]:
                    buffers = target.map.select(tables[target.tables], fields[0], fields[-1] + 1)
                    gets.append(Get(shard, *read.of_shard(shard), buffers))
            yield gets

    def sample(self) -> _core.Chunks:
        """A load to try at start-up, from a shard that has each tensor's first block head by head."""
        fields, size = [], 0
        for cached in self.tensors:
            _, tokens, heads, width = cached.view.shape
            item = cached.view.element_size()
            strides = (0, width * item, tokens * width * item, item)
            fields.append(Field(*cached[:2], cached.dtype, 1.0, 1, tokens, heads, width, size, strides))
            size += heads * strides[2]
        descriptions = [
            _describe(cached, field, field.block_tokens, 0, 0, range(field.heads))
            for cached, field in zip(self.tensors, fields, strict=True)
        ]
        return _core.FieldMap(descriptions, size).select(_core.Tables(1, [[0]]), 0, len(descriptions))

    def _find_targets(self, kind: Kind) -> dict[int, _Target]:
        by_shard: dict[int, list[tuple[Cached, Field, range, int]]] = {}
        for cached, field in self._pairs(kind):
            heads = cached.view.shape[2]
            first = self.rank // cached.copies * heads
            for group in range(first // field.heads, -(-(first + heads) // field.heads)):
                start = group * field.heads
                taken = range(max(first, start) - start, min(first + heads - start, field.heads))
                by_shard.setdefault(group * field.copies, []).append((cached, field, taken, start - first))
        targets = {}
        for shard, parts in by_shard.items():
            runs = [(cached.table, _run(cached, field)) for cached, field, *_ in parts]
            tables = tuple(dict.fromkeys(runs))
            descriptions = [
                _describe(cached, field, kind.stop - kind.start, tables.index(run), shift, taken)
                for (cached, field, taken, shift), run in zip(parts, runs, strict=True)
            ]
            layers = [field.layer for _, field, *_ in parts]
            targets[shard] = _Target(_core.FieldMap(descriptions, kind.shard_bytes), layers, tables)
        return targets

    def _pairs(self, kind: Kind) -> Iterator[tuple[Cached, Field]]:
        """Keys and values that lie side by side in both layouts are one wider field."""
        stored = {(field.layer, field.name): field for field in kind.fields}
        pairs = [(one, stored[one[:2]]) for one in self.tensors if one[:2] in stored]
        while pairs:
            cached, field = pairs.pop(0)
            if pairs and _are_joined(cached, field, *pairs[0]):
                field = field._replace(width=field.width + pairs.pop(0)[1].width)
            yield cached, field


def _are_joined(cached: Cached, field: Field, next_cached: Cached, next_field: Field) -> bool:
    item = layouts.DTYPES[field.dtype]
    gaps = {next_cached.view.data_ptr() - cached.view.data_ptr(), next_field.offset - field.offset}
    are_alike = (cached.layer, cached.strides, field.strides) == (
        next_cached.layer,
        next_cached.strides,
        next_field.strides,
    )
    return are_alike and gaps == {field.width * item} and cached.strides[3] == field.strides[3] == item


def _run(cached: Cached, field: Field) -> int:
    return math.gcd(cached.view.shape[1], field.block_tokens)


def _describe(cached: Cached, field: Field, tokens: int, table: int, shift: int, heads: range) -> object:
    """`heads` are those to take of the field's, and the rank has each of them `shift` places later."""
    own, stored, run = cached.strides, field.strides, _run(cached, field)
    runs = field.block_tokens // run
    axes = [
        (tokens // field.block_tokens, stored[0], 0, runs),
        (runs, run * stored[1], 0, 1),
        (run, stored[1], own[1], 0),
        (len(heads), stored[2], own[2], 0),
        (field.width, stored[3], own[3], 0),
    ]
    sizes = (*cached.view.shape[:3], field.width)
    end = cached.view.element_size() + sum((size - 1) * step for size, step in zip(sizes, own, strict=True))
    filled = ((heads.start + shift) * own[2], end)
    return cached.view, filled, table, field.offset + heads.start * stored[2], axes
