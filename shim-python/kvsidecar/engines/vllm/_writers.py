"""Whose chunks a vLLM may read beside its own: those under older keys, and those of its family."""

from collections.abc import Mapping, Sequence
from functools import partial

from vllm import envs
from vllm.config import VllmConfig

from kvsidecar import keys
from kvsidecar.engines._layer import family, options
from kvsidecar.engines._layer.checkpoint import Load
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.family import Family, Member
from kvsidecar.engines._layer.files import LoadedFiles
from kvsidecar.engines._layer.layouts import Layout
from kvsidecar.engines._layer.namespace import LINK_TOKENS, Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import vllm as older_keys
from kvsidecar.engines.vllm import _harmless
from kvsidecar.engines.vllm._formats import Format
from kvsidecar.engines.vllm._messages import RankLayout
from kvsidecar.engines.vllm._sidecars import Sidecars

# These read the model's own files, and nothing else.
_STOCK_LOADERS = {"auto", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "safetensors"}


def find(
    client: EngineClient,
    config: VllmConfig,
    settings: Settings,
    namespace: Namespace,
    format: Format,
    ranks: Sequence[RankLayout],
    sidecars: Sidecars,
) -> tuple[Writers, Family]:
    """Call it as the engine starts. Nothing waits for the model's files to be read."""
    loaded = LoadedFiles(_load(config), settings, partial(family.has_equal, client, lambda: namespace))
    # A writer must be proved, which is a comparison like an audit's.
    if settings.older_keys and can_compare(format, ranks):
        older = older_keys.finder(config, settings, format.paging, ranks, sidecars.nodes, loaded)
        writers = Writers(client, older)
    else:
        writers = Writers(client)

    def describe() -> Member:
        family.check_setting(settings, envs.VLLM_BATCH_INVARIANT)
        kinds = ranks[0].kinds
        if isinstance(kinds, str):
            raise Unseen(kinds)
        if sidecars.nodes != [sidecars.own]:
            raise Unseen("its processes have several sidecars")
        if any(rank.kinds != kinds for rank in ranks) or not can_compare(format, ranks):
            raise Unseen("its ranks cannot all compare their KV with another's")
        fields = namespace.identity.extra
        name = f"{fields['engine']!s} on {len(ranks)} rank(s)"
        layout = Layout(kinds, (format.label.hex(),), format.paging.chunk_tokens, LINK_TOKENS)
        has_windows = any(group.window for group in format.paging.groups)
        return Member(name, traits(config, fields, settings, has_windows), layout)

    return writers, Family(client, lambda: namespace, writers, describe, loaded)


def can_compare(format: Format, ranks: Sequence[RankLayout]) -> bool:
    is_exact = not any(group.is_replayed for group in format.paging.groups)
    return is_exact and any(rank.can_audit for rank in ranks)


def traits(
    config: VllmConfig, fields: Mapping[str, keys.Value], settings: Settings, has_windows: bool
) -> dict[str, keys.Value]:
    """`fields` are those of the exact identity."""
    model = config.model_config
    found = dict(fields) | options.of_values(
        {
            "dtype": str(model.dtype),
            "overrides": model.hf_overrides,
            "weights_version": settings.weights_version,
            "hf_config_path": model.hf_config_path and f"{model.hf_config_path}/config.json",
            "config_format": None if model.config_format == "auto" else model.config_format,
            # Engines differ in where a window ends, which a proof on a short prompt would not show.
            "sliding windows": "as in vLLM" if has_windows else None,
        }
    )
    if str(found.get("parallel_config.worker_cls")).startswith("vllm."):
        del found["parallel_config.worker_cls"]
    if getattr(model.hf_config, "quantization_config", None):
        found.pop("model_config.quantization", None)
    return options.traits(found, _harmless.LAYOUT)


def _load(config: VllmConfig) -> Load | None:
    model, loader = config.model_config, config.load_config
    if loader.load_format not in _STOCK_LOADERS:
        return None
    revision = getattr(model.revision, "resolved", None) or model.revision
    # An engine's id is the time at which its configuration was made, in nanoseconds.
    began = int(config.instance_id) / 1e9
    return Load(model.model_weights or model.model, revision, began, loader.load_format, loader.download_dir)
