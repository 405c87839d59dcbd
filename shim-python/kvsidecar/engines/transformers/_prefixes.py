"""Loads, audits and stores single sequences of a model under one identity."""

import time

import torch

from kvsidecar import keys
from kvsidecar.engines._layer.audit import TOLERANCES, Audits, difference, find_mismatch
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace, chunk_keys
from kvsidecar.engines.transformers._chunks import Format, Source
from kvsidecar.engines.transformers._identity import Fields
from kvsidecar.engines.transformers._record import Sequence
from kvsidecar.engines.transformers._rows import Row, Runner

# Two computations that differ by no more than this share of their norm differ only in their last bits.
_LAST_BITS = {torch.float32: 1e-5, torch.float16: 0.004, torch.bfloat16: 0.03}


class Prefixes:
    """`computed_in` is the model's dtype, or autocast's."""

    def __init__(
        self,
        client: EngineClient,
        audits: Audits,
        runner: Runner,
        fields: Fields,
        weights_version: str | None,
        computed_in: torch.dtype,
        chunk_tokens: int,
    ) -> None:
        self.runner = runner
        self.fields = fields
        self.format = Format(client, runner.sample, chunk_tokens, runner.model.config.get_text_config())
        self._client = client
        self._audits = audits
        self._computed_in = computed_in
        self._size = chunk_tokens
        tensors = [*runner.sample.kv.values(), runner.sample.states]
        self._can_compare = {
            computed_in,
            *(one.dtype for pair in tensors for one in pair),
        } <= TOLERANCES.keys()
        layout = [[(*one.shape, str(one.dtype)) for one in pair] for pair in tensors]
        extra = fields | {"weights_version": weights_version}
        identity = keys.Identity("", None, str(runner.model.dtype), layout, chunk_tokens, extra=extra)
        self.root = Namespace(client, identity).root()

    def load(
        self, tokens: list[int], sequence: Sequence, salt: str | None, older: list[Source]
    ) -> tuple[Row, int]:
        """The longest stored prefix, and how many of its tokens were not computed."""
        own = Source(self.format, self._keys(tokens, salt))
        sources = [own, *older] if self._can_compare else [own]
        chains = [(one.chain, one.format.groups(one.chain)) for one in sources]
        cost = self._client.prefill.seconds(len(own.chain) * self._size)
        matches = self._client.find(chains, recompute_seconds=cost)
        source, match = max(zip(sources, matches, strict=True), key=lambda pair: pair[1].chunks)
        row = source.format.load(source.chain[: match.chunks])
        chunks = row.tokens // self._size
        fresh = self._check(source, row, tokens) if chunks and self._can_compare else None
        sequence.hit = 0 if fresh else chunks
        ends = {chunks, max(one.leading for one in matches), len(own.chain)}
        sequence.ends = sorted(end for end in ends if end > sequence.hit)
        return (fresh, 0) if fresh else (row, row.tokens)

    def compute_states(self, tokens: list[int], row: Row, sequence: Sequence) -> Row:
        """Computes up to each end, since a cache has only the state after its last token."""
        sequence.states[row.tokens // self._size] = row.states
        for end in sequence.ends:
            if end * self._size <= row.tokens:
                continue
            began, before = time.monotonic(), row.tokens
            row = self.runner.advance(row, tokens[before : end * self._size])
            if not row.states[-1].is_cpu:
                torch.accelerator.synchronize(row.states[-1].device)
            self._client.prefill.record(row.tokens - before, time.monotonic() - began)
            sequence.states[end] = row.states
        return row

    def save(self, tokens: list[int], row: Row, sequence: Sequence, salt: str | None) -> int:
        """Returns how many leading chunks are cached."""
        chain = self._keys(tokens, salt)
        if not chain:
            return 0
        if self.runner.sample.states:
            ends = self._rows_with_states(tokens, row, sequence)
        elif sequence.prompt_tokens is None:
            ends = dict.fromkeys(range(1, len(chain) + 1), row)
        else:
            ends = {end: row for end in {*sequence.ends, len(chain)} if sequence.hit <= end <= len(chain)}
        chunks = self.format.save_chain(chain, ends.get(len(chain), row))
        if not self.format.sides:
            return chunks
        saved = [
            end for end in sorted(ends) if end <= chunks and self.format.save_end(chain[:end], ends[end])
        ]
        return max(saved, default=0)

    def save_unrecorded(self, tokens: list[int], row: Row, salt: str | None) -> int:
        """Nothing says how this row was computed, so a plain call's is stored unless they agree."""
        tokens = tokens[: len(tokens) // self._size * self._size]
        if not tokens:
            return 0
        fresh = self.runner.advance(self.runner.sample.blank(0), tokens)
        row = row.cut(0, len(tokens))
        sequence = Sequence(states={len(tokens) // self._size: fresh.states})
        return self.save(tokens, row if self._is_alike(row, fresh) else fresh, sequence, salt)

    def _check(self, source: Source, stored: Row, tokens: list[int]) -> Row | None:
        """For a proof or an audit, the same tokens as the model computes them from the start."""
        writer = source.writer
        is_proof = writer is not None and writer.is_right is None
        if not is_proof and not self._audits.choose():
            return None
        fresh = self.runner.advance(self.runner.sample.blank(0), tokens[: stored.tokens])
        mismatch = find_mismatch(source.format.comparisons(fresh, stored), self._computed_in)
        if writer:
            writer.conclude(mismatch)
        if not is_proof:
            self._audits.conclude(mismatch)
            if mismatch:
                source.format.remove(source.chain)
        return fresh

    def _rows_with_states(self, tokens: list[int], row: Row, sequence: Sequence) -> dict[int, Row]:
        """By their ends, of which the last is the last whole chunk of `tokens`."""
        chunks = len(tokens) // self._size
        known = {end: states for end, states in sequence.states.items() if 0 < end <= chunks}
        rows = {end: row.cut(0, end * self._size, states) for end, states in known.items()}
        last = rows[max(rows)] if rows else self.runner.sample.blank(0)
        return rows | {chunks: self.runner.advance(last, tokens[last.tokens : chunks * self._size])}

    def _is_alike(self, row: Row, fresh: Row) -> bool:
        """Each token's keys and values are compared on their own, so that one wrong token shows."""
        if _shapes(row) != _shapes(fresh):
            return False
        tolerance = _LAST_BITS.get(self._computed_in, 0.0)
        pairs = (pair for layer in fresh.kv for pair in zip(row.kv[layer], fresh.kv[layer], strict=True))
        by_token = ([one[0].transpose(0, 1).flatten(1) for one in pair] for pair in pairs)
        return all(difference(*pair) <= tolerance for pair in by_token)

    def _keys(self, tokens: list[int], salt: str | None) -> list[bytes]:
        return chunk_keys(self.format.root(self.root, salt), tokens, self._size)


def _shapes(row: Row) -> object:
    return {layer: [(one.shape, one.dtype, one.device) for one in pair] for layer, pair in row.kv.items()}
