"""Which of the engine's blocks make up which chunks.

The layers that need all of a prefix make the chain. Those that need only its end make kinds of their own,
which are anchored to the chain: a window's whole chunks, and one chunk with the recurrent states and with
the blocks that windows reach back to before their whole chunks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import kvsidecar
from kvsidecar import keys
from kvsidecar.engines._layer.client import Track
from kvsidecar.engines._layer.namespace import side_key
from kvsidecar.engines.vllm._messages import Chunks, Tables
from kvsidecar.engines.vllm._paging import Paging

BlockIds: TypeAlias = Sequence[Sequence[int]]
"""A request's block table in each KV cache group. Block 0 stands where the engine has none."""


@dataclass(frozen=True)
class Kind:
    spans: Mapping[int, range]
    """For each KV cache group in it, a chunk's blocks. -1 is the last block before the chunk's end."""
    replicas: int
    """How many tensor-parallel ranks hold the same bytes, and so share a part."""
    last: int | None = None
    period: int | None = None

    def needed(self, prefix: int) -> range:
        return kvsidecar.Group((), self.last, self.period).needed(prefix)


@dataclass(frozen=True)
class Tail:
    """The whole blocks after a prompt's last whole chunk. Only a prefiller stores them, for its decoder."""

    key: bytes
    parent: bytes | None
    tokens: range


@dataclass(frozen=True)
class Format:
    paging: Paging
    chain: Kind
    sides: Sequence[Kind] = ()
    lookahead: int = 0
    """A chunk's key covers this many tokens after it, on which a draft model's KV depends."""

    @property
    def description(self) -> list[keys.Value]:
        kinds: list[keys.Value] = [
            [[[group, span.start, span.stop] for group, span in kind.spans.items()], kind.replicas]
            for kind in (self.chain, *self.sides)
        ]
        return ["format", kinds, self.lookahead]

    @property
    def label(self) -> bytes:
        return keys.derive(b"", self.description)

    def groups(self, chain: Sequence[bytes]) -> list[kvsidecar.Group]:
        return [
            kvsidecar.Group([side_key(key, side) for key in chain], kind.last, kind.period)
            for side, kind in enumerate(self.sides)
        ]

    def track(self, chain: Sequence[bytes], tokens: int) -> Track:
        """What to ask for, to get these leading tokens."""
        asked = chain[: math.ceil(tokens / self.paging.chunk_tokens)]
        return Track(asked, self.groups(asked), 0, self.paging.chunk_tokens)

    def all_keys(self, chain: Sequence[bytes]) -> list[bytes]:
        return [*chain, *(key for group in self.groups(chain) for key in group.keys)]

    def of_chain(self, chain: Sequence[bytes], chunks: range, blocks: BlockIds, tokens: range) -> Chunks:
        tables = [self._tables(self.chain, chunk, blocks, tokens) for chunk in chunks]
        parent = chain[chunks.start - 1] if chunks.start else None
        return Chunks(list(chain[chunks.start : chunks.stop]), tables, self.chain.replicas, parent=parent)

    def of_tail(self, tail: Tail, blocks: BlockIds, tokens: range, is_save: bool = False) -> Chunks:
        """It is filled up with copies of its first block, so that it has the layout of a whole chunk."""
        kinds = (self.chain, *self.sides)
        tables = []
        for group, size in enumerate(self.paging.block_tokens):
            is_stored = any(group in kind.spans for kind in kinds)
            places = range(tail.tokens.start // size, tail.tokens.stop // size if is_stored else 0)
            table = _table(blocks[group], size, places, tokens)
            filler = table[:1] if is_save else [-1] * is_stored
            tables.append(table + filler * (self.paging.chunk_tokens // size - len(table)))
        return Chunks([tail.key], [tables], math.gcd(*(kind.replicas for kind in kinds)), parent=tail.parent)

    def end_tables(self, prefix: int, blocks: BlockIds, tokens: range) -> list[dict[int, Tables]]:
        """For each side, the chunks that a prefix needs and that end within `tokens`."""
        first = tokens.start // self.paging.chunk_tokens
        return [
            {
                chunk: self._tables(kind, chunk, blocks, tokens)
                for chunk in kind.needed(prefix)
                if chunk >= first
            }
            for kind in self.sides
        ]

    def of_end(self, chain: Sequence[bytes], end_tables: Sequence[Mapping[int, Tables]]) -> list[Chunks]:
        ends = []
        for side, tables in enumerate(end_tables):
            anchors = [chain[chunk] for chunk in tables]
            side_keys = [side_key(anchor, side) for anchor in anchors]
            ends.append(Chunks(side_keys, list(tables.values()), self.sides[side].replicas, anchors=anchors))
        return [chunks for chunks in ends if chunks.keys]

    def _tables(self, kind: Kind, chunk: int, blocks: BlockIds, tokens: range) -> Tables:
        tables = []
        for group, size in enumerate(self.paging.block_tokens):
            end = (chunk + 1) * self.paging.chunk_tokens // size
            places = [end + offset for offset in kind.spans.get(group, ()) if end + offset >= 0]
            tables.append(_table(blocks[group], size, places, tokens))
        return tables


def _table(blocks: Sequence[int], size: int, places: Sequence[int], tokens: range) -> list[int]:
    """-1 stands for a block that starts outside `tokens`, or that the engine does not have."""
    return [(blocks[place] or -1) if place * size in tokens else -1 for place in places]


def first_format(paging: Paging) -> Format:
    """Every block of every layer is in the chain."""
    spans = {group: range(-paging.chunk_tokens // size, 0) for group, size in enumerate(paging.block_tokens)}
    return Format(paging, Kind(spans, paging.shared_by))


def best_format(paging: Paging, replicas: Sequence[int], lookahead: int) -> Format:
    """`replicas` has each KV cache group's."""
    chain: dict[int, range] = {}
    windows: dict[tuple[int | None, int | None], dict[int, range]] = {}
    states: dict[int, range] = {}
    for number, group in enumerate(paging.groups):
        if not group.is_cacheable:
            continue
        per_chunk = paging.chunk_tokens // group.block_tokens
        whole = range(-per_chunk, 0)
        if group.is_state:
            states[number] = range(-1, 0)
        elif group.reach is not None:
            reach = math.ceil(group.reach / group.block_tokens)
            last = reach // per_chunk
            if last:
                windows.setdefault((last, None), {})[number] = whole
            if edge := range(-reach, -last * per_chunk):
                states[number] = edge
        elif group.period is not None and group.period % paging.chunk_tokens == 0:
            windows.setdefault((None, group.period // paging.chunk_tokens), {})[number] = whole
        else:
            chain[number] = whole

    def kind(spans: dict[int, range], last: int | None = None, period: int | None = None) -> Kind:
        return Kind(spans, math.gcd(*(replicas[group] for group in spans)) or 1, last, period)

    sides = [kind(spans, *need) for need, spans in windows.items()]
    if states:
        sides.append(kind(states, last=1))
    return Format(paging, kind(chain), tuple(sides), lookahead)
