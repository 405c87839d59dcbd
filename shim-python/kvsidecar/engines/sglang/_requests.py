"""Puts into a request's page hashes what decides its KV, where SGLang leaves that out.

It does so through the request's extra key, from which SGLang's own cache and its page hashes both start. The
hashes of plain text stay as they are.
"""

import logging
import secrets
import weakref
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, options
from kvsidecar.engines._layer.requests import storable_tokens
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines.sglang import _release
from kvsidecar.engines.sglang._prompts import Prompts

logger = logging.getLogger("kvsidecar")

_MARK = "|kvsidecar:"
# These say where an adapter came from.
_PROVENANCE = {"base_model_name_or_path", "peft_version", "revision"}


class Requests:
    """Only the scheduler's thread may call it, except for `has_waiting_media` and the prompts' `find`."""

    def __init__(self, scheduler: Any, page_tokens: int) -> None:
        self._scheduler = scheduler
        self.prompts = Prompts(page_tokens)
        self._adapters: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._with_media: list[weakref.ref[Any]] = []

    def admit(self, request: Any, calls: int) -> None:
        """Call it before SGLang looks for a request in any cache. `calls` may have changed the weights."""
        if vars(request).get("_kvsidecar_is_admitted"):
            return
        request._kvsidecar_is_admitted = True
        own_key = request.extra_key or ""
        try:
            extra = self._extra(request, calls)
        except Exception as error:
            logger.debug("a request is not cached: %r", error)
            extra = {"private": secrets.token_hex(16)}
        if "private" in extra or storable_tokens(None, request.kv_hints) == 0:
            request.skip_radix_cache_insert = True
        # A request that sends the mark itself must not pass for another.
        if extra or _MARK in own_key:
            # An adapter's id is random, or else follows from its name and path.
            own_key = own_key.removesuffix(request.lora_id or "")
            request.extra_key = own_key + _MARK + keys.derive(b"", extra).hex()
        if request.extra_key is None and request.multimodal_inputs is None:
            self.prompts.admit(request)
        if "adapter" in extra:
            name = self._manager().lora_refs[request.lora_id].lora_name
            _release.name_adapter_in_events(self._scheduler, request, name)

    def take_adapters(self) -> None:
        """The time goes to an adapter's load, and not to its first request."""
        manager = self._manager()
        for adapter in manager.loras.values() if manager else ():
            self._adapter(adapter)

    def has_waiting_media(self) -> bool:
        """Whether a lookup may be for media, which its hashes do not show."""
        return any(map(_is_waiting, self._with_media))

    def _extra(self, request: Any, calls: int) -> dict[str, keys.Value]:
        if request.input_embeds is not None or request.positional_embed_overrides is not None:
            raise Unseen("it has embeddings in the place of tokens")
        extra: dict[str, keys.Value] = {}
        if request.lora_id is not None:
            extra["adapter"] = self._adapter(self._manager().loras[request.lora_id])
        if request.token_type_ids is not None:
            extra["token types"] = options.plain(request.token_type_ids)
        if request.multi_item_delimiter_indices is not None:
            extra["items"] = options.plain(request.multi_item_delimiter_indices)
        if request.multimodal_inputs is not None:
            self._with_media = [*filter(_is_waiting, self._with_media), weakref.ref(request)]
            if not _release.hashes_cover_media(request):
                extra["media"] = [_identify(item, calls) for item in request.multimodal_inputs.mm_items]
        return extra

    def _manager(self) -> Any:
        return self._scheduler.tp_worker.model_runner.lora_manager

    def _adapter(self, adapter: Any) -> str:
        if adapter not in self._adapters:
            self._adapters[adapter] = _checksum_of_adapter(adapter)
        return self._adapters[adapter]


def _is_waiting(reference: "weakref.ref[Any]") -> bool:
    request = reference()
    return request is not None and not request.finished()


def _checksum_of_adapter(adapter: Any) -> str:
    """Every rank keeps the whole adapter in host memory, and fills its device's slots from there."""
    tensors = {f"added.{name}": tensor for name, tensor in adapter.added_tokens_embeddings.items()}
    tensors |= adapter.embedding_layers
    for layer in adapter.layers:
        tensors |= layer.weights
    config = {name: value for name, value in adapter.config.hf_config.items() if name not in _PROVENANCE}
    # PEFT writes these from a set, in any order.
    if isinstance(config["target_modules"], list):
        config["target_modules"] = sorted(config["target_modules"])
    settings = options.plain([config, adapter.config.added_tokens_config, adapter.scaling])
    return keys.derive(b"", settings, checksum.of_tensors(dict(sorted(tensors.items())))).hex()


def _identify(item: Any, calls: int) -> bytes:
    """A digest of an image, a video or a sound, as it has been processed."""
    if item.feature is None and item.precomputed_embeddings is None:
        raise Unseen("its media are in another process")
    parts = [item.modality, item.offsets, item.feature, item.precomputed_embeddings, item.model_specific_data]
    digest = keys.derive(b"", _contents(parts))
    # SGLang keeps the encoder's output by this number, which a client can choose, and through a flush.
    item.hash = int.from_bytes(keys.derive(digest, calls)[:8], "big")
    return digest


def _contents(value: Any) -> keys.Value:
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return checksum.digest(torch.as_tensor(value))
    if isinstance(value, Mapping):
        return {str(name): _contents(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_contents(item) for item in value]
    return options.plain(value, depth=1)
