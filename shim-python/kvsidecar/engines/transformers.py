"""Restores and saves a prompt's prefix around transformers' `generate`.

cache = PrefixCache(model)
past = cache.restore(input_ids)
output = model.generate(input_ids, past_key_values=past)
cache.save(output, past)
"""

import hashlib
import inspect
import json
from collections.abc import Sequence

import torch
from transformers import DynamicCache, PreTrainedModel

from kvsidecar import _namespace, keys
from kvsidecar.client import Buffer
from kvsidecar.layout import Layer, PagedKV

__all__ = ["PrefixCache"]

_LAYER_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
_PLACEHOLDERS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


class PrefixCache:
    """The cached prefixes of one decoder-only model, for one unpadded sequence at a time.

    The model is identified by its configuration and by the weights that it has in memory, so a fine-tuned
    model or another adapter never gets the KV of the original.
    """

    def __init__(self, model: PreTrainedModel, *, socket: str | None = None, chunk_tokens: int = 32) -> None:
        _check_supported(model)
        if chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}")
        self._model, self._chunk_tokens = model, chunk_tokens
        self._client = _namespace.connect(model.name_or_path, socket)
        self._state = self._glance()
        self._identify()

    def restore(self, input_ids: torch.Tensor, *, salt: str | None = None) -> DynamicCache:
        """A cache that holds the longest stored prefix of `input_ids`, short of its last token."""
        chain = self._keys(_tokens(input_ids)[:-1], salt)
        chunks = self._client.lookup(chain)
        # Without a config, no layer drops what has left its sliding window.
        cache = DynamicCache()
        if chunks == 0:
            return cache
        tokens = chunks * self._chunk_tokens
        layers = [
            [one.new_empty(*one.shape[:2], tokens, one.shape[3]) for one in pair] for pair in self._probe
        ]
        tokens = self._client.get_into(chain[:chunks], self._chunks(layers, chunks)) * self._chunk_tokens
        for number, (key, value) in enumerate(layers if tokens else []):
            # `update` would copy the tensors once more.
            cache.update(key[:, :, :0], value[:, :, :0], number)
            cache.layers[number].keys, cache.layers[number].values = key[:, :, :tokens], value[:, :, :tokens]
        return cache

    def save(self, sequences: torch.Tensor, cache: DynamicCache, *, salt: str | None = None) -> int:
        """Stores what `cache` holds of `sequences`, and returns how many leading tokens are now cached."""
        chain = self._keys(_tokens(sequences)[: cache.get_seq_length()], salt)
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
        layers = [[one.contiguous() for one in pair] for pair in layers]
        return self._client.put(chain, self._chunks(layers, len(chain))) * self._chunk_tokens

    def close(self) -> None:
        self._client.close()

    def _chunks(self, layers: Sequence[Sequence[torch.Tensor]], count: int) -> list[Buffer]:
        shape = (count, self._chunk_tokens)
        paged = [[one[:, :, : shape[0] * shape[1]].unflatten(2, shape) for one in pair] for pair in layers]
        kv = PagedKV([Layer(pair, block_dim=2) for pair in paged])
        return [kv.blocks([chunk]) for chunk in range(count)]

    def _keys(self, tokens: list[int], salt: str | None) -> list[bytes]:
        if (state := self._glance()) != self._state:
            self._state = state
            self._identify()
        root = self._namespace.root()
        if root is None:
            return []
        # An image's placeholders do not say which image it is, so the chain ends at the first.
        placeholders = {getattr(self._model.config, name, None) for name in _PLACEHOLDERS}
        end = next((index for index, token in enumerate(tokens) if token in placeholders), len(tokens))
        return keys.chain(keys.derive(root, salt), tokens[:end], self._chunk_tokens)

    def _identify(self) -> None:
        model, probe = self._model, DynamicCache()
        # Later releases of transformers have renamed this argument.
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True, **{name: probe})
        self._probe = [[layer.keys, layer.values] for layer in probe.layers]
        config = model.config.to_dict()
        config.pop("transformers_version", None)
        identity = keys.Identity(
            model=model.name_or_path,
            revision=_checksum(model),
            dtype=str(model.dtype),
            layout=[[(*one.shape, str(one.dtype)) for one in pair] for pair in self._probe],
            chunk_tokens=self._chunk_tokens,
            extra={
                "engine": "transformers",
                "config": json.dumps(config, sort_keys=True, default=str),
                "attention": str(model.config._attn_implementation),
                "adapters": _adapters(model),
            },
        )
        self._namespace = _namespace.Namespace(self._client, identity)

    def _glance(self) -> object:
        """Cheap, and changes when the weights are replaced, trained or merged, or an adapter is switched."""
        weights = [one for one in self._model.parameters() if not one.is_meta]
        versions = [(one.data_ptr(), one.is_inference() or one._version) for one in weights]
        samples = [_bytes(one.detach().flatten()[:8]) for one in weights]
        return versions, samples, _adapters(self._model)


def _tokens(ids: torch.Tensor) -> list[int]:
    if ids.ndim != 2 or ids.shape[0] != 1:
        raise ValueError(f"PrefixCache takes one sequence, of shape (1, tokens), not {tuple(ids.shape)}")
    return list(ids[0].tolist())


def _bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.contiguous().cpu().view(torch.uint8).numpy())


def _checksum(model: PreTrainedModel) -> str:
    """Covers every bit of every weight at memory speed, on whichever device it is: sums of short rows."""
    digest = hashlib.sha256()
    for name, weight in model.state_dict().items():
        if weight.is_meta:
            raise ValueError(f"PrefixCache cannot identify this model: {name} is offloaded")
        data = weight.detach().flatten().view(torch.uint8)
        whole = len(data) // 4096 * 4096 if data.storage_offset() % 4 == 0 else 0
        sums = data[:whole].view(torch.int32).view(-1, 1024).sum(1, dtype=torch.int32) if whole else data[:0]
        digest.update(keys.encode([name, str(weight.dtype), _bytes(sums), _bytes(data[whole:])]))
    return digest.hexdigest()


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
