"""What, in SGLang's configuration, decides the KV of a token.

SGLang's page hashes cover the tokens, the images, the cache salt, the extra key and the adapter's id. They
say nothing of the model.
"""

import os
import secrets
from concurrent.futures import Future
from typing import Any

from sglang.srt import runtime_context

from kvsidecar import keys
from kvsidecar.engines._layer import background, weights
from kvsidecar.engines._layer.namespace import Identities, by_content
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.sglang._release import RELEASE, later_options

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


def this_launch() -> str:
    """Shared by the ranks that were launched together, and by no other engine."""
    return os.environ.setdefault("SGLANG_RUN_ID", secrets.token_hex(16))


def option(name: str) -> Any:
    return runtime_context.get_context().config_leaf(name)


def of_engine(settings: Settings) -> Future[Identities]:
    """The layout and the split are left out, since they differ from one of its pools to the next."""
    extra: dict[str, keys.Value] = {name: option(name) for name in _OPTIONS}
    extra |= {name: repr(option(name)) for name in later_options()}
    extra["sglang"] = RELEASE.installed
    extra["attention"] = runtime_context.attention_backends()
    extra["weights_version"] = settings.weights_version
    # The id of an adapter that is given at launch follows from its name and path alone. One that is loaded
    # later gets a random id.
    extra["adapters"] = {adapter.lora_id: _files(adapter.lora_path) for adapter in option("lora_paths") or ()}
    if scales := option("quantization_param_path"):
        extra["scales"] = _files(scales)
    path = option("model_path")
    dtype = str(runtime_context.process_model_config().dtype)
    page_tokens = option("page_size")
    own = weights.of_model(path, option("revision"), settings)
    draft_path = option("speculative_draft_model_path")
    draft = draft_path and weights.of_model(draft_path, option("speculative_draft_model_revision"), settings)
    # The first release had keys for no SGLang with these options.
    has_older_keys = not later_options()

    def identify() -> Identities:
        replaced: dict[str, keys.Value] = {}
        if draft:
            extra["draft"] = [draft_path, draft.result().older]
            replaced["draft"] = draft.result().content or extra["draft"]
        older = keys.Identity(path, own.result().older, dtype, None, page_tokens, extra=extra)
        identities = by_content(older, own.result().content, **replaced)
        return identities if has_older_keys else Identities(identities.current)

    return background.start(identify)


def _files(source: str) -> str:
    """What cannot be identified is shared with no other engine."""
    return weights.of_adapter(source) or this_launch()
