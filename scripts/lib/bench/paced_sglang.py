"""Both connectors on SGLang's real pools, with 80 layers and pages of 64. It prints its figures as JSON."""

import contextlib
import gc
import hashlib
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import (
    STORAGE_BATCH_SIZE,
    HiCacheStorageConfig,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.kv.plan import TreeSlot
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.server_args import ServerArgs

from bench.gil import Holds
from bench.timing import require
from kvsidecar.engines.sglang import KVSidecarLinker, KVSidecarStorage
from rigs.harness import eventually

PROMPTS = (32_000, 200_000)
# The heads are small, so that the copies hide nothing.
PAGE, LAYERS, HEAD, ROUNDS = 64, 80, 8, 5
LINKER_CALLS = [
    "lookup",
    "load",
    "start_layer_wise_loading",
    "finish_layer_wise_loading",
    "offload",
    "num_completed_offloads",
]
STORAGE_CALLS = ["batch_exists", "batch_get_v1", "batch_set_v1"]
Figures = dict[str, float]


def configure(folder: str) -> None:
    """Sets what SGLang sets when a rank starts."""
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    arguments = ServerArgs(model_path=folder, device="cpu", page_size=PAGE, hicache_ratio=1.1)
    arguments.resolve_once()
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0))


def fresh_pages(tokens: int) -> tuple[list[str], torch.Tensor]:
    """A prompt's hashes, and the slots of as many shuffled pages."""
    name, pages = os.urandom(8), tokens // PAGE
    hashes = [hashlib.sha256(b"%b%d" % (name, page)).hexdigest() for page in range(pages)]
    return hashes, (PAGE * (1 + torch.randperm(pages))[:, None] + torch.arange(PAGE)).flatten()


def cpu_ms(work: Callable[[], object]) -> float:
    start = time.thread_time()
    require(work() is not False, "a call has failed")
    return 1000 * (time.thread_time() - start)


def through_linker(linker: Any, tokens: int) -> Figures:
    """Milliseconds: of the scheduler's CPU for the calls, and of the clock for the copies."""
    hashes, slots = fresh_pages(tokens)
    transfers = [PoolTransfer(PoolName.KV, device_indices=slots, keys=hashes)]
    figures = {"offload": cpu_ms(lambda: linker.offload(transfers))}
    eventually(linker.num_completed_offloads, 60)
    require(linker.pop_completed_offload(), "an offload has failed")
    figures["lookup"] = cpu_ms(lambda: linker.lookup("request", transfers)[-1] == len(hashes))
    figures["load"] = cpu_ms(lambda: linker.load("request", transfers))
    start = time.perf_counter()
    index = linker.start_layer_wise_loading()
    linker._loader.drain()
    figures["all layers"] = 1000 * (time.perf_counter() - start)
    require(linker.finish_layer_wise_loading(index), "a load has failed")
    return figures


def through_storage(storage: Any, tokens: int) -> Figures:
    hashes, slots = fresh_pages(tokens)
    batches = [
        (
            hashes[start : start + STORAGE_BATCH_SIZE],
            slots[start * PAGE : (start + STORAGE_BATCH_SIZE) * PAGE],
        )
        for start in range(0, len(hashes), STORAGE_BATCH_SIZE)
    ]
    require(all(all(storage.batch_set_v1(*batch)) for batch in batches), "a page was not stored")
    require(storage.batch_exists(hashes) == len(hashes), "a page was not found")
    require(all(all(storage.batch_get_v1(*batch)) for batch in batches), "a page was not loaded")
    return {}


def medians(rounds: list[Figures], scale: float = 1) -> Figures:
    return {name: scale * median(one[name] for one in rounds) for name in rounds[0]}


def main(socket: str) -> dict[str, Figures]:
    settings = {"socket": socket, "timeout": 30, "audit": 0}
    sizes = {"size": PROMPTS[-1], "page_size": PAGE, "head_num": 1, "head_dim": HEAD, "layer_num": LAYERS}
    pool = MHATokenToKVPool(**sizes, dtype=torch.bfloat16, device="cpu", enable_memory_saver=False)
    allocator = PagedTokenToKVPoolAllocator(pool.size, PAGE, pool.dtype, "cpu", pool, need_sort=False)
    requests = ReqToTokenPool(2, pool.size, "cpu", enable_memory_saver=False)
    params = CacheInitParams(
        False, requests, allocator, PAGE, tree_slots=(TreeSlot(component="FULL", family="token"),)
    )
    linker = KVSidecarLinker(None, params, components=set(params.tree_components), extra_config=settings)
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    kinds = {"is_mla_model": False, "enable_storage_metrics": False, "is_page_first_layout": True}
    storage = KVSidecarStorage(HiCacheStorageConfig(**ranks, **kinds, model_name="", extra_config=settings))
    with (
        runtime_context.get_memory().override(hicache_mem_layout="page_first"),
        patch.object(common, "_cuda_host_register"),
    ):
        storage.register_mem_pool_host(build_kv_host_pool(kv_pool=pool, page_size=PAGE))
    gc.freeze()

    figures: dict[str, Figures] = defaultdict(dict)
    with contextlib.closing(linker), contextlib.closing(storage):
        for tokens in PROMPTS:
            figures[f"{tokens:,} tokens"] = medians([through_linker(linker, tokens) for _ in range(ROUNDS)])
        watcher, rounds = Holds(), []
        watcher.watch(linker, LINKER_CALLS)
        watcher.watch(storage, STORAGE_CALLS)
        watcher.watch_lanes()
        for _ in range(ROUNDS):
            with watcher.measured() as longest:
                through_linker(linker, PROMPTS[-1])
                through_storage(storage, PROMPTS[-1])
            rounds.append(longest)
    return figures | {"holds": medians(rounds, 1000)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        configure(folder)
        print(json.dumps(main(sys.argv[1])))
