"""All that decides the KV of a model in memory."""

import json

from transformers import PreTrainedModel

from kvsidecar import keys
from kvsidecar.engines._layer import weights
from kvsidecar.engines._layer.namespace import Identities, by_content, without_paths
from kvsidecar.engines.transformers._rows import Row


def of_model(model: PreTrainedModel, sample: Row, chunk_tokens: int, version: str | None) -> Identities:
    config = model.config.to_dict()
    config.pop("transformers_version", None)
    layout = [[(*one.shape, str(one.dtype)) for one in pair] for pair in sample.kv.values()]
    if sample.states:
        layout.append([(*one.shape, str(one.dtype)) for one in sample.states])
    fingerprint = weights.of_tensors(model.state_dict())
    older = keys.Identity(
        model=model.name_or_path,
        revision=fingerprint,
        dtype=str(model.dtype),
        layout=layout,
        chunk_tokens=chunk_tokens,
        extra={
            "engine": "transformers",
            "config": json.dumps(config, sort_keys=True, default=str),
            "attention": str(model.config._attn_implementation),
            "adapters": _adapters(model),
            **({"weights_version": version} if version else {}),
        },
    )
    return by_content(
        older, fingerprint, config=json.dumps(without_paths(config), sort_keys=True, default=str)
    )


def change_stamp(model: PreTrainedModel) -> object:
    """Cheap, and changes when the weights are replaced, trained or merged, or an adapter is switched."""
    tensors = [one for one in model.parameters() if not one.is_meta]
    versions = [(one.data_ptr(), one.is_inference() or one._version) for one in tensors]
    samples = [weights.tensor_bytes(one.flatten()[:8]) for one in tensors]
    return versions, samples, _adapters(model)


def _adapters(model: PreTrainedModel) -> keys.Value:
    """Which PEFT adapters are in effect, and how strongly."""
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    return [
        repr((one.active_adapters, one.disable_adapters, getattr(one, "scaling", None))) for one in layers
    ]
