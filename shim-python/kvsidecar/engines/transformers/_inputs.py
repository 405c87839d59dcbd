"""Says whether a call's inputs are plain: tokens at their default positions, after the padding alone."""

import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig

from kvsidecar.engines._layer.options import Harmless

Inputs = Mapping[str, Any]

_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]
_CHECKED = {"input_ids", "attention_mask", "position_ids", "cache_position"}
_HARMLESS = Harmless(
    """cache past_key_values use_cache labels logits_to_keep return_dict
    output_attentions output_hidden_states output_router_logits"""
)
# These change nothing before the first placeholder.
_MEDIA = Harmless(
    """pixel_values* pixel_attention_mask image_sizes* image_grid_thw video_grid_thw second_per_grid_ts
    input_features input_features_mask feature_attention_mask mm_token_type_ids mm_encoder_outputs"""
)
_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


def placeholders(config: PreTrainedConfig) -> set[int]:
    """The tokens that stand for an image, a video or a sound, and do not say for which."""
    return {token for name in _PLACEHOLDERS if isinstance(token := getattr(config, name, None), int)}


def text_length(rows: Sequence[Sequence[int]], placeholders: set[int]) -> int:
    """How many leading columns of a batch have no placeholder."""
    found = (row.index(token) for row in rows for token in placeholders if token in row)
    return min(found, default=len(rows[0]))


def of_forward(module: torch.nn.Module, arguments: Sequence[Any], named: Inputs) -> Inputs:
    names = list(inspect.signature(type(module).forward).parameters)[1:] if arguments else []
    inputs = {**dict(zip(names, arguments, strict=False)), **named}
    return {name: value for name, value in inputs.items() if not _is_absent(value)}


def of_generate(cache: object) -> Inputs | None:
    """The inputs of the `generate` that is running with this cache, for the whole prompt.

    It gives the model only what follows the cache's tokens, so the rest can be seen nowhere but in its frame.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        named = frame.f_locals.get("model_kwargs", {}) if frame.f_code is _GENERATE else {}
        if any(value is cache for value in named.values()):
            return {**named, "input_ids": frame.f_locals.get("input_ids")}
    return None


def find_unknown(inputs: Inputs, has_media: bool) -> str | None:
    """Names an input that is not known to leave the KV of text alone."""
    unknown = {name for name in inputs.keys() - _CHECKED if name not in _HARMLESS}
    if has_media:
        unknown = {name for name in unknown if name not in _MEDIA}
    if "mm_token_type_ids" in unknown and not inputs["mm_token_type_ids"].any():
        unknown.remove("mm_token_type_ids")
    return min(unknown, default=None if "input_ids" in inputs else "no input_ids")


def has_plain_mask(inputs: Inputs, paddings: Sequence[int], total: int, end: int) -> bool:
    """Whether the mask of `total` columns hides the padding and nothing else, up to `end`."""
    mask = inputs.get("attention_mask")
    if mask is None:
        return not any(paddings)
    if not isinstance(mask, torch.Tensor) or mask.shape != (len(paddings), total):
        return False
    return bool((mask[:, :end] == (_positions(paddings, range(end), mask.device) >= 0)).all())


def has_plain_positions(inputs: Inputs, paddings: Sequence[int], columns: range) -> bool:
    """The inputs start at the first of these columns, and may go on past the last."""
    places = inputs.get("cache_position")
    if places is not None and places[: len(columns)].tolist() != list(columns):
        return False
    given = inputs.get("position_ids")
    if given is None:
        return not any(paddings)
    if given.shape[-1] < len(columns):
        return False
    expected = _positions(paddings, columns, given.device)
    return bool(((given[..., : len(columns)] == expected) | (expected < 0)).all())


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _positions(paddings: Sequence[int], columns: range, device: torch.device) -> torch.Tensor:
    """They are negative in the padding."""
    starts = torch.tensor(paddings, device=device)
    return torch.arange(columns.start, columns.stop, device=device) - starts[:, None]
