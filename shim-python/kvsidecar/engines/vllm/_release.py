"""All that differs between vLLM's releases."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import vllm
from vllm.v1 import kv_cache_interface

from kvsidecar.engines._layer.release import Needs, Release

RELEASE = Release("vLLM", vllm.__version__, newest_tested="0.36.0")


class Group(NamedTuple):
    """Layers that share a block table."""

    specs: dict[str, Any]
    """By the layers' names."""
    block_tokens: int
    kind: str
    """As vLLM's KV events call it."""
    layer_kinds: set[str]
    window: int | None
    reach: int | None
    """If a prefix needs only its last tokens, how many."""
    period: int | None
    """If a prefix needs only the tokens after the last multiple of some number, that number."""
    is_cacheable: bool
    """If not, vLLM builds it anew after any hit."""
    is_on_device: bool
    is_replayed: bool
    """Whether vLLM builds it from a hit's last tokens alone, which gives other values than a cold run."""
    aligns_prefill: bool

    @property
    def is_state(self) -> bool:
        return self.kind == "mamba"

    @property
    def layers(self) -> set[int]:
        return set(map(layer_number, self.specs))


def layer_number(name: str) -> int:
    """-1 for a name that has none, or several."""
    numbers = re.findall(r"\.(\d+)(?=\.|$)", name)
    return int(numbers[0]) if len(numbers) == 1 else -1


def _group_of_specs(group: Any) -> Group:
    """Up to 0.34, a layer's spec says how its blocks are managed."""
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", {})
    layer_specs = list(kv_cache_interface.iter_layer_specs(spec))
    return Group(
        specs={name: by_layer.get(name, spec) for name in group.layer_names},
        block_tokens=spec.block_size,
        kind=kv_cache_interface.get_kv_cache_spec_kind(spec).value,
        layer_kinds={kv_cache_interface.get_kv_cache_spec_kind(one).value for one in layer_specs},
        window=kv_cache_interface.get_kv_cache_spec_sliding_window(spec),
        reach=_of_all(layer_specs, kv_cache_interface.SlidingWindowSpec, "num_retained_tokens"),
        period=_of_all(layer_specs, kv_cache_interface.ChunkedLocalAttentionSpec, "attention_chunk_size"),
        is_cacheable=all(one.prefix_cacheable for one in layer_specs),
        is_on_device=group.enable_kv_transfer and not group.host_resident,
        is_replayed=any(one.prefix_replay_tokens for one in layer_specs),
        aligns_prefill=False,
    )


def _of_all(specs: list[Any], kind: type, name: str) -> int | None:
    return max((getattr(spec, name) for spec in specs if isinstance(spec, kind)), default=None)


def _group_of_manager(group: Any) -> Group:
    from vllm.v1.core import single_type_kv_cache_manager as managers

    manager = group.manager_config
    layer_specs = list(group.kv_cache_specs.values())
    # A subclass may keep other blocks, so all of its blocks go in the chain.
    is_window = group.manager_cls is managers.SlidingWindowManager
    is_chunked = group.manager_cls is managers.ChunkedLocalAttentionManager
    return Group(
        specs=group.kv_cache_specs,
        block_tokens=group.block_size,
        kind=managers.get_kv_cache_kind(manager, layer_specs).value,
        layer_kinds={managers.get_kv_cache_kind(manager, [one]).value for one in layer_specs},
        window=getattr(manager.params, "sliding_window", None),
        reach=group.sliding_window_reach if is_window else None,
        period=manager.params.attention_chunk_size if is_chunked else None,
        is_cacheable=group.prefix_cacheable,
        is_on_device=group.enable_kv_transfer and not group.host_resident,
        is_replayed=bool(group.prefix_replay_tokens),
        aligns_prefill=getattr(manager.params, "prefill_chunk_alignment", 1) > 1,
    )


def lookahead(config: Any) -> int:
    """How many tokens after a position a draft model's KV there depends on."""
    draft = config.speculative_config
    # With any connector, the early releases' own hashes leave these tokens out.
    if hasattr(draft, "use_eagle_block_drop") and draft.use_eagle_block_drop():
        return int(config.num_prefill_lookahead_tokens)
    return int(config.num_hash_lookahead_tokens)


def tokens_of(request: Any) -> Sequence[int]:
    """The list or the array itself, which its public view would copy item by item."""
    tokens: Sequence[int] = request._all_token_ids
    return tokens


def refuses_loads(request: Any) -> bool:
    """vLLM then takes nothing from a connector, and does not wait for its answer."""
    if hasattr(request, "prefix_cache_hit_limit"):
        return request.prefix_cache_hit_limit is not None
    return bool(request.skip_reading_prefix_cache)


def promised_bytes(runner: Any) -> int:
    """The free memory that vLLM has left for its steps, where it has given all the rest to its KV cache."""
    cache = getattr(runner, "extensible_kv_cache", None)
    return max(getattr(cache, name, 0) for name in ("reserved_headroom_bytes", "torch_reserve_growth_bytes"))


def compute_whole(request: Any) -> None:
    """Has vLLM take nothing of a request from any cache. It then no longer waits for a connector's answer."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = 0
    else:
        request.skip_reading_prefix_cache = True


GROUP_NEEDS: Needs
if hasattr(kv_cache_interface, "iter_layer_specs"):
    describe_group = _group_of_specs
    GROUP_NEEDS = {
        "vllm.v1.kv_cache_interface": "get_kv_cache_spec_kind get_kv_cache_spec_sliding_window",
        "vllm.v1.kv_cache_interface:ChunkedLocalAttentionSpec": "attention_chunk_size",
        "vllm.v1.kv_cache_interface:KVCacheGroupSpec": (
            "enable_kv_transfer host_resident kv_cache_spec layer_names"
        ),
        "vllm.v1.kv_cache_interface:KVCacheSpec": "block_size prefix_cacheable prefix_replay_tokens",
        "vllm.v1.kv_cache_interface:SlidingWindowSpec": "num_retained_tokens",
    }
else:
    describe_group = _group_of_manager
    GROUP_NEEDS = {
        "vllm.v1.core.single_type_kv_cache_manager": (
            "ChunkedLocalAttentionManager SlidingWindowManager get_kv_cache_kind"
        ),
        "vllm.v1.kv_cache_interface:KVCacheGroup": (
            "block_size enable_kv_transfer host_resident kv_cache_specs manager_cls manager_config "
            "prefix_cacheable prefix_replay_tokens sliding_window_reach"
        ),
        "vllm.v1.kv_cache_interface:ManagerConfig": "params",
    }
