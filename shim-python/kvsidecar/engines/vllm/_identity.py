"""All that decides the KV of a vLLM request, as keys."""

import dataclasses
import hashlib
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import background, weights
from kvsidecar.engines._layer.namespace import Identities, by_content, without_paths
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.vllm._messages import RankLayout
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import HAS_FIRST_FORMAT, KEY_FIELDS

logger = logging.getLogger("kvsidecar")

# By the id of the engine's configuration.
_being_read: dict[str, Future[weights.Fingerprints]] = {}


def _stable(value: object) -> str:
    return json.dumps(
        value, sort_keys=True, default=lambda item: getattr(item, "__dict__", None) or str(item)
    )


def hash_early(config: VllmConfig, settings: Settings) -> None:
    """Starts to read the weights' files, for `engine_identities` to take up later in the same process."""
    if config.instance_id not in _being_read:
        model = config.model_config
        _being_read[config.instance_id] = weights.of_model(
            model.model_weights or model.model, model.revision, settings
        )


def engine_identities(
    config: VllmConfig,
    settings: Settings,
    paging: Paging,
    ranks: Mapping[tuple[int, int], RankLayout],
    nodes: Sequence[Node],
) -> Future[Identities]:
    hash_early(config, settings)
    own = _being_read.pop(config.instance_id)
    draft = config.speculative_config
    has_own_draft = draft and draft.model and draft.draft_model_config is not config.model_config
    drafts = weights.of_model(draft.model, draft.revision, settings) if has_own_draft else None
    unweighted = _without_weights(config, paging, ranks, nodes)
    described = _stable(without_paths(config.model_config.hf_config.to_dict()))

    def identify() -> Identities:
        content, fingerprint = own.result()
        older = dataclasses.replace(unweighted, revision=str(settings.weights_version or fingerprint))
        current, _ = by_content(
            older,
            content,
            config=described,
            draft=draft and [draft.method, drafts and (drafts.result().content or draft.model)],
            weights_version=settings.weights_version,
        )
        # Even if the two are equal, the older chunks may be of another format.
        has_older_keys = HAS_FIRST_FORMAT and not paging.has_states and len(nodes) == 1
        return Identities(current, older if has_older_keys else None)

    return background.start(identify)


def _without_weights(
    config: VllmConfig, paging: Paging, ranks: Mapping[tuple[int, int], RankLayout], nodes: Sequence[Node]
) -> keys.Identity:
    model = config.model_config
    draft = config.speculative_config
    described = model.hf_config.to_dict()
    described = _stable({name: described[name] for name in described.keys() - {"transformers_version"}})
    # These two kinds of RoPE are scaled by the length that the engine is started with.
    length_matters = '"longrope"' in described or '"dynamic"' in described
    return keys.Identity(
        model=model.model,
        revision=None,
        dtype=f"{model.dtype}/{config.cache_config.cache_dtype}",
        layout=[[*rank, ranks[rank].layout, ranks[rank].backends] for rank in sorted(ranks)],
        chunk_tokens=paging.chunk_tokens,
        split=[config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size],
        extra={
            "engine": "vllm",
            **KEY_FIELDS,
            **({"nodes": [node.ranks for node in nodes]} if len(nodes) > 1 else {}),
            "config": described,
            "quantization": [model.quantization, _stable(model.quantization_config)],
            "blocks": [paging.block_tokens, paging.shared_by],
            "max_model_len": model.max_model_len if length_matters else None,
            "sliding_window": not model.disable_sliding_window,
            "dummy_seed": model.seed if config.load_config.load_format == "dummy" else None,
            "draft": draft and [draft.method, draft.model],
            "media": model.multimodal_config and _stable(model.multimodal_config.mm_processor_kwargs),
        },
    )


def states(paging: Paging) -> keys.Value:
    """What the bytes of the recurrent states are, which their tensors do not tell."""
    specs = [spec for group in paging.groups if group.is_state for spec in group.specs.values()]
    return [get_conv_state_layout(), [[spec.shapes, list(map(str, spec.dtypes))] for spec in specs]]


def media_is_hashed(config: VllmConfig) -> bool:
    """With both of its caches off, vLLM numbers images instead, and the numbers repeat after a restart."""
    media = config.model_config.multimodal_config
    return bool(media is None or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching)


def _digest(tensor: torch.Tensor) -> keys.Value:
    return [str(tensor.dtype), hashlib.sha256(weights.tensor_bytes(tensor)).digest()]


def chunk_key(parent: bytes, request: Request, start: int, end: int) -> bytes:
    extra: list[keys.Value] = []
    for item in request.mm_features:
        place = item.mm_position
        if place.offset < end and start < place.offset + place.length:
            extra.append([item.modality, item.identifier, place.offset - start, place.length])
    if request.prompt_embeds is not None and start < len(request.prompt_embeds):
        mixed = request.prompt_is_token_ids
        extra.append([_digest(request.prompt_embeds[start:end]), mixed and mixed[start:end]])
    return keys.link(parent, request.all_token_ids[start:end], extra)


class Adapters:
    """Fingerprints of LoRA adapters, taken when each is first used."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, str | None]] = {}
        self._stamps: dict[tuple[str, str], set[bytes]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def fingerprint(self, adapter: LoRARequest) -> str | None:
        """None if we cannot tell which weights the engine has for it."""
        with self._locks.setdefault(adapter.lora_int_id, threading.Lock()):
            return self._fingerprint(adapter)

    def _fingerprint(self, adapter: LoRARequest) -> str | None:
        path = get_adapter_absolute_path(adapter.lora_path)
        stamp = keys.encode([path, weights.change_stamp(path)])
        self._stamps.setdefault((adapter.lora_name, adapter.lora_path), set()).add(stamp)
        if adapter.lora_int_id not in self._by_id:
            self._by_id[adapter.lora_int_id] = stamp, weights.of_adapter(path)
        first_stamp, fingerprint = self._by_id[adapter.lora_int_id]
        if stamp != first_stamp and fingerprint is not None:
            # Each worker has the old weights or the new, depending on when it last loaded them.
            logger.warning(
                "the adapter %r changed while loaded: unload and load it to cache it", adapter.lora_name
            )
            self._by_id[adapter.lora_int_id] = stamp, None
            return None
        return fingerprint

    def was_replaced(self, adapter: LoRARequest) -> bool:
        """vLLM's own prefix cache goes by name and path, so it may then hold the KV of other weights."""
        return len(self._stamps.get((adapter.lora_name, adapter.lora_path), ())) > 1
