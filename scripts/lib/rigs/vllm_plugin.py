"""A vLLM plug-in that lets the tests and the benchmarks run on a CPU what users run on a GPU."""

import functools
import gc
import os
import sys
from typing import Any

ASYNC = "KVSIDECAR_DEV_ASYNC_SCHEDULING"
"""If set, the CPU platform no longer turns asynchronous scheduling off."""
SAMPLER = "KVSIDECAR_DEV_TORCH_SAMPLER"
"""If set, the V2 model runner samples greedily with torch, and not with Triton's slow interpreter."""
LMCACHE = "KVSIDECAR_DEV_MEND_FOR_LMCACHE"
"""If set, vLLM gets back the names that LMCache's own multiprocess connector uses, for the benchmark."""
ALWAYS_LOAD = "KVSIDECAR_DEV_ALWAYS_LOAD"
"""If set, our connector takes computing to be so slow that it waits for any tier."""


def register() -> None:
    """vLLM calls it in each of its processes."""
    import torch

    from rigs import llvmlite_globals, triton_interpreter

    llvmlite_globals.mend()
    _skip_vllms_collections()
    if os.environ.get("TRITON_INTERPRET"):
        triton_interpreter.mend()
    # The set-up compiles the kernels for AVX2 only, and vLLM would look for its AMX and bfloat16 ones.
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False
    if os.environ.get(LMCACHE):
        _mend_for_lmcache()
    if os.environ.get(ASYNC):
        _keep_async_scheduling()
    if os.environ.get(SAMPLER):
        _sample_with_torch()
    if os.environ.get(ALWAYS_LOAD):
        from kvsidecar.engines._layer.prefill import PrefillRate

        PrefillRate.seconds = lambda self, tokens: 600.0  # type: ignore[method-assign]


@functools.cache
def _skip_vllms_collections() -> None:
    """vLLM collects garbage a dozen times as it starts and stops, which is most of a small model's start."""
    collect = gc.collect

    def collect_for_others(generation: int = 2) -> int:
        return 0 if sys._getframe(1).f_globals["__name__"].startswith("vllm.") else collect(generation)

    gc.collect = collect_for_others


@functools.cache
def _keep_async_scheduling() -> None:
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_all_else(config: Any) -> None:
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(update_all_else)


@functools.cache
def _sample_with_torch() -> None:
    from vllm.triton_utils import HAS_TRITON

    # Without Triton, vLLM uses its V1 model runner, which has no such sampler.
    if HAS_TRITON:
        # The runner's modules must see the stand-ins for CUDA's classes that this sets up.
        import vllm.v1.worker.cpu.shm  # noqa: F401
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        Sampler.sample = lambda sampler, logits, *arguments, **options: (logits.argmax(dim=-1), logits)


def _mend_for_lmcache() -> None:
    """It is right only for models with nothing but full attention."""
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core.sched.output import CachedRequestData

    if "resumed_req_ids" not in CachedRequestData.__annotations__:
        CachedRequestData.resumed_req_ids = frozenset()
    if not hasattr(specs, "get_kv_cache_spec_kind"):
        specs.get_kv_cache_spec_kind = lambda spec: specs.KVCacheSpecKind.FULL_ATTENTION
        specs.KVCacheGroup.kv_cache_spec = property(lambda group: next(iter(group.kv_cache_specs.values())))
