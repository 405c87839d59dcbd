"""What a lookup has found, and the blocks that it fills or is compared with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeAlias

from kvsidecar import Match
from kvsidecar.engines._layer.audit import compared_chunks
from kvsidecar.engines._layer.conversion import Placement, Read
from kvsidecar.engines._layer.foreign import ForeignChain
from kvsidecar.engines._layer.writers import Writer
from kvsidecar.engines._older.vllm import OlderChain
from kvsidecar.engines.vllm._chains import Chain
from kvsidecar.engines.vllm._formats import BlockIds, Tail
from kvsidecar.engines.vllm._messages import Audit, Chunks

Source: TypeAlias = Chain | OlderChain | ForeignChain
"""A request's keys under one writer."""


@dataclass
class Found:
    chain: Chain
    match: Match
    """It counts the engine's own chunks, whoever has stored their tokens."""
    sources: list[Source]
    """Where each of those is, pinned."""
    others: list[Source] = field(default_factory=list)
    """All that were asked beside the chain."""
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
        sources = [*self.sources, self.promised_by] if self.tail else self.sources
        return {one.writer for one in sources if one and one.writer and not one.writer.is_right}

    def key_at(self, token: int) -> bytes:
        """It names the chunk for this engine's other requests."""
        return (
            self.tail.key if self.tail and token in self.tail.tokens else self.chain.keys[token // self._size]
        )

    def kept_keys(self) -> list[bytes]:
        """The keys of the leading chunks that the engine need not store, as the pool has them.

        An older writer's are stored again, and so is another's model with windows, whose ends have anchors.
        """
        keys = []
        for chunk, source in enumerate(self.sources):
            if source is not self.chain and (isinstance(source, OlderChain) or self.chain.format.sides):
                break
            keys.append(source.keys[((chunk + 1) * self._size - 1) // source.chunk_tokens])
        return keys

    def load(self, blocks: BlockIds, tokens: range) -> list[Chunks | Read]:
        size = self._size
        wanted = range(tokens.start // size, min(math.ceil(tokens.stop / size), self.match.chunks))
        placements = self._placements(blocks, tokens)
        load: list[Chunks | Read] = []
        for source, chunks in self._runs(wanted):
            span = range(max(chunks.start * size, tokens.start), min(chunks.stop * size, tokens.stop))
            if isinstance(source, ForeignChain):
                own = self._placements(blocks, span)
                load += [source.of_chain(span, own), *source.of_end(span, own)]
            else:
                load.append(source.format.of_chain(source.keys, chunks, blocks, tokens))
                load += source.format.of_end(
                    source.keys, source.format.end_tables(chunks.stop, blocks, tokens)
                )
        if self.tail and tokens.stop > self.tail.tokens.start:
            if isinstance(self.promised_by, ForeignChain):
                load.append(self.promised_by.of_tail(self.tail.key, self.tail.tokens.start, placements))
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
            ends = format.end_tables(prefix, blocks, tokens)
            last = [{prefix - 1: tables[prefix - 1]} if tables else {} for tables in ends]
            compared = [format.of_chain(keys, range(at, at + 1), blocks, tokens) for at in chunks]
            compared += format.of_end(keys, last)
            yield source, Audit([one for one in compared if -1 not in one.block_ids()], [])

    def _runs(self, chunks: range) -> Iterator[tuple[Source, range]]:
        for _, run in groupby(chunks, lambda chunk: id(self.sources[chunk])):
            first, *rest = run
            yield self.sources[first], range(first, first + 1 + len(rest))

    def _placements(self, blocks: BlockIds, tokens: range) -> list[Placement]:
        placements = []
        for size, table in zip(self.chain.format.paging.block_tokens, blocks, strict=True):
            first = math.ceil(tokens.start / size)
            ids = [block or -1 for block in table[first : math.ceil(tokens.stop / size)]]
            placements.append(Placement(first * size, size, ids))
        return placements

    def _check_filled(self, load: list[Chunks | Read], blocks: BlockIds, tokens: range) -> None:
        """If vLLM ever keeps more of a window than is stored, that must be a miss and not a wrong hit."""
        filled = {0, *(block for one in load if isinstance(one, Chunks) for block in one.block_ids())}
        reads = [one for one in load if isinstance(one, Read)]
        for number, (group, table) in enumerate(zip(self.chain.format.paging.groups, blocks, strict=True)):
            size = group.block_tokens
            awaited = set(table[tokens.start // size : tokens.stop // size]) - filled
            for read in reads:
                if group.layers <= {one.layer for one in read.kind.fields}:
                    end = read.starts[-1] + read.kind.stop - read.kind.start
                    slots = read.placements[number].slots(range(read.starts[0] // size * size, end, size))
                    awaited -= {slot // size for slot in slots}
            if group.is_cacheable and awaited:
                raise RuntimeError(f"vLLM awaits blocks of its {group.kind} layers that are not stored")
