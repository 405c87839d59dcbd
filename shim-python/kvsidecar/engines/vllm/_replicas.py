"""How many tensor-parallel ranks hold the same bytes of a layer. Too few costs room; too many is wrong."""

import math
import re
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig

from kvsidecar.engines.vllm._release import Group

_KV_HEADS = re.compile(r"(key_value|kv)_heads?|head_kv|query_group")


def of_group(config: VllmConfig, group: Group) -> int:
    ranks: int = config.parallel_config.tensor_parallel_size
    if group.is_state:
        return 1
    heads = _most_kv_heads(config)

    def of_layer(spec: Any) -> int:
        # With fewer KV heads than ranks, vLLM gives each head to several ranks in a row.
        shards = spec.max_tp_shards or (heads if spec.num_kv_heads == 1 else None)
        return ranks // shards if shards and ranks % shards == 0 else 1

    return math.gcd(ranks, *map(of_layer, group.specs.values()))


def _most_kv_heads(config: VllmConfig) -> int | None:
    """A number that every layer's KV heads divide, a draft's too. None if the configuration does not say."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    counts = []
    for model in filter(None, [config.model_config, draft]):
        described = model.hf_text_config.to_dict()
        # Such a model gives its heads as ratios, which differ from layer to layer.
        if "block_configs" in described:
            return None
        counts += [model.get_total_num_kv_heads(), *_counts(described, False)]
    return math.lcm(*filter(None, counts))


def _counts(value: object, is_heads: bool) -> Iterator[int]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _counts(item, bool(_KV_HEADS.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _counts(item, is_heads)
    elif is_heads and isinstance(value, int):
        yield value
