"""SGLang's own KV pools and configuration, with no engine around them."""

import contextlib
import hashlib

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.server_args import ServerArgs

from with_sglang.cpu import ON_CPU
from with_sglang.models import save_model

PAGE, PAGES, LAYERS = 64, 12, 3
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn]


@pytest.fixture
def configure(sidecar, tmp_path_factory, monkeypatch):
    """Sets what SGLang sets when a rank starts. It has been called once, with no options."""
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", "5")
    model = tmp_path_factory.getbasetemp() / "model"
    if not model.exists():
        save_model(model)

    def configure(**options):
        defaults = ON_CPU | {"model_path": str(model), "page_size": PAGE, "hicache_ratio": 2}
        arguments = ServerArgs(**defaults | options)
        arguments.resolve_once()
        arguments.check_server_args()
        runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0))

    configure()
    yield configure
    runtime_context.reset_context()


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


def device_pool(kind, dtype=torch.bfloat16):
    """A pool of random bytes."""
    common = {"size": PAGES * PAGE, "page_size": PAGE, "dtype": dtype, "layer_num": LAYERS, "device": "cpu"}
    common["enable_memory_saver"] = False
    latent = {"kv_lora_rank": 32, "qk_rope_head_dim": 16}
    if kind == "mha":
        pool = MHATokenToKVPool(**common, head_num=2, head_dim=16)
    elif kind == "mla":
        pool = MLATokenToKVPool(**common, **latent)
    else:
        indexer = {"index_head_dim": 128, "skip_topk_layers": [False, True, False]}
        pool = DSATokenToKVPool(**common, **latent, **indexer, kv_cache_dim=48)
    for tensor in tensors(pool):
        tensor.random_(1, 256)
    return pool


def tensors(pool):
    """All of a device pool's memory, as bytes."""
    found = [*pool.k_buffer, *pool.v_buffer] if isinstance(pool, MHATokenToKVPool) else list(pool.kv_buffer)
    found += getattr(pool, "index_k_with_scale_buffer", [])
    return [tensor.view(torch.uint8) for tensor in found if len(tensor)]


def contents(pool, slots):
    """A copy of what the slots hold. Some tensors have a row for each page, and not for each slot."""
    rows = (slots if len(tensor) > PAGES * PAGE else slots[::PAGE] // PAGE for tensor in tensors(pool))
    return torch.cat([tensor[wanted].flatten() for tensor, wanted in zip(tensors(pool), rows, strict=True)])


def zero(pool):
    for tensor in tensors(pool):
        tensor.zero_()


def filled_bytes(pool):
    return sum(int(tensor.count_nonzero()) for tensor in tensors(pool))


def shuffled_slots(pages, seed):
    """The slots of some pages in a random order. Page 0 is SGLang's padding."""
    chosen = 1 + torch.randperm(PAGES, generator=torch.Generator().manual_seed(seed))[:pages]
    return (chosen[:, None] * PAGE + torch.arange(PAGE)).flatten()


def hashes(count, name="prompt"):
    return [hashlib.sha256(f"{name}/{page}".encode()).hexdigest() for page in range(count)]
