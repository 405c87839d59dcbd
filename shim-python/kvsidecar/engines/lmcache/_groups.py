"""Shows LMCache's multiprocess connector vLLM's KV cache groups in the form that they had in vLLM 0.33.

Later releases keep a layer's window and its kind of state where LMCache does not look. So on those, only full
attention can be shown rightly.
"""

import pkgutil
from types import SimpleNamespace
from typing import Any

from vllm.v1 import kv_cache_interface

from kvsidecar.engines.lmcache._stand_in import StandIn
from kvsidecar.engines.vllm._release import RELEASE, describe_group

_FULL_ATTENTION = {"full_attention", "mla_attention"}


def import_connector(name: str) -> Any:
    """LMCache imports a function that vLLM has dropped, and asks it only to find the other kinds of layer."""
    if hasattr(kv_cache_interface, "get_kv_cache_spec_kind"):
        return pkgutil.resolve_name(name)
    kv_cache_interface.get_kv_cache_spec_kind = lambda spec: kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION
    try:
        return pkgutil.resolve_name(name)
    finally:
        del kv_cache_interface.get_kv_cache_spec_kind


def for_lmcache(cache: Any) -> Any:
    if all(hasattr(group, "kv_cache_spec") for group in cache.kv_cache_groups):
        return cache
    return StandIn(cache, kv_cache_groups=[_with_spec(group) for group in cache.kv_cache_groups])


def _with_spec(group: Any) -> StandIn:
    described = describe_group(group)
    if described.kind not in _FULL_ATTENTION or not described.is_cacheable or described.is_replayed:
        raise ValueError(
            f"LMCache's server cannot cache this model's {described.kind} layers under vLLM "
            f"{RELEASE.installed}: use KVSidecarConnector, or vLLM 0.33"
        )
    spec = SimpleNamespace(kv_cache_specs=described.specs, block_size=described.block_tokens)
    return StandIn(group, kv_cache_spec=spec)
