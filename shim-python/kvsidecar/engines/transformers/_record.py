"""The cache that `restore` gives, which knows what each forward pass has computed into it."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from kvsidecar.engines.transformers import _inputs
from kvsidecar.engines.transformers._identity import Fields, LiveModel, stamp
from kvsidecar.engines.transformers._inputs import Inputs

_OTHER_MODEL = "another model, or one whose weights, adapters, hooks or mode have changed"


@dataclass
class Sequence:
    """What `save` must know of how a sequence was restored. Prefixes are counted in chunks."""

    padding: int = 0
    prompt_tokens: int | None = None
    hit: int = 0
    ends: list[int] = field(default_factory=list)
    """Where later prompts are likely to go on: where this one left a stored chain, and where it ends."""
    states: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    """The recurrent states at these ends, and at the hit."""


class Record:
    """The leading tokens of a batch whose KV is what a plain call computes under one identity."""

    def __init__(
        self, fields: Fields, batch: list[list[int]], paddings: list[int], placeholders: set[int]
    ) -> None:
        self._fields = fields
        self.tokens: list[list[int]] = [[] for _ in batch]
        """With their padding. They end before the first placeholder."""
        self.is_plain = True
        self._paddings = paddings
        self._placeholders = placeholders
        self._has_media = _inputs.text_length(batch, placeholders) < len(batch[0])
        self._glance: object = None

    def add(self, model: LiveModel | None, inputs: Inputs, start: int) -> None:
        """Takes a forward pass that follows `start` columns."""
        self.is_plain = self.is_plain and self._is_same(model, inputs)
        self._add(inputs, start)

    def add_first(self, model: LiveModel | None, inputs: Inputs, whole: Inputs | None, start: int) -> None:
        """Takes the first pass after a restored prefix, or raises if that is not what the call computes."""
        if conflict := self._find_conflict(model, inputs, whole):
            raise _refusal(conflict)
        self._add(inputs, start)

    def crop(self, length: int) -> None:
        self.tokens = [row[:length] for row in self.tokens]

    def _add(self, inputs: Inputs, start: int) -> None:
        """What follows a placeholder is of no account."""
        if self.is_plain and start == len(self.tokens[0]):
            self.is_plain = self._add_tokens(inputs, start)

    def _find_conflict(self, model: LiveModel | None, inputs: Inputs, whole: Inputs | None) -> str | None:
        """Names what would make a call compute other KV for the restored tokens.

        `inputs` are those of its first forward pass, and `whole` those of its `generate`.
        """
        if unknown := _inputs.find_unknown(inputs, self._has_media):
            return unknown
        if not self._is_same(model, inputs):
            return _OTHER_MODEL
        start = len(self.tokens[0])
        rows, count = inputs["input_ids"].shape
        # For beams, each sequence stands several times in a row.
        sources = [row * len(self.tokens) // rows for row in range(rows)]
        paddings = [self._paddings[source] for source in sources]
        if not _inputs.has_plain_mask(inputs, paddings, start + count, start):
            return "another attention_mask than restore had"
        # `generate` also takes a prompt without the tokens that are in the cache.
        if whole is None or not _has_prefix(whole, start):
            text = _inputs.text_length(inputs["input_ids"].tolist(), self._placeholders)
            is_default = _inputs.has_plain_positions(inputs, paddings, range(start, start + text))
            return None if is_default else "position_ids of its own"
        if whole["input_ids"][:, :start].tolist() != [self.tokens[source] for source in sources]:
            return "other tokens than restore had"
        if not _inputs.has_plain_positions(whole, paddings, range(start)):
            return "position_ids of its own"
        return None

    def _add_tokens(self, inputs: Inputs, start: int) -> bool:
        if _inputs.find_unknown(inputs, self._has_media):
            return False
        if inputs["input_ids"].shape[:-1] != (len(self.tokens),):
            return False
        rows = inputs["input_ids"].tolist()
        text = _inputs.text_length(rows, self._placeholders)
        if not _inputs.has_plain_mask(inputs, self._paddings, start + len(rows[0]), start + text):
            return False
        if not _inputs.has_plain_positions(inputs, self._paddings, range(start, start + text)):
            return False
        for known, row in zip(self.tokens, rows, strict=True):
            known += row[:text]
        return True

    def _is_same(self, model: LiveModel | None, inputs: Inputs) -> bool:
        """A generated token gets only a glance at the model, since `save` looks at all of it again."""
        if model is None or "input_ids" not in inputs:
            return False
        if inputs["input_ids"].shape[-1] == 1 and model.glance() == self._glance:
            return True
        try:
            is_same = model.fields() == self._fields
        except Exception:
            # It could be read when the cache was restored, so it has changed.
            is_same = False
        self._glance = model.glance() if is_same else None
        return is_same


class Restored(DynamicCache):
    record: Record
    salt: str | None
    root: bytes
    """That of the identity and the tenant that it was restored for."""
    sequences: list[Sequence]
    restored_tokens: list[int]
    least_tokens = 0
    """A shorter cache would need more of a window than was restored."""
    steps: tuple[tuple[float, int], ...] = ()
    """When the first two forward passes began, and how many tokens each had."""
    _is_unused = True
    _running: tuple[int, int] | None = None
    """The module whose forward pass is under way, and the length that the cache should have after it."""
    _sealed: tuple[list[torch.Tensor], object] = ([], [])

    def begin_pass(self, module: torch.nn.Module, model: LiveModel | None, inputs: Inputs) -> None:
        """The outermost module's pass counts, since it has the caller's inputs."""
        if self._running and self._running[0] != id(module):
            return
        start = int(self.get_seq_length())
        self.check_seal()
        if self._is_unused and start:
            self.record.add_first(model, inputs, _inputs.of_generate(self), start)
        else:
            self.record.add(model, inputs, start)
        self._is_unused = False
        shape = inputs["input_ids"].shape if "input_ids" in inputs else torch.Size([0])
        self._running = (id(module), start + shape[-1])
        # The pass replaces these tensors, which would double the cache's memory if they were kept.
        self._sealed = ([], None)
        if len(self.steps) < 2:
            self.steps += ((time.monotonic(), shape.numel()),)

    def end_pass(self, module: torch.nn.Module) -> None:
        if self._running and self._running[0] == id(module):
            self.record.is_plain &= self._running[1] == int(self.get_seq_length())
            self._running = None
            self.seal()

    def seal(self) -> None:
        """Notes its tensors. It holds them, so that no other can come to have the same id."""
        tensors = self._tensors()
        self._sealed = (tensors, list(map(stamp, tensors)))

    def check_seal(self) -> None:
        """Nothing is saved of a cache that was edited, or whose last pass has failed."""
        self.record.is_plain &= list(map(stamp, self._tensors())) == self._sealed[1]

    def update(self, *arguments: Any, **named: Any) -> Any:
        # No hook has announced this pass, so it is that of a model that has none.
        if self._running is None:
            if self._is_unused and self.get_seq_length():
                raise _refusal(_OTHER_MODEL)
            self._is_unused = False
            self.record.is_plain = False
        return super().update(*arguments, **named)

    def crop(self, tokens: int) -> None:
        left = self.get_seq_length() + tokens if tokens <= 0 else tokens
        if left < self.least_tokens:
            raise ValueError(f"this cache has its sliding windows only from {self.least_tokens} tokens on")
        self.check_seal()
        super().crop(tokens)
        self.record.crop(int(self.get_seq_length()))
        self.seal()
        for sequence in self.sequences:
            sequence.states.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.check_seal()
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.seal()

    def _tensors(self) -> list[torch.Tensor]:
        found = (getattr(layer, name, None) for layer in self.layers for name in ("keys", "values"))
        return [one for one in found if one is not None]


def _has_prefix(whole: Inputs, start: int) -> bool:
    tokens, mask = whole["input_ids"], whole.get("attention_mask")
    if tokens is None or tokens.shape[1] <= start:
        return False
    return mask is None or bool(mask.shape == tokens.shape)


def _refusal(conflict: str) -> ValueError:
    return ValueError(
        f"this cache holds a prefix that the call would compute otherwise, since the call has {conflict}: "
        "restore again for the model and the prompt as they are now, or make the call without this cache"
    )
