"""Decides what to restore, compute and save of each sequence of a batch."""

import time

import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

from kvsidecar.engines._layer.audit import DEFAULT_SHARE, Audits
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.release import Needs, Release
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines._older import transformers as older_keys
from kvsidecar.engines.transformers import _hooks, _inputs
from kvsidecar.engines.transformers._identity import Fields
from kvsidecar.engines.transformers._prefixes import Prefixes
from kvsidecar.engines.transformers._record import Record, Restored, Sequence
from kvsidecar.engines.transformers._rows import Runner, evaluating, row_of

_RELEASE = Release("transformers", transformers.__version__, newest_tested="5.27.1")
_NEEDS: Needs = {
    "transformers:DynamicCache": "crop get_seq_length layers update",
    "transformers.cache_utils:DynamicLayer": "keys values",
    "transformers:PreTrainedConfig": "_attn_implementation get_text_config is_encoder_decoder to_dict",
    "transformers:PreTrainedModel": "config device dtype forward name_or_path",
}
_NO_BEAMS = "save takes the cache that restore gave, after generating without beams"


class PrefixCache:
    """The cached prefixes of one decoder-only model, or of a PEFT model around one.

    The model is identified by what it has in memory, so a fine-tuned model or another adapter never gets the
    KV of the original. `audit` is the share of hits to compute all the same, and to compare with the cache.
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
        self._model = _unwrapped(model)
        self._size = chunk_tokens
        self._settings = Settings.read({"socket": socket, "tenant": tenant})
        runner = Runner(self._model)
        self._live = _hooks.attach(self._model)
        self._live.forget()
        try:
            with evaluating(self._model):
                fields = self._live.fields()
        except Unseen as reason:
            raise ValueError(f"PrefixCache cannot identify this model: {reason}") from None
        assert fields is not None

        self._client = EngineClient(self._model.name_or_path, self._settings)
        self._audits = Audits(self._client, audit)
        self._prefixes = self._identify(fields, runner)
        self._first_root = self._prefixes.root
        self._older = None
        if self._settings.older_keys and "private" not in fields:
            with self._client.guard:
                version = self._settings.weights_version
                self._older = older_keys.OlderKeys(self._client, model, runner.sample, chunk_tokens, version)
        self._can_copy = self._client.choose_copy_method(self._prefixes.format.sample())
        self._client.announce("PrefixCache", _RELEASE)

    def restore(
        self, input_ids: torch.Tensor, *, attention_mask: torch.Tensor | None = None, salt: str | None = None
    ) -> DynamicCache:
        """A cache that holds the longest stored prefix of each sequence, short of its last token.

        A batch is padded on the left, as `attention_mask` says. Its shorter hits are computed up to the
        longest. A model with recurrent layers is computed up to the prompt's last whole chunk, for its state
        there. The cache's `restored_tokens` lists what each sequence did not have to compute.

        A call that would compute this prefix otherwise raises `ValueError` when it is given the cache.
        """
        paddings = _paddings(input_ids, attention_mask)
        batch = input_ids.tolist()
        with self._client.guard:
            if prefixes := self._follow():
                return self._restore(prefixes, self._empty(prefixes, batch, paddings, salt), batch, paddings)
        cache = self._empty(self._prefixes, batch, paddings, salt)
        cache.record.is_plain = False
        return cache

    def save(self, sequences: torch.Tensor, cache: DynamicCache, *, salt: str | None = None) -> int:
        """Stores what `cache` holds of `sequences`, and returns how many leading tokens of each are cached.

        For a batch, that is the fewest of any. It stores only what plain calls have computed, with the model
        as it is now. The salt is that of `restore`, if none is given.
        """
        if not isinstance(cache, Restored):
            return self._save_unrecorded(sequences, cache, salt)
        if None not in (salt, cache.salt) and salt != cache.salt:
            raise ValueError("save has another salt than restore had for this cache")
        if not cache.get_seq_length():
            return 0
        if sequences.ndim != 2 or not len(sequences) == len(cache.sequences) == _batch_size(cache):
            raise ValueError(_NO_BEAMS)
        with self._client.guard:
            self._time_prefill(cache)
            cache.check_seal()
            prefixes = self._follow() if cache.record.is_plain else None
            if prefixes and prefixes.root == cache.root:
                return self._save(prefixes, sequences.tolist(), cache, cache.salt if salt is None else salt)
        return 0

    def close(self) -> None:
        self._client.close()

    def _empty(
        self, prefixes: Prefixes, batch: list[list[int]], paddings: list[int], salt: str | None
    ) -> Restored:
        cache = Restored()
        prefixes.runner.fill(cache, [], 0)
        cache.record = Record(prefixes.fields, batch, paddings, _inputs.placeholders(self._model.config))
        cache.root = prefixes.root
        cache.salt = salt
        cache.sequences = [Sequence(padding, len(batch[0]) - padding) for padding in paddings]
        cache.restored_tokens = [0] * len(batch)
        cache.seal()
        return cache

    def _restore(
        self, prefixes: Prefixes, cache: Restored, batch: list[list[int]], paddings: list[int]
    ) -> Restored:
        # The model must be given the last token for its logits, and each placeholder for its image.
        most = min(len(batch[0]) - 1, _inputs.text_length(batch, _inputs.placeholders(self._model.config)))
        prompts = [row[padding:most] for row, padding in zip(batch, paddings, strict=True)]
        older = self._older if prefixes.root == self._first_root else None
        rows = []
        for index, (prompt, sequence) in enumerate(zip(prompts, cache.sequences, strict=True)):
            sources = older.sources(prompt, cache.salt) if older else []
            row, cache.restored_tokens[index] = prefixes.load(prompt, sequence, cache.salt, sources)
            rows.append(prefixes.compute_states(prompt, row, sequence) if row.states else row)

        length = max(row.tokens and padding + row.tokens for row, padding in zip(rows, paddings, strict=True))
        # Recurrent layers would take padding that came after a state for tokens.
        if rows[0].states and any(paddings):
            length = most
        for index, (prompt, padding) in enumerate(zip(prompts, paddings, strict=True)):
            missing = prompt[rows[index].tokens : max(0, length - padding)]
            rows[index] = prefixes.runner.advance(rows[index], missing)
        windowed = (one for one in cache.sequences if prefixes.format.first_whole_token(one.hit))
        cache.least_tokens = max((one.padding + one.hit * self._size for one in windowed), default=0)
        prefixes.runner.fill(cache, rows, length)
        cache.record.tokens = [row[:length] for row in batch]
        cache.seal()
        self._client.count_loaded(sum(cache.restored_tokens))
        return cache

    def _save(self, prefixes: Prefixes, batch: list[list[int]], cache: Restored, salt: str | None) -> int:
        counts = []
        for index, sequence in enumerate(cache.sequences):
            shared = _shared_start(batch[index], cache.record.tokens[index])
            tokens = self._without_trailing_padding(shared[sequence.padding :], sequence)
            row = row_of(cache, index).cut(sequence.padding, len(shared))
            counts.append(prefixes.save(tokens, row, sequence, salt))
        return min(counts) * self._size

    def _save_unrecorded(self, sequences: torch.Tensor, cache: DynamicCache, salt: str | None) -> int:
        length = int(cache.get_seq_length())
        if not length:
            return 0
        if sequences.ndim != 2 or not len(sequences) == _batch_size(cache) == 1:
            raise ValueError(_NO_BEAMS)
        with self._client.guard:
            if prefixes := self._follow():
                batch = sequences[:, :length].tolist()
                text = _inputs.text_length(batch, _inputs.placeholders(self._model.config))
                return prefixes.save_unrecorded(batch[0][:text], row_of(cache), salt) * self._size
        return 0

    def _time_prefill(self, cache: Restored) -> None:
        """`generate` waits for the device between two steps."""
        if cache.steps:
            began, computed = cache.steps[0]
            ended = cache.steps[1][0] if len(cache.steps) > 1 else time.monotonic()
            self._client.prefill.record(computed, ended - began)

    def _without_trailing_padding(self, tokens: list[int], sequence: Sequence) -> list[int]:
        """`generate` pads a sequence that ends before the others of its batch."""
        pad = getattr(self._model.generation_config, "pad_token_id", None)
        stops = getattr(self._model.generation_config, "eos_token_id", None)
        fillers = {pad, *(stops if isinstance(stops, list) else [stops])}
        end = len(tokens)
        while end > (sequence.prompt_tokens or end) + 1 and {tokens[end - 1], tokens[end - 2]} <= fillers:
            end -= 1
        return tokens[:end]

    def _follow(self) -> Prefixes | None:
        """Those of the model as it is now, or None if nothing can be cached."""
        fields = self._live.fields() if self._can_copy else None
        if fields is None:
            return None
        prefixes = self._prefixes
        # A model that is moved keeps its identity, but its KV must be loaded to other places.
        if fields != prefixes.fields or self._live.devices != self._devices:
            prefixes = self._prefixes = self._identify(fields, Runner(self._model))
        return prefixes

    def _identify(self, fields: Fields, runner: Runner) -> Prefixes:
        computed_in = next(iter(self._live.autocast().values()), self._model.dtype)
        version = self._settings.weights_version
        self._devices = self._live.devices
        return Prefixes(self._client, self._audits, runner, fields, version, computed_in, self._size)


def _unwrapped(model: torch.nn.Module) -> PreTrainedModel:
    """PEFT puts its layers into the model that it wraps, and the rest reaches that as inputs or hooks."""
    if getattr(model, "_is_prompt_learning", False):
        raise ValueError("PrefixCache cannot serve a PEFT model that puts learned tokens before the prompt")
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"PrefixCache takes a model of transformers, not a {type(model).__name__}")


def _batch_size(cache: DynamicCache) -> int:
    return len(cache.layers[next(iter(row_of(cache).kv))].keys)


def _shared_start(one: list[int], other: list[int]) -> list[int]:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((index for index, (left, right) in pairs if left != right), len(other))]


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
