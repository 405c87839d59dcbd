"""The keys that vLLM's connector made in versions 1 and 2."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._older import Writer, Writers, by_content, files, without_paths
from kvsidecar.engines.vllm._formats import Format, first_format
from kvsidecar.engines.vllm._messages import RankLayout
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import RELEASE

# Version 1 ran on this series alone, and version 2 names every other.
_FIRST_SERIES = "0.33"
# These read the model's own files, and nothing else.
_STOCK_LOADERS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "safetensors"}


@dataclass
class OlderChain:
    """A request's keys under one writer."""

    writer: Writer
    format: Format
    root: bytes
    keys: list[bytes] = field(default_factory=list)

    def extend(self, request: Request, tokens: int) -> None:
        size = self.format.paging.chunk_tokens
        covered = size + self.format.lookahead
        for start in range(len(self.keys) * size, tokens - covered + 1, size):
            parent = self.keys[-1] if self.keys else self.root
            self.keys.append(keys.link(parent, request.all_token_ids[start : start + covered], []))


def chains(writers: Writers, request: Request, tenant: str | None, format: Format) -> list[OlderChain]:
    """With no keys yet. `format` is the engine's own, which version 2 had too."""
    if request.lora_request or request.mm_features or request.prompt_embeds is not None:
        return []
    found = []
    for writer, root in writers.of_request(tenant):
        stored_as = format if writer.version > 1 else first_format(format.paging)
        found.append(
            OlderChain(writer, stored_as, stored_as.root(keys.derive(root, None, request.cache_salt)))
        )
    return found


def writers(
    client: EngineClient,
    config: VllmConfig,
    settings: Settings,
    paging: Paging,
    ranks: Mapping[tuple[int, int], RankLayout],
    nodes: Sequence[Node],
) -> Writers:
    unweighted = _without_weights(config, paging, ranks, nodes)
    described = _stable(without_paths(config.model_config.hf_config.to_dict()))
    draft = config.speculative_config
    has_own_draft = draft and draft.model and draft.draft_model_config is not config.model_config
    model = config.model_config
    source = model.model_weights or model.model
    commit = getattr(model.revision, "resolved", None) or getattr(model.hf_config, "_commit_hash", None)

    def identify() -> dict[int, keys.Identity]:
        if config.load_config.load_format not in _STOCK_LOADERS:
            return {}
        # An engine's id is the time at which its configuration was made, in nanoseconds.
        own = files.of_loaded_model(source, commit, int(config.instance_id) / 1e9, settings)
        if own is None or own.content is None:
            return {}
        drafts = has_own_draft and (
            files.of_model(draft.model, draft.revision, settings).content or draft.model
        )
        first = dataclasses.replace(unweighted, revision=str(settings.weights_version or own.older))
        second = by_content(
            first,
            own.content,
            config=described,
            draft=draft and [draft.method, drafts or None],
            weights_version=settings.weights_version,
        )
        has_first = RELEASE.series == _FIRST_SERIES and not paging.has_states and len(nodes) == 1
        return {1: first, 2: second} if has_first else {2: second}

    return Writers(client, identify)


def _without_weights(
    config: VllmConfig, paging: Paging, ranks: Mapping[tuple[int, int], RankLayout], nodes: Sequence[Node]
) -> keys.Identity:
    model = config.model_config
    draft = config.speculative_config
    described = model.hf_config.to_dict()
    described = _stable({name: described[name] for name in described.keys() - {"transformers_version"}})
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
            **({"vllm": RELEASE.series} if RELEASE.series != _FIRST_SERIES else {}),
            **({"nodes": [node.ranks for node in nodes]} if len(nodes) > 1 else {}),
            "config": described,
            "quantization": [model.quantization, _stable(model.quantization_config)],
            "blocks": [paging.block_tokens, paging.shared_by],
            "max_model_len": model.max_model_len if length_matters else None,
            "sliding_window": not model.disable_sliding_window,
            "dummy_seed": None,
            "draft": draft and [draft.method, draft.model],
            "media": model.multimodal_config and _stable(model.multimodal_config.mm_processor_kwargs),
        },
    )


def _stable(value: object) -> str:
    return json.dumps(
        value, sort_keys=True, default=lambda item: getattr(item, "__dict__", None) or str(item)
    )
