"""Restores and saves a prompt's prefix around transformers' `generate`.

cache = PrefixCache(model)
past = cache.restore(input_ids)
output = model.generate(input_ids, past_key_values=past)
cache.save(output, past)
"""

import inspect
import json
from collections.abc import Sequence

import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

from kvsidecar import keys
from kvsidecar.client import Buffer
from kvsidecar.engines._layer import weights
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.release import Needs, Release
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.layout import Layer, PagedKV

__all__ = ["PrefixCache"]

_RELEASE = Release("transformers", transformers.__version__, newest_tested="5.27.1")
_NEEDS: Needs = {
    "transformers:DynamicCache": "get_seq_length layers update",
    "transformers.cache_utils:DynamicLayer": "keys values",
    "transformers:PreTrainedConfig": "_attn_implementation get_text_config is_encoder_decoder to_dict",
    "transformers:PreTrainedModel": "config device dtype forward name_or_path",
}
_LAYER_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


class PrefixCache:
    """The cached prefixes of one decoder-only model, for one unpadded sequence at a time.

    The model is identified by its configuration and by the weights that it has in memory, so a fine-tuned
    model or another adapter never gets the KV of the original.
    """

    def __init__(self, model: PreTrainedModel, *, socket: str | None = None, chunk_tokens: int = 32) -> None:
        _RELEASE.check(_NEEDS)
        _check_supported(model)
        if chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}")
        self._model = model
        self._chunk_tokens = chunk_tokens
        self._settings = Settings.read({"socket": socket})
        self._client = EngineClient(model.name_or_path, self._settings)
        self._identify()
        self._can_copy = self._client.choose_copy_method(self._chunks(self._new_layers(4), 4)[::2])
        self._client.announce("PrefixCache", _RELEASE)

    def restore(self, input_ids: torch.Tensor, *, salt: str | None = None) -> DynamicCache:
        """A cache that holds the longest stored prefix of `input_ids`, short of its last token."""
        tokens = _tokens(input_ids)
        with self._client.guard:
            return self._load(self._keys(tokens[:-1], salt))
        return DynamicCache()

    def save(self, sequences: torch.Tensor, cache: DynamicCache, *, salt: str | None = None) -> int:
        """Stores what `cache` holds of `sequences`, and returns how many leading tokens are now cached."""
        tokens = _tokens(sequences)[: cache.get_seq_length()]
        chain = []
        with self._client.guard:
            chain = self._keys(tokens, salt)
        if not chain:
            return 0
        layers = [[layer.keys, layer.values] for layer in cache.layers]
        expected = [
            (*one.shape[:2], cache.get_seq_length(), one.shape[3], one.dtype)
            for pair in self._probe
            for one in pair
        ]
        if [(*one.shape, one.dtype) for pair in layers for one in pair] != expected:
            raise ValueError(
                "save takes the cache that restore gave, after generating one sequence without beams"
            )
        with self._client.guard:
            layers = [[one.contiguous() for one in pair] for pair in layers]
            return self._client.put(chain, self._chunks(layers, len(chain))) * self._chunk_tokens
        return 0

    def close(self) -> None:
        self._client.close()

    def _load(self, chain: list[bytes]) -> DynamicCache:
        chunks = self._client.lookup(chain)
        # Without a config, no layer drops what has left its sliding window.
        cache = DynamicCache()
        if chunks == 0:
            return cache
        layers = self._new_layers(chunks)
        tokens = self._client.get_into(chain[:chunks], self._chunks(layers, chunks)) * self._chunk_tokens
        for number, (key, value) in enumerate(layers if tokens else []):
            # `update` would copy the tensors once more.
            cache.update(key[:, :, :0], value[:, :, :0], number)
            cache.layers[number].keys = key[:, :, :tokens]
            cache.layers[number].values = value[:, :, :tokens]
        self._client.count_loaded(tokens)
        return cache

    def _new_layers(self, chunks: int) -> list[list[torch.Tensor]]:
        tokens = chunks * self._chunk_tokens
        return [[one.new_empty(*one.shape[:2], tokens, one.shape[3]) for one in pair] for pair in self._probe]

    def _chunks(self, layers: Sequence[Sequence[torch.Tensor]], count: int) -> list[Buffer]:
        shape = (count, self._chunk_tokens)
        paged = [[one[:, :, : shape[0] * shape[1]].unflatten(2, shape) for one in pair] for pair in layers]
        kv = PagedKV([Layer(pair, block_dim=2) for pair in paged])
        return [kv.blocks([chunk]) for chunk in range(count)]

    def _keys(self, tokens: list[int], salt: str | None) -> list[bytes]:
        if _change_stamp(self._model) != self._stamp:
            self._identify()
        root = self._namespace.root()
        if root is None or not self._can_copy:
            return []
        # An image's placeholders do not say which image it is, so the chain ends at the first.
        placeholders = {getattr(self._model.config, name, None) for name in _PLACEHOLDERS}
        end = next((index for index, token in enumerate(tokens) if token in placeholders), len(tokens))
        return keys.chain(keys.derive(root, salt), tokens[:end], self._chunk_tokens)

    def _identify(self) -> None:
        """Weights in memory can be identified anew after a change, so they need no reset."""
        model = self._model
        stamp = _change_stamp(model)
        probe = DynamicCache()
        # Later releases of transformers have renamed this argument.
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True, **{name: probe})
        self._probe = [[layer.keys, layer.values] for layer in probe.layers]
        config = model.config.to_dict()
        config.pop("transformers_version", None)
        version = self._settings.weights_version
        identity = keys.Identity(
            model=model.name_or_path,
            revision=weights.of_model(model.state_dict()),
            dtype=str(model.dtype),
            layout=[[(*one.shape, str(one.dtype)) for one in pair] for pair in self._probe],
            chunk_tokens=self._chunk_tokens,
            extra={
                "engine": "transformers",
                "config": json.dumps(config, sort_keys=True, default=str),
                "attention": str(model.config._attn_implementation),
                "adapters": _adapters(model),
                **({"weights_version": version} if version else {}),
            },
        )
        self._namespace = Namespace(self._client, identity)
        self._stamp = stamp


def _change_stamp(model: PreTrainedModel) -> object:
    """Cheap, and changes when the weights are replaced, trained or merged, or an adapter is switched."""
    tensors = [one for one in model.parameters() if not one.is_meta]
    versions = [(one.data_ptr(), one.is_inference() or one._version) for one in tensors]
    samples = [weights.tensor_bytes(one.flatten()[:8]) for one in tensors]
    return versions, samples, _adapters(model)


def _tokens(ids: torch.Tensor) -> list[int]:
    if ids.ndim != 2 or ids.shape[0] != 1:
        raise ValueError(f"PrefixCache takes one sequence, of shape (1, tokens), not {tuple(ids.shape)}")
    return list(ids[0].tolist())


def _adapters(model: PreTrainedModel) -> keys.Value:
    """Which PEFT adapters are in effect, and how strongly."""
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    return [
        repr((one.active_adapters, one.disable_adapters, getattr(one, "scaling", None))) for one in layers
    ]


def _check_supported(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise ValueError("PrefixCache cannot serve an encoder-decoder model")
    for kind in set(getattr(config, "layer_types", None) or ()) - _LAYER_KINDS:
        raise ValueError(f"PrefixCache cannot serve this model's {kind} layers")
    if getattr(model, "_is_stateful", False):
        raise ValueError("PrefixCache cannot serve this model's recurrent (Mamba) layers")
    rope = str(getattr(config, "rope_parameters", None))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise ValueError(
            "PrefixCache cannot serve a model whose RoPE changes with the length of the sequence"
        )
