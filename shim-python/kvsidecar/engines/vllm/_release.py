"""All that differs between vLLM's releases."""

from typing import Any, NamedTuple

import vllm
from vllm.v1 import kv_cache_interface

from kvsidecar.engines._layer.release import Needs, Release

RELEASE = Release("vLLM", vllm.__version__, newest_tested="0.36.0")


# A block's bytes are opaque, and a release may arrange them anew, so each series has keys of its own. The
# first keys that were stored do not name theirs.
KEY_FIELDS = {"vllm": RELEASE.series} if RELEASE.series != "0.33" else {}


class Group(NamedTuple):
    """Layers that share a block table."""

    layers: list[str]
    block_tokens: int
    kind: str
    """As vLLM's KV events call it."""
    window: int | None
    layer_kinds: set[str]
    is_cacheable: bool


def _group_of_specs(group: Any) -> Group:
    """Up to 0.34, a layer's spec says how its blocks are managed."""
    spec = group.kv_cache_spec
    layer_specs = list(kv_cache_interface.iter_layer_specs(spec))
    return Group(
        layers=group.layer_names,
        block_tokens=spec.block_size,
        kind=kv_cache_interface.get_kv_cache_spec_kind(spec).value,
        window=kv_cache_interface.get_kv_cache_spec_sliding_window(spec),
        layer_kinds={kv_cache_interface.get_kv_cache_spec_kind(one).value for one in layer_specs},
        is_cacheable=all(one.prefix_cacheable for one in layer_specs) and not group.host_resident,
    )


def _group_of_manager(group: Any) -> Group:
    from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

    manager = group.manager_config
    layer_specs = list(group.kv_cache_specs.values())
    return Group(
        layers=group.layer_names,
        block_tokens=group.block_size,
        kind=get_kv_cache_kind(manager, layer_specs).value,
        window=getattr(manager.params, "sliding_window", None),
        layer_kinds={get_kv_cache_kind(manager, [one]).value for one in layer_specs},
        is_cacheable=group.prefix_cacheable and not group.host_resident,
    )


GROUP_NEEDS: Needs
if hasattr(kv_cache_interface, "iter_layer_specs"):
    describe_group = _group_of_specs
    GROUP_NEEDS = {
        "vllm.v1.kv_cache_interface": "get_kv_cache_spec_kind get_kv_cache_spec_sliding_window",
        "vllm.v1.kv_cache_interface:KVCacheGroupSpec": "host_resident kv_cache_spec layer_names",
        "vllm.v1.kv_cache_interface:KVCacheSpec": "block_size prefix_cacheable",
    }
else:
    describe_group = _group_of_manager
    GROUP_NEEDS = {
        "vllm.v1.core.single_type_kv_cache_manager": "get_kv_cache_kind",
        "vllm.v1.kv_cache_interface:KVCacheGroup": (
            "block_size host_resident kv_cache_specs layer_names manager_config prefix_cacheable"
        ),
        "vllm.v1.kv_cache_interface:ManagerConfig": "params",
    }
