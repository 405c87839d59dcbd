"""One sequence's share of a cache, and the way between such rows and the caches that a model takes."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.audit import Comparison, find_mismatch

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
# Exact names, since a subclass can keep more than these do.
_HYBRID_LAYERS = {
    "DynamicLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "DummyLayer",
}


@dataclass(frozen=True)
class Row:
    kv: dict[int, list[torch.Tensor]]
    """Each attention layer's keys and values, of shape (1, heads, tokens, size)."""
    states: list[torch.Tensor] = field(default_factory=list)
    """The recurrent layers' states after the last token."""

    @property
    def tokens(self) -> int:
        return int(next(iter(self.kv.values()))[0].shape[2])

    def cut(self, start: int, end: int, states: Sequence[torch.Tensor] = ()) -> "Row":
        return Row({n: [one[:, :, start:end] for one in pair] for n, pair in self.kv.items()}, list(states))

    def blank(self, tokens: int) -> "Row":
        """Zeros, since a place that is masked must still hold a number."""
        kv = {
            layer: [one.new_zeros(*one.shape[:2], tokens, one.shape[3]) for one in pair]
            for layer, pair in self.kv.items()
        }
        return Row(kv, [torch.zeros_like(state) for state in self.states])


class Runner:
    """Runs a model on rows. It refuses a model that cannot go on from a stored prefix."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._blank = _blank_cache(model)
        with evaluating(model):
            self._template = _forward(model, copy.deepcopy(self._blank), [0])
            self.sample = row_of(self._template)
            """The cache of one token."""
            if self.sample.states:
                self._check_continuation()

    def advance(self, row: Row, tokens: Sequence[int]) -> Row:
        """The row after these further tokens. The given one is left as it is."""
        if not tokens:
            return row
        return row_of(_forward(self.model, self.fill(DynamicCache(), [row], row.tokens), tokens))

    def fill(self, cache: DynamicCache, rows: Sequence[Row], length: int) -> DynamicCache:
        """Puts rows into an empty cache, each padded on its left to `length`."""
        vars(cache).update(vars(copy.deepcopy(self._template if length else self._blank)))
        if not length:
            return cache
        for number in self.sample.kv:
            layer = cache.layers[number]
            layer.keys, layer.values = (
                _joined([row.kv[number][i] for row in rows], length) for i in range(2)
            )
        for index, (states, name) in enumerate(_state_places(cache)):
            states[name] = torch.cat([row.states[index] for row in rows])
        for layer in cache.layers:
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(length)
        return cache

    def _check_continuation(self) -> None:
        """Some recurrent layers heed their state only when they are given one token."""
        empty = self.sample.blank(0)
        whole = self.advance(empty, range(1, 9))
        split = self.advance(self.advance(empty, range(1, 7)), range(7, 9))
        pairs = zip(whole.states, split.states, strict=True)
        comparisons = (Comparison("a state", one.flatten(1), other.flatten(1)) for one, other in pairs)
        if find_mismatch(comparisons, self.model.dtype):
            raise ValueError(
                f"PrefixCache cannot serve {self.model.config.model_type}, whose recurrent layers in this "
                "transformers do not go on from a state by several tokens"
            )


def row_of(cache: DynamicCache, index: int = 0) -> Row:
    attention = [(n, one) for n, one in enumerate(cache.layers) if getattr(one, "keys", None) is not None]
    kv = {n: [one.keys[index : index + 1], one.values[index : index + 1]] for n, one in attention}
    return Row(kv, [states[name][index : index + 1] for states, name in _state_places(cache)])


def trial(model: PreTrainedModel) -> str:
    """A checksum of the KV of a few tokens. It leaves the random number generators as they were."""
    devices = {one.device for one in model.parameters() if not one.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    with torch.random.fork_rng(devices, device_type=kind):
        row = row_of(_forward(model, _blank_cache(model), range(1, 9)))
    tensors = [one for pair in row.kv.values() for one in pair] + row.states
    return checksum.of_tensors({str(number): one for number, one in enumerate(tensors)})


@contextlib.contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _forward(model: PreTrainedModel, cache: DynamicCache, tokens: Sequence[int]) -> DynamicCache:
    parameters = inspect.signature(type(model).forward).parameters
    # Later releases of transformers have renamed this argument.
    options: dict[str, Any] = {"cache" if "cache" in parameters else "past_key_values": cache}
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    with torch.no_grad():
        model(torch.tensor([tokens], device=model.device), use_cache=True, **options)
    return cache


def _blank_cache(model: PreTrainedModel) -> DynamicCache:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise ValueError("PrefixCache cannot serve an encoder-decoder model")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("PrefixCache cannot serve a model whose weights are offloaded")
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise ValueError(
            "PrefixCache cannot serve a model whose RoPE changes with the length of the sequence"
        )
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION
    if not others and not getattr(model, "_is_stateful", False):
        # Without a config, no layer drops what has left its sliding window.
        return DynamicCache()
    cache = DynamicCache(config=model.config)
    kinds = {type(layer).__name__ for layer in cache.layers}
    has_attention = any(hasattr(layer, "keys") for layer in cache.layers)
    if not kinds <= _HYBRID_LAYERS or not has_attention or not any("Linear" in kind for kind in kinds):
        raise ValueError(
            f"PrefixCache cannot serve this model's {' or '.join(sorted(others or ['recurrent']))} layers: "
            "it serves recurrent layers only beside full attention"
        )
    return cache


def _state_places(cache: DynamicCache) -> Iterator[tuple[dict[Any, torch.Tensor], Any]]:
    for layer in cache.layers:
        for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
            yield from ((states, name) for name, state in states.items() if state is not None)


def _joined(rows: list[torch.Tensor], length: int) -> torch.Tensor:
    if len(rows) == 1 and rows[0].shape[2] == length:
        return rows[0]
    return torch.cat([torch.nn.functional.pad(row, (0, 0, length - row.shape[2], 0)) for row in rows])
