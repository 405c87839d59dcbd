"""Decides what to restore, compute and save of each sequence of a batch."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

from kvsidecar import keys
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.audit import DEFAULT_SHARE, TOLERANCES, Audits, find_mismatch
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.release import Needs, Release
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.transformers import _identity
from kvsidecar.engines.transformers._chunks import Format
from kvsidecar.engines.transformers._rows import Row, Runner

_RELEASE = Release("transformers", transformers.__version__, newest_tested="5.27.1")
_NEEDS: Needs = {
    "transformers:DynamicCache": "crop get_seq_length layers update",
    "transformers.cache_utils:DynamicLayer": "keys values",
    "transformers:PreTrainedConfig": "_attn_implementation get_text_config is_encoder_decoder to_dict",
    "transformers:PreTrainedModel": "config device dtype forward name_or_path",
}
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


@dataclass
class _Sequence:
    """What `save` must know of how a sequence was restored. Prefixes are counted in chunks."""

    padding: int = 0
    prompt_tokens: int | None = None
    hit: int = 0
    ends: list[int] = field(default_factory=list)
    """Where later prompts are likely to go on: where this one left a stored chain, and where it ends."""
    states: list[torch.Tensor] = field(default_factory=list)
    """Those at the last of these, or else at the hit."""


class _Restored(DynamicCache):
    sequences: list[_Sequence]
    restored_tokens: list[int]
    least_tokens = 0
    """A shorter cache would need more of a window than was restored."""
    steps: tuple[tuple[float, int], ...] = ()
    """When the first two forward passes reached the first attention layer, and how many tokens each had."""
    first_layer = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *more: Any, **options: Any) -> Any:
        if layer == self.first_layer and len(self.steps) < 2:
            self.steps += ((time.monotonic(), keys.shape[0] * keys.shape[2]),)
        return super().update(keys, values, layer, *more, **options)

    def crop(self, tokens: int) -> None:
        left = self.get_seq_length() + tokens if tokens <= 0 else tokens
        if left < self.least_tokens:
            raise ValueError(f"this cache has its sliding windows only from {self.least_tokens} tokens on")
        super().crop(tokens)


class PrefixCache:
    """The cached prefixes of one decoder-only model.

    The model is identified by its configuration and by the weights that it has in memory, so a fine-tuned
    model or another adapter never gets the KV of the original. `audit` is the share of hits to check by
    computing their last chunk again.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        socket: str | None = None,
        chunk_tokens: int = 32,
        audit: float = DEFAULT_SHARE,
        tenant: str | None = None,
    ) -> None:
        _RELEASE.check(_NEEDS)
        if chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}")
        self._model = model
        self._size = chunk_tokens
        self._runner = Runner(model)
        self._settings = Settings.read({"socket": socket, "tenant": tenant})
        self._client = EngineClient(model.name_or_path, self._settings)
        self._audits = Audits(self._client, audit)
        self._identify()
        self._can_copy = self._client.choose_copy_method(self._format.sample())
        self._client.announce("PrefixCache", _RELEASE)

    def restore(
        self, input_ids: torch.Tensor, *, attention_mask: torch.Tensor | None = None, salt: str | None = None
    ) -> DynamicCache:
        """A cache that holds the longest stored prefix of each sequence, short of its last token.

        A batch is padded on the left, as `attention_mask` says. Its shorter hits are computed up to the
        longest. A model with recurrent layers is computed up to the prompt's last whole chunk, where its
        state is stored. The cache's `restored_tokens` lists what each sequence did not have to compute.
        """
        paddings = _paddings(input_ids, attention_mask)
        prompts = [row[padding:] for row, padding in zip(input_ids.tolist(), paddings, strict=True)]
        cache = _Restored()
        cache.first_layer = next(iter(self._runner.sample.kv))
        with self._client.guard:
            self._follow_weights()
            return self._restore(cache, prompts, paddings, salt)
        cache.sequences = [_Sequence(*sizes) for sizes in zip(paddings, map(len, prompts), strict=True)]
        cache.restored_tokens = [0] * len(prompts)
        return self._runner.fill(cache, [], 0)

    def save(self, sequences: torch.Tensor, cache: DynamicCache, *, salt: str | None = None) -> int:
        """Stores what `cache` holds of `sequences`, and returns how many leading tokens of each are cached.

        For a batch, that is the fewest of any.
        """
        known = getattr(cache, "sequences", [_Sequence()])
        length = int(cache.get_seq_length())
        if not length:
            return 0
        first = self._runner.row_of(cache)
        shapes = {(*one.shape[1::2], one.shape[2], one.dtype) for pair in first.kv.values() for one in pair}
        expected = {
            (*one.shape[1::2], length, one.dtype) for pair in self._runner.sample.kv.values() for one in pair
        }
        batch = len(cache.layers[next(iter(first.kv))].keys)
        if sequences.ndim != 2 or shapes != expected or not len(sequences) == len(known) == batch:
            raise ValueError("save takes the cache that restore gave, after generating without beams")
        with self._client.guard:
            self._follow_weights()
            # `generate` waits for the device between two steps.
            if isinstance(cache, _Restored) and cache.steps:
                began, computed = cache.steps[0]
                ended = cache.steps[1][0] if len(cache.steps) > 1 else time.monotonic()
                self._client.prefill.record(computed, ended - began)
            counts = []
            for index, (tokens, sequence) in enumerate(zip(sequences.tolist(), known, strict=True)):
                row = self._runner.row_of(cache, index).cut(sequence.padding, length)
                counts.append(self._save(tokens[sequence.padding : length], row, sequence, salt))
            return min(counts) * self._size
        return 0

    def close(self) -> None:
        self._client.close()

    def _restore(
        self, cache: _Restored, prompts: list[list[int]], paddings: list[int], salt: str | None
    ) -> DynamicCache:
        cache.sequences = [_Sequence(*sizes) for sizes in zip(paddings, map(len, prompts), strict=True)]
        cache.restored_tokens = []
        rows = []
        for prompt, sequence in zip(prompts, cache.sequences, strict=True):
            row, loaded = self._load(prompt[:-1], sequence, salt)
            cache.restored_tokens.append(loaded)
            rows.append(self._save_states(prompt, row, sequence, salt) if row.states else row)

        length = max(row.tokens and padding + row.tokens for row, padding in zip(rows, paddings, strict=True))
        # Recurrent layers would take padding that came after a state for tokens.
        if rows[0].states and any(paddings):
            length = paddings[0] + len(prompts[0]) - 1
        for index, (prompt, padding) in enumerate(zip(prompts, paddings, strict=True)):
            rows[index] = self._runner.advance(
                rows[index], prompt[rows[index].tokens : max(0, length - padding)]
            )
        windowed = (one for one in cache.sequences if self._format.first_whole_token(one.hit))
        cache.least_tokens = max((one.padding + one.hit * self._size for one in windowed), default=0)
        self._client.count_loaded(sum(cache.restored_tokens))
        return self._runner.fill(cache, rows, length)

    def _load(self, tokens: list[int], sequence: _Sequence, salt: str | None) -> tuple[Row, int]:
        """The longest stored prefix, and how many of its tokens were not computed."""
        chain = self._keys(self._format, self._namespace.root(), tokens, salt)
        match = self._format.match(chain)
        row = self._format.load(chain[: match.chunks])
        loaded = row.tokens
        resumed = max(match.shorter, default=0)
        can_audit = self._model.dtype in TOLERANCES and loaded == match.chunks * self._size > 0
        if can_audit and self._audits.choose(match.chunks - resumed):
            earlier = self._format.load(chain[:resumed])
            fresh = self._runner.advance(earlier, tokens[earlier.tokens : loaded])
            mismatch = find_mismatch(self._format.comparisons(fresh, row), self._model.dtype)
            self._audits.conclude(mismatch)
            if mismatch:
                self._format.remove(chain)
            row, loaded = (row.blank(0), 0) if mismatch else (row, earlier.tokens)
        sequence.hit = row.tokens // self._size
        sequence.ends = sorted(end for end in {match.leading, len(chain)} if end > sequence.hit)

        if self._first_format and sequence.hit < len(chain):
            older = self._keys(self._first_format, self._namespace.older_root(), tokens, salt)
            chunks = self._first_format.peek(older)
            if (
                chunks > sequence.hit
                and (whole := self._first_format.load(older[:chunks])).tokens > row.tokens
            ):
                return whole, whole.tokens
        return row, loaded

    def _save_states(self, tokens: list[int], row: Row, sequence: _Sequence, salt: str | None) -> Row:
        """Computes up to each end and stores it, since a cache has only the state after its last token."""
        chain = self._keys(self._format, self._namespace.root(), tokens, salt)
        for end in sequence.ends:
            began, before = time.monotonic(), row.tokens
            row = self._runner.advance(row, tokens[before : end * self._size])
            # It waits for the device, so the time is taken after it.
            self._format.save_chain(chain[:end], row)
            self._client.prefill.record(row.tokens - before, time.monotonic() - began)
            self._format.save_end(chain[:end], row)
        sequence.states = row.states
        return row

    def _save(self, tokens: list[int], row: Row, sequence: _Sequence, salt: str | None) -> int:
        tokens = self._without_trailing_padding(tokens, sequence)
        chain = self._keys(self._format, self._namespace.root(), tokens, salt)
        if not chain:
            return 0
        if self._runner.sample.states:
            start = max(sequence.ends, default=sequence.hit) if sequence.states else 0
            if len(chain) <= start:
                return start
            row = row.cut(0, start * self._size, sequence.states) if start else self._runner.sample.blank(0)
            row = self._runner.advance(row, tokens[row.tokens : len(chain) * self._size])
            ends = [len(chain)]
        elif sequence.prompt_tokens is None:
            ends = list(range(1, len(chain) + 1))
        else:
            ends = [end for end in {*sequence.ends, len(chain)} if sequence.hit <= end <= len(chain)]
        chunks = self._format.save_chain(chain, row)
        if not self._format.sides:
            return chunks
        return max(
            [end for end in sorted(ends) if end <= chunks and self._format.save_end(chain[:end], row)] or [0]
        )

    def _without_trailing_padding(self, tokens: list[int], sequence: _Sequence) -> list[int]:
        """`generate` pads a sequence that ends before the others of its batch."""
        pad = getattr(self._model.generation_config, "pad_token_id", None)
        stops = getattr(self._model.generation_config, "eos_token_id", None)
        fillers = {pad, *(stops if isinstance(stops, list) else [stops])}
        end = len(tokens)
        while end > (sequence.prompt_tokens or end) + 1 and {tokens[end - 1], tokens[end - 2]} <= fillers:
            end -= 1
        return tokens[:end]

    def _keys(self, format: Format, root: bytes | None, tokens: list[int], salt: str | None) -> list[bytes]:
        if root is None or not self._can_copy:
            return []
        # An image's placeholders do not say which image it is, so the chain ends at the first.
        placeholders = {getattr(self._model.config, name, None) for name in _PLACEHOLDERS}
        end = next((index for index, token in enumerate(tokens) if token in placeholders), len(tokens))
        return format.keys(keys.derive(root, salt), tokens[:end])

    def _follow_weights(self) -> None:
        """Weights in memory can be identified anew after a change, so they need no reset."""
        if _identity.change_stamp(self._model) != self._stamp:
            self._runner = Runner(self._model)
            self._identify()

    def _identify(self) -> None:
        stamp = _identity.change_stamp(self._model)
        sample = self._runner.sample
        identities = _identity.of_model(self._model, sample, self._size, self._settings.weights_version)
        self._namespace = Namespace(self._client, background.done(identities))
        self._format = Format(self._client, sample, self._size, self._model.config.get_text_config())
        self._first_format = None if sample.states else Format(self._client, sample, self._size, None)
        self._stamp = stamp


def _paddings(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[int]:
    if input_ids.ndim != 2 or not len(input_ids):
        raise ValueError(
            f"PrefixCache takes a batch of shape (sequences, tokens), not {tuple(input_ids.shape)}"
        )
    if mask is None and len(input_ids) > 1:
        raise ValueError("PrefixCache takes more than one sequence only with their attention_mask")
    if mask is None:
        return [0]
    if mask.shape != input_ids.shape or not mask[:, -1].all() or (mask.long().diff() < 0).any():
        raise ValueError("attention_mask must have the shape of input_ids, and padding only on the left")
    return list((mask == 0).sum(1).tolist())
