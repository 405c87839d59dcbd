"""Identifies images, audio and video by the tensors that the model is given, and never by their names.

A client may choose an item's name, and vLLM's own caches go by that. So a name that has stood for two
things, or whose encoder output may be from older weights, keeps a request from being cached.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, options

# Far more than vLLM's own caches can hold.
_MOST_NAMES = 1 << 16


@dataclass
class _Name:
    digest: bytes
    is_ambiguous: bool = False
    is_stale: bool = False


class Item(NamedTuple):
    tokens: range
    digest: bytes
    name: _Name

    def is_sound(self) -> bool:
        """A later request can still make its name ambiguous, so ask before each save."""
        return not self.name.is_ambiguous and not self.name.is_stale


class Media:
    """Any thread may identify."""

    def __init__(self, config: VllmConfig) -> None:
        media, encoders = config.model_config.multimodal_config, config.ec_transfer_config
        # Then only the workers see the tensors, or another engine has encoded them.
        in_shared_memory = media and media.mm_processor_cache_gb and media.mm_processor_cache_type == "shm"
        self._can_see = not in_shared_memory and not (encoders and encoders.is_ec_consumer)
        self._lock = threading.Lock()
        self._names: OrderedDict[str, _Name] = OrderedDict()

    def identify(self, request: Request) -> list[Item] | None:
        """None if the request cannot be cached."""
        if any(not self._can_see or not _has_data(feature) for feature in request.mm_features):
            return None
        items = [self._item(feature) for feature in request.mm_features]
        return items if all(item.is_sound() for item in items) else None

    def set_stale(self, is_stale: bool) -> None:
        """Says whether the encoder's cache may hold what older weights made of the items so far."""
        with self._lock:
            for name in self._names.values():
                name.is_stale = is_stale

    def _item(self, feature: Any) -> Item:
        place = feature.mm_position
        digest = keys.derive(b"", feature.modality, _describe([feature.data.get_data(), place.is_embed]))
        with self._lock:
            name = self._names.setdefault(feature.identifier, _Name(digest))
            name.is_ambiguous |= name.digest != digest
            self._names.move_to_end(feature.identifier)
            if len(self._names) > _MOST_NAMES:
                self._names.popitem(last=False)
        return Item(range(place.offset, place.offset + place.length), digest, name)


def _has_data(feature: Any) -> bool:
    if not feature.data or getattr(feature, "is_metadata_only", False):
        return False
    return all(value is not None for value in feature.data.get_data().values())


def _describe(value: Any) -> keys.Value:
    if isinstance(value, torch.Tensor):
        return checksum.digest(value)
    if isinstance(value, dict):
        return {name: _describe(item) for name, item in value.items()}
    return [_describe(item) for item in value] if isinstance(value, list | tuple) else options.plain(value)
