"""Rows as chunks: a chain for the layers that need all of a prefix, and a group for each other kind."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from kvsidecar import Group, keys
from kvsidecar.client import Buffer
from kvsidecar.engines._layer.audit import Comparison, compared_chunks
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.writers import Writer
from kvsidecar.engines.transformers._rows import Row
from kvsidecar.layout import Layer, PagedKV


class _Side(NamedTuple):
    layers: list[int] | None
    """None for the recurrent states."""
    last: int | None = None
    period: int | None = None


class Format:
    """Without a `config`, every layer is in the chain, as in all that the first release stored."""

    def __init__(
        self, client: EngineClient, sample: Row, chunk_tokens: int, config: PreTrainedConfig | None
    ) -> None:
        self._client = client
        self._sample = sample
        self._size = chunk_tokens
        self.sides = _windows(config, sample, chunk_tokens) if config else []
        windowed = {layer for side in self.sides for layer in side.layers or ()}
        self._chain = [layer for layer in sample.kv if layer not in windowed]
        if sample.states:
            self.sides.append(_Side(None, last=1))

    def root(self, root: bytes, salt: str | None) -> bytes:
        salted = keys.derive(root, salt)
        return keys.derive(salted, "format", self.sides) if self.sides else salted

    def groups(self, chain: list[bytes]) -> list[Group]:
        return [
            Group([keys.derive(key, "side", number) for key in chain], side.last, side.period)
            for number, side in enumerate(self.sides)
        ]

    def load(self, chain: list[bytes]) -> Row:
        """The row of these chunks, or of as many as could be read."""
        row = self._sample.blank(len(chain) * self._size)
        chunks = self._client.get_into(chain, self._buffers(row, self._chain, len(chain))) if chain else 0
        if not self.sides:
            return row.cut(0, chunks * self._size)
        for side_keys, _, buffers in self._ends(chain, row):
            if chunks < len(chain) or self._client.get_into(side_keys, buffers) < len(side_keys):
                return self._sample.blank(0)
        return row

    def save_chain(self, chain: list[bytes], row: Row) -> int:
        return self._client.put(chain, self._buffers(row, self._chain, len(chain)), optional=True)

    def save_end(self, chain: list[bytes], row: Row) -> bool:
        """Stores what a prefix of these chunks needs beside them. The row's states must be of its end."""
        ends = self._ends(chain, row)
        return all(
            self._client.put(own, data, anchors=anchors, optional=True) == len(own)
            for own, anchors, data in ends
        )

    def remove(self, chain: list[bytes]) -> None:
        for group in [Group(chain), *self.groups(chain)]:
            self._client.remove(group.keys)

    def first_whole_token(self, chunks: int) -> int:
        """A loaded row of this many chunks has every layer from this token on."""
        starts = (
            Group((), side.last, side.period).needed(chunks).start for side in self.sides if side.layers
        )
        return max(starts, default=0) * self._size

    def comparisons(self, fresh: Row, stored: Row) -> Iterator[Comparison]:
        """Of some chunks of each layer, and of the states, of two rows of one length."""
        chunks = fresh.tokens // self._size
        kept = dict.fromkeys(self._chain, range(chunks))
        for side in self.sides:
            kept |= dict.fromkeys(side.layers or (), Group((), side.last, side.period).needed(chunks))
        for layer, own in kept.items():
            if own:
                chosen = [own[index] for index in compared_chunks(len(own))]
                yield Comparison(
                    f"layer {layer}", *(self._blocks(row, layer, chosen) for row in (fresh, stored))
                )
        for number, (one, other) in enumerate(zip(fresh.states, stored.states, strict=True)):
            yield Comparison(f"state {number}", one.flatten(1), other.flatten(1))

    def sample(self) -> list[Buffer]:
        return self._buffers(self._sample.blank(4 * self._size), list(self._sample.kv), 4)[::2]

    def _blocks(self, row: Row, layer: int, chunks: list[int]) -> torch.Tensor:
        """A line for each chunk, with its keys and its values."""
        halves = [one[0].unflatten(1, (-1, self._size))[:, chunks] for one in row.kv[layer]]
        return torch.cat([half.transpose(0, 1).flatten(1) for half in halves], 1)

    def _ends(
        self, chain: list[bytes], row: Row
    ) -> Iterator[tuple[Sequence[bytes], list[bytes], list[Buffer]]]:
        """The keys, the anchors and the buffers of each group's chunks that the chain's end needs."""
        for side, group in zip(self.sides, self.groups(chain), strict=True):
            start = group.needed(len(chain)).start
            if start == len(chain):
                continue
            if side.layers is None:
                buffers: list[Buffer] = [[state.contiguous() for state in row.states]]
            else:
                buffers = self._buffers(row, side.layers, len(chain))[start:]
            yield group.keys[start:], chain[start:], buffers

    def _buffers(self, row: Row, layers: list[int], chunks: int) -> list[Buffer]:
        """A chain with no layer of its own has a byte for each chunk."""
        if not layers:
            return [bytearray(1) for _ in range(chunks)]
        shape = (chunks, self._size)
        pairs = [[one.contiguous()[:, :, : chunks * self._size] for one in row.kv[layer]] for layer in layers]
        kv = PagedKV([Layer([one.unflatten(2, shape) for one in pair], block_dim=2) for pair in pairs])
        return [kv.blocks([chunk]) for chunk in range(chunks)]


class Source(NamedTuple):
    """A prompt's keys under one writer."""

    format: Format
    chain: list[bytes]
    writer: Writer | None = None
    """None for the model's own chunks."""


def _windows(config: PreTrainedConfig, sample: Row, chunk_tokens: int) -> list[_Side]:
    kinds = getattr(config, "layer_types", None) or ()
    sliding, chunked = (
        [layer for layer, kind in enumerate(kinds) if kind == wanted and layer in sample.kv]
        for wanted in ("sliding_attention", "chunked_attention")
    )
    sides = []
    if sliding and isinstance(config.sliding_window, int):
        sides.append(_Side(sliding, last=math.ceil(config.sliding_window / chunk_tokens)))
    if chunked and config.attention_chunk_size % chunk_tokens == 0:
        sides.append(_Side(chunked, period=config.attention_chunk_size // chunk_tokens))
    return sides
