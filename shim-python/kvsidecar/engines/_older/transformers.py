"""The keys that `PrefixCache` made in versions 1 and 2."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedModel

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import OlderWriter, by_content, of_versions, without_paths
from kvsidecar.engines.transformers._chunks import Format, Source
from kvsidecar.engines.transformers._rows import Row


class OlderKeys(Writers):
    """It reads all the weights before it returns, so they are those that the model has at this moment.

    `model` is the one that the caller gave, since a PEFT wrapper is a part of each weight's name.
    """

    def __init__(
        self,
        client: EngineClient,
        model: PreTrainedModel,
        sample: Row,
        chunk_tokens: int,
        version: str | None,
    ) -> None:
        found = identities(model, sample, chunk_tokens, version)
        super().__init__(client, lambda: of_versions(found))
        # The very first restore can then be the proof.
        self.wait()
        self._size = chunk_tokens
        self._formats = {
            1: Format(client, sample, chunk_tokens, None),
            2: Format(client, sample, chunk_tokens, model.config.get_text_config()),
        }

    def sources(self, tokens: Sequence[int], salt: str | None) -> list[Source]:
        found = []
        for writer, root in self.of_request(None):
            assert isinstance(writer, OlderWriter)
            format = self._formats[writer.version]
            found.append(Source(format, keys.chain(format.root(root, salt), tokens, self._size), writer))
        return found


def identities(
    model: PreTrainedModel, sample: Row, chunk_tokens: int, version: str | None
) -> dict[int, keys.Identity]:
    config = model.config.to_dict()
    config.pop("transformers_version", None)
    layout = [[(*one.shape, str(one.dtype)) for one in pair] for pair in sample.kv.values()]
    if sample.states:
        layout.append([(*one.shape, str(one.dtype)) for one in sample.states])
    weights = _checksum(model.state_dict())
    first = keys.Identity(
        model=model.name_or_path,
        revision=weights,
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
    second = by_content(first, weights, config=json.dumps(without_paths(config), sort_keys=True, default=str))
    return {2: second} if sample.states else {1: first, 2: second}


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """It adds up each 4 KiB, so models that differ only in the order of values have the same."""
    digest = hashlib.sha256()
    for name, weight in tensors.items():
        data = weight.detach().flatten().view(torch.uint8)
        whole = len(data) // 4096 * 4096 if data.storage_offset() % 4 == 0 else 0
        sums = data[:whole].view(torch.int32).view(-1, 1024).sum(1, dtype=torch.int32) if whole else data[:0]
        digest.update(keys.encode([name, str(weight.dtype), _bytes(sums), _bytes(data[whole:])]))
    return digest.hexdigest()


def _bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.contiguous().cpu().view(torch.uint8).numpy())


def _adapters(model: PreTrainedModel) -> keys.Value:
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]
    return [
        repr((one.active_adapters, one.disable_adapters, getattr(one, "scaling", None))) for one in layers
    ]
