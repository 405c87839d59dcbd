"""Which of the engine's blocks make up which chunks.

The layers that need all of a prefix make the chain. Those that need only its end make kinds of their own,
which are anchored to the chain: a window's whole chunks, and one chunk with the recurrent states and with
the blocks that windows reach back to before their whole chunks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import kvsidecar
from kvsidecar import keys
from kvsidecar.engines._layer.client import Track
from kvsidecar.engines._layer.namespace import side_keys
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


class Stretch(NamedTuple):
    """Chunks of one kind that follow each other, with their blocks."""

    chunks: range
    tables: Tables


End: TypeAlias = list[Stretch]
"""For each side, what a prefix needs."""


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
            kvsidecar.Group(side_keys(chain, side), kind.last, kind.period)
            for side, kind in enumerate(self.sides)
        ]

    def track(self, chain: Sequence[bytes], tokens: int) -> Track:
        """What to ask for, to get these leading tokens."""
        asked = chain[: math.ceil(tokens / self.paging.chunk_tokens)]
        return Track(asked, self.groups(asked), 0, self.paging.chunk_tokens)

    def all_keys(self, chain: Sequence[bytes]) -> list[bytes]:
        return [*chain, *(key for group in self.groups(chain) for key in group.keys)]

    def of_chain(self, chain: Sequence[bytes], chunks: range, blocks: BlockIds, tokens: range) -> Chunks:
        tables = self._tables(self.chain, chunks, blocks, tokens)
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
        return Chunks([tail.key], tables, math.gcd(*(kind.replicas for kind in kinds)), parent=tail.parent)

    def end(self, prefix: int, blocks: BlockIds, tokens: range, most: int | None = None) -> End:
        """The chunks that a prefix needs and that end within `tokens`: of each side, the `most` last."""
        first = max(tokens.start // self.paging.chunk_tokens, prefix - (most or prefix))
        needed = [range(max(first, kind.needed(prefix).start), prefix) for kind in self.sides]
        return [
            Stretch(chunks, self._tables(kind, chunks, blocks, tokens))
            for kind, chunks in zip(self.sides, needed, strict=True)
        ]

    def of_end(self, chain: Sequence[bytes], end: End) -> list[Chunks]:
        ends = []
        for side, (chunks, tables) in enumerate(end):
            if anchors := list(chain[chunks.start : chunks.stop]):
                ends.append(
                    Chunks(side_keys(anchors, side), tables, self.sides[side].replicas, anchors=anchors)
                )
        return ends

    def _tables(self, kind: Kind, chunks: range, blocks: BlockIds, tokens: range) -> Tables:
        """A kind has all of a chunk's blocks, or else only ever one chunk. So its places have no gaps."""
        tables = []
        for group, size in enumerate(self.paging.block_tokens):
            per_chunk = self.paging.chunk_tokens // size
            places = range(0)
            if chunks and (span := kind.spans.get(group)):
                first = (chunks.start + 1) * per_chunk + span.start
                places = range(max(0, first), chunks.stop * per_chunk + span.stop)
            tables.append(_table(blocks[group], size, places, tokens))
        return tables


def _table(blocks: Sequence[int], size: int, places: range, tokens: range) -> list[int]:
    """-1 stands for a block that starts outside `tokens`, or that the engine does not have."""
    start = max(places.start, -(-tokens.start // size))
    stop = min(places.stop, -(-tokens.stop // size))
    if start >= stop:
        return [-1] * len(places)
    if stop > len(blocks):
        raise IndexError(f"a request has {len(blocks)} blocks, and not {stop}")
    ids = list(blocks[start:stop])
    if 0 in ids:
        ids = [block or -1 for block in ids]
    return [-1] * (start - places.start) + ids + [-1] * (places.stop - stop)


def table_of(blocks: Sequence[int], size: int, tokens: range) -> list[int]:
    """The blocks that start within `tokens`, with -1 where the engine has none."""
    return _table(
        blocks, size, range(-(-tokens.start // size), min(len(blocks), -(-tokens.stop // size))), tokens
    )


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
