"""The keys that SGLang's connectors made in versions 1 and 2."""

from collections.abc import Callable, Sequence
from typing import Any

import sglang
from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs

from kvsidecar import keys
from kvsidecar.engines._layer.files import Fingerprints
from kvsidecar.engines._layer.release import has
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._older import OlderWriter, by_content, files, of_versions

_OPTIONS = (
    "context_length",
    "dllm_algorithm",
    "dtype",
    "enable_decoder_swa_bounded_replay",
    "enable_deepseek_v4_fp4_indexer",
    "enable_deterministic_inference",
    "enable_encoder_swa_bounded_replay",
    "enable_int8_mamba_checkpoint",
    "json_model_override_args",
    "kv_cache_dtype",
    "load_format",
    "mamba_ssm_dtype",
    "model_impl",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "rl_quant_profile",
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
    "weight_version",
)
# Version 1 ran on no SGLang that has these.
_LATER_OPTIONS = (
    "cp_kv_layout",
    "enable_dsa_fp4_indexer",
    "enable_flashindexer",
    "enable_fp4_indexer",
    "enable_hi_engram",
    "engram_config",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "speculative_dflash_draft_kv_ring",
    "training_free_loop",
)


def page_keys(root: bytes, pool_format: bytes, hashes: Sequence[str]) -> list[bytes]:
    """`root` is a writer's. `pool_format` is the encoding of the pool's name, layout and split."""
    root = keys.derive(root, pool_format)
    return keys.derive_for_each(root, list(map(str.encode, hashes)), as_text=True)


def finder(settings: Settings, loaded: Callable[[], Fingerprints | None]) -> Callable[[], list[OlderWriter]]:
    """Call it while the engine starts, since an update of the weights changes its options."""
    later = [name for name in _LATER_OPTIONS if has(ServerArgs, name)]
    extra: dict[str, keys.Value] = {name: _option(name) for name in _OPTIONS}
    extra |= {name: repr(_option(name)) for name in later}
    extra["sglang"] = sglang.__version__
    extra["attention"] = runtime_context.attention_backends()
    extra["weights_version"] = settings.weights_version
    path = _option("model_path")
    model = runtime_context.process_model_config()
    page_tokens = _option("page_size")
    adapters = {adapter.lora_id: adapter.lora_path for adapter in _option("lora_paths") or ()}
    scales = _option("quantization_param_path")
    draft_path = _option("speculative_draft_model_path")
    draft_revision = _option("speculative_draft_model_revision")

    def identify() -> dict[int, keys.Identity]:
        own = files.of_loaded_model(loaded(), settings)
        if own is None or own.content is None:
            return {}
        extra["adapters"] = {name: files.of_addition(source) for name, source in adapters.items()}
        if scales:
            extra["scales"] = files.of_addition(scales)
        replaced: dict[str, keys.Value] = {}
        if draft_path:
            draft = files.of_model(draft_path, draft_revision, settings)
            extra["draft"] = [draft_path, draft.older]
            replaced["draft"] = draft.content or extra["draft"]
        first = keys.Identity(path, own.older, str(model.dtype), None, page_tokens, extra=extra)
        second = by_content(first, own.content, **replaced)
        return {2: second} if later else {1: first, 2: second}

    return lambda: of_versions(identify())


def _option(name: str) -> Any:
    return runtime_context.get_context().config_leaf(name)
