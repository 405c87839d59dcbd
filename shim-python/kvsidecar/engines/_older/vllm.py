"""The keys that vLLM's connector made in versions 1 and 2."""

import dataclasses
import json
from collections.abc import Callable, Sequence

from vllm.config import VllmConfig

from kvsidecar import keys
from kvsidecar.engines._layer.client import Track
from kvsidecar.engines._layer.files import Fingerprints
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._older import OlderWriter, by_content, files, of_versions, without_paths
from kvsidecar.engines.vllm._formats import Format, first_format
from kvsidecar.engines.vllm._messages import RankLayout
from kvsidecar.engines.vllm._nodes import Node
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import RELEASE

# Version 1 ran on this series alone, and version 2 names every other.
_FIRST_SERIES = "0.33"


class OlderChain:
    """A request's keys under one writer. `format` is the engine's own, which version 2 had too."""

    def __init__(self, writer: OlderWriter, root: bytes, salt: str | None, format: Format) -> None:
        self.writer = writer
        self.format = format if writer.version > 1 else first_format(format.paging)
        self.chunk_tokens = format.paging.chunk_tokens
        self.root = keys.derive(root, None, salt)
        if self.format != first_format(format.paging):
            self.root = keys.derive(self.root, *self.format.description)
        self.keys: list[bytes] = []

    def extend(self, tokens: Sequence[int], count: int) -> None:
        size = self.chunk_tokens
        covered = size + self.format.lookahead
        starts = range(len(self.keys) * size, count - covered + 1, size)
        self.keys += keys.links(self.keys[-1] if self.keys else self.root, tokens, starts, covered, [])

    def track(self, tokens: range) -> Track:
        return self.format.track(self.keys, tokens.stop)

    def all_keys(self) -> list[bytes]:
        return self.format.all_keys(self.keys)


def finder(
    config: VllmConfig,
    settings: Settings,
    paging: Paging,
    ranks: Sequence[RankLayout],
    nodes: Sequence[Node],
    loaded: Callable[[], Fingerprints | None],
) -> Callable[[], list[OlderWriter]]:
    """It reads the engine now, and the files when its result is called."""
    unweighted = _without_weights(config, paging, ranks, nodes)
    described = _stable(without_paths(config.model_config.hf_config.to_dict()))
    draft = config.speculative_config
    has_own_draft = draft and draft.model and draft.draft_model_config is not config.model_config

    def identify() -> dict[int, keys.Identity]:
        own = files.of_loaded_model(loaded(), settings)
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

    return lambda: of_versions(identify())


def _without_weights(
    config: VllmConfig, paging: Paging, ranks: Sequence[RankLayout], nodes: Sequence[Node]
) -> keys.Identity:
    model = config.model_config
    draft = config.speculative_config
    described = model.hf_config.to_dict()
    described = _stable({name: described[name] for name in described.keys() - {"transformers_version"}})
    width = config.parallel_config.tensor_parallel_size
    length_matters = '"longrope"' in described or '"dynamic"' in described
    return keys.Identity(
        model=model.model,
        revision=None,
        dtype=f"{model.dtype}/{config.cache_config.cache_dtype}",
        layout=[[*divmod(at, width), rank.layout, rank.backends] for at, rank in enumerate(ranks)],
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
