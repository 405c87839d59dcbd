"""A vLLM plug-in that makes an engine on the CPU more like one on a GPU. Each part has its own switch."""

import functools
import os
from typing import Any

ASYNC = "KVSIDECAR_DEV_ASYNC_SCHEDULING"
"""If set, the CPU platform no longer turns asynchronous scheduling off."""
SAMPLER = "KVSIDECAR_DEV_TORCH_SAMPLER"
"""If set, the V2 model runner samples greedily with torch, and not with Triton's slow interpreter."""


def register() -> None:
    """vLLM calls it in each of its processes."""
    if os.environ.get(ASYNC):
        _keep_async_scheduling()
    if os.environ.get(SAMPLER):
        _sample_with_torch()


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
