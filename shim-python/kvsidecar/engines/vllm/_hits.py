"""What a lookup has found, and the blocks that it fills or is compared with."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeAlias

from kvsidecar import Match
from kvsidecar.client import Fetched
from kvsidecar.engines._layer.audit import compared_chunks
from kvsidecar.engines._layer.conversion import Placement, Read
from kvsidecar.engines._layer.foreign import ForeignChain
from kvsidecar.engines._layer.writers import Writer
from kvsidecar.engines._older.vllm import OlderChain
from kvsidecar.engines.vllm._chains import Chain
from kvsidecar.engines.vllm._formats import BlockIds, Tail, table_of
from kvsidecar.engines.vllm._messages import Audit, Chunks
from kvsidecar.engines.vllm._release import Group

Source: TypeAlias = Chain | OlderChain | ForeignChain
"""A request's keys under one writer."""


@dataclass
class Found:
    chain: Chain
    match: Match
    """It counts the engine's own chunks, whoever has stored their tokens, and those that the engine holds."""
    sources: list[Source]
    """Where each of those is. All but the held ones are pinned."""
    held: int = 0
    """The engine held this many leading chunks when it asked, so they cannot be loaded."""
    others: list[Source] = field(default_factory=list)
    """All that were asked beside the chain."""
    fetched: list[Fetched] = field(default_factory=list)
    seconds: float = 0.0
    """How long the lookup took."""
    receipt: dict[str, int] | None = None
    """What the reply is to say, if the request has asked to be kept."""
    promised_by: Source | None = None
    tail: Tail | None = None
    """The prefiller's. It follows the chunks, and is pinned too."""

    @property
    def tokens(self) -> int:
        return self.tail.tokens.stop if self.tail else self.match.chunks * self._size

    @property
    def _size(self) -> int:
        return self.chain.chunk_tokens

    def unproved(self) -> set[Writer]:
        sources = [source for source, _ in self._runs(range(self.held, len(self.sources)))]
        return {
            one.writer
            for one in [*sources, self.tail and self.promised_by]
            if one and one.writer and not one.writer.is_right
        }

    def key_at(self, token: int) -> bytes:
        """It names the chunk for this engine's other requests."""
        return (
            self.tail.key if self.tail and token in self.tail.tokens else self.chain.keys[token // self._size]
        )

    def keys_of(self, tokens: range) -> set[bytes]:
        """What `key_at` gives for any of these."""
        chunks = slice(
            tokens.start // self._size, min(math.ceil(tokens.stop / self._size), self.match.chunks)
        )
        return {*self.chain.keys[chunks], self.key_at(tokens[-1])}

    def kept_keys(self) -> list[bytes]:
        """The keys of the leading chunks that the engine need not store, as the pool has them.

        An older writer's are stored again, and so is another's model with windows, whose ends have anchors.
        """
        keys: list[bytes] = []
        for source, chunks in self._runs(range(len(self.sources))):
            if source is not self.chain and (isinstance(source, OlderChain) or self.chain.format.sides):
                break
            lasts = range((chunks.start + 1) * self._size - 1, chunks.stop * self._size, self._size)
            keys += [source.keys[token // source.chunk_tokens] for token in lasts]
        return keys

    def load(self, blocks: BlockIds, tokens: range) -> list[Chunks | Read]:
        size = self._size
        wanted = range(tokens.start // size, min(math.ceil(tokens.stop / size), self.match.chunks))
        load: list[Chunks | Read] = []
        for source, chunks in self._runs(wanted):
            span = range(max(chunks.start * size, tokens.start), min(chunks.stop * size, tokens.stop))
            if isinstance(source, ForeignChain):
                own = self._placements(blocks, span)
                load += [source.of_chain(span, own), *source.of_end(span, own)]
            else:
                load.append(source.format.of_chain(source.keys, chunks, blocks, tokens))
                load += source.format.of_end(source.keys, source.format.end(chunks.stop, blocks, tokens))
        if self.tail and tokens.stop > self.tail.tokens.start:
            if isinstance(self.promised_by, ForeignChain):
                own = self._placements(blocks, range(max(self.tail.tokens.start, tokens.start), tokens.stop))
                load.append(self.promised_by.of_tail(self.tail.key, self.tail.tokens.start, own))
            else:
                load.append(self.chain.format.of_tail(self.tail, blocks, tokens))
        self._check_filled(load, blocks, tokens)
        return load

    def audits(self, blocks: BlockIds) -> Iterator[tuple[Source, Audit]]:
        """For blocks that have the whole hit. A proof is only of the writers that need one."""
        size, prefix, unproved = self._size, self.match.chunks, self.unproved()
        tokens = range(prefix * size)
        for source in {id(one): one for one in self.sources}.values():
            if unproved and source.writer not in unproved:
                continue
            held = [chunk for chunk, one in enumerate(self.sources) if one is source]
            chunks = [held[place] for place in compared_chunks(len(held))]
            if isinstance(source, ForeignChain):
                spans = [range(chunk * size, (chunk + 1) * size) for chunk in chunks]
                yield source, Audit([], source.samples(spans, self._placements(blocks, tokens)))
                continue
            format, keys = source.format, source.keys
            compared = [format.of_chain(keys, range(at, at + 1), blocks, tokens) for at in chunks]
            compared += format.of_end(keys, format.end(prefix, blocks, tokens, most=1))
            yield source, Audit([one for one in compared if not one.has_gap()], [])

    def _runs(self, chunks: range) -> Iterator[tuple[Source, range]]:
        start = chunks.start
        for _, run in groupby(self.sources[chunks.start : chunks.stop], id):
            source, *rest = run
            yield source, range(start, start + 1 + len(rest))
            start += 1 + len(rest)

    def _placements(self, blocks: BlockIds, tokens: range) -> list[Placement]:
        return [
            Placement(math.ceil(tokens.start / size) * size, size, table_of(table, size, tokens))
            for size, table in zip(self.chain.format.paging.block_tokens, blocks, strict=True)
        ]

    def _check_filled(self, load: list[Chunks | Read], blocks: BlockIds, tokens: range) -> None:
        """If vLLM ever keeps more of a window than is stored, that must be a miss and not a wrong hit.

        No two parts of a load fill the same block, so it is enough to count them.
        """
        for number, (group, table) in enumerate(zip(self.chain.format.paging.groups, blocks, strict=True)):
            awaited = table[tokens.start // group.block_tokens : tokens.stop // group.block_tokens]
            tables = [_filled_by(one, number, group) for one in load]
            filled = sum(len(ids) - ids.count(-1) for ids in tables)
            if group.is_cacheable and filled < len(awaited) - awaited.count(0):
                raise RuntimeError(f"vLLM awaits blocks of its {group.kind} layers that are not stored")


def _filled_by(part: Chunks | Read, number: int, group: Group) -> Sequence[int]:
    """The blocks of one KV cache group that a part of a load fills, with some -1 among them."""
    if isinstance(part, Chunks):
        return part.tables[number]
    if not group.layers <= {one.layer for one in part.kind.fields}:
        return []
    first, size, ids = part.placements[number]
    end = part.starts[-1] + part.kind.stop - part.kind.start
    return ids[max(0, part.starts[0] - first) // size : max(0, math.ceil((end - first) / size))]
