"""The checks of what is copied, and of when. Each returns what it found, or raises."""

import contextlib
import importlib.util
import time
from collections.abc import Callable

import torch

from kvsidecar import Client
from kvsidecar.layout import Layer, PagedKV
from kvsidecar.selftest import _ranks, _strided
from kvsidecar.selftest._rig import GIB, KIB, MIB, Cache, Rig, Skipped, fresh_keys, require

_BLOCKS, _TOKENS, _HEADS, _WIDTH, _LAYERS = 24, 16, 2, 128, 3
# For a layer: its tensors, their shape in memory, and the dimension that has the blocks.
_LAYOUTS = {
    "vLLM, tokens before heads": (1, (_BLOCKS, _TOKENS, _HEADS, 2 * _WIDTH), 0),
    "vLLM, heads before tokens": (1, (_BLOCKS, _HEADS, _TOKENS, 2 * _WIDTH), 0),
    "vLLM, K and V outermost": (1, (2, _BLOCKS, _TOKENS, _HEADS, _WIDTH), 1),
    "MLA": (1, (_BLOCKS, _TOKENS, 576), 0),
    "a sparse attention's index": (1, (_BLOCKS, _TOKENS, 33), 0),
    "SGLang, a slot for each token": (2, (_BLOCKS, _HEADS, _WIDTH), 0),
    "transformers": (2, (1, _HEADS, _BLOCKS, _TOKENS, _WIDTH), 2),
}
_RANKS = 4
_DTYPES = [torch.bfloat16, torch.float8_e4m3fn]


def methods(rig: Rig) -> str:
    rig.need_cuda()
    for trial in rig.trials:
        require("wrong bytes" not in str(trial), f"a {trial.direction} by {trial}")
    return ", ".join(f"{trial.direction} by {trial}" for trial in rig.trials)


def round_trips(rig: Rig) -> str:
    tried = []
    for method, client in rig.each_method(Cache(rig, 8 * KIB).sources):
        for name in _LAYOUTS:
            for dtype in _DTYPES:
                require(
                    _comes_back(rig, client, name, dtype), f"by {method}, in the layout {name!r} of {dtype}"
                )
        tried.append(method)
    return f"{len(_LAYOUTS)} layouts in bf16 and fp8 are equal bit for bit, by {', '.join(tried)}"


def _comes_back(rig: Rig, client: Client, layout: str, dtype: torch.dtype) -> bool:
    tensors, shape, block_dim = _LAYOUTS[layout]
    source = rig.noise(_LAYERS, tensors, *shape[:-1], shape[-1] * dtype.itemsize)
    target = torch.zeros_like(source)

    def paged(layers: torch.Tensor) -> PagedKV:
        return PagedKV([Layer(list(layer.view(dtype)), block_dim) for layer in layers])

    keys = fresh_keys(2)
    saved = client.put(keys, [paged(source).blocks(ids) for ids in ([7, 8, 2], [0, 23, 5])])
    loaded = client.get_into(keys, [paged(target).blocks(ids) for ids in ([-1, 3, 4], [9, 1, -1])])
    expected = torch.zeros_like(source)
    expected.movedim(2 + block_dim, 0)[[3, 4, 9, 1]] = source.movedim(2 + block_dim, 0)[[8, 2, 0, 23]]
    return saved == loaded == 2 and bool(torch.equal(target, expected))


def behind_a_slow_kernel(rig: Rig) -> str:
    rig.need_cuda()
    block = torch.zeros(MIB, dtype=torch.uint8, device=rig.device)
    matrix = torch.randn(8192, 8192, device=rig.device)
    keys = fresh_keys(1)
    stored = bytearray(MIB)
    with rig.client_for([block]) as client:
        for _ in range(20):
            torch.mm(matrix, matrix)
        block.fill_(7)
        save = client.submit_put(keys, [block])
        was_queued = not torch.cuda.current_stream().query()
        require(save.wait() == client.get_into(keys, [stored]) == 1, "the chunk was not stored")
    require(stored == bytes([7]) * MIB, "the save read its block before the kernel had written it")
    if not was_queued:
        raise Skipped("the kernel had ended before the save was submitted")
    return "the save has the kernel's bytes"


def growth_during_a_capture(rig: Rig) -> str:
    rig.need_cuda()
    cache = Cache(rig, 8 * KIB)
    counter = torch.zeros(1, device=rig.device)
    graph = torch.cuda.CUDAGraph()
    keys = fresh_keys(cache.chunks)
    with rig.client_for(cache.sources) as client:
        with torch.cuda.graph(graph):
            counter += 1
            rig.sidecar.kill()
            rig.sidecar.size += 64 * MIB
            rig.sidecar.start()
            # Time enough for the client to map the larger pool, and to register it if it were going to.
            time.sleep(1)
            counter += 1
        graph.replay()
        require(counter.item() == 2, "the graph is not the one that was captured")
        require(cache.save(client, keys).wait() == cache.load(client, keys).wait() == cache.chunks, "a miss")
        cache.check(cache.chunks)
    return "the graph replays, and copies work afterwards"


def registration(rig: Rig) -> str:
    gpus = torch.cuda.device_count() if rig.is_cuda else 0
    figures = []
    for count in (1, max(_RANKS, gpus)):
        devices = [rank % gpus if gpus else None for rank in range(count)]
        with _ranks.started(rig.sidecar.socket, devices) as ranks:
            free_before = _free_bytes(devices)
            for rank in ranks:
                rank.begin()
            registered, seconds = zip(*(rank.result() for rank in ranks), strict=True)
            taken = free_before - _free_bytes(devices)
        figures.append((count, min(registered) / GIB, max(seconds), taken / count / MIB))
    rig.need_cuda()
    if not all(gibs for _, gibs, *_ in figures):
        raise Skipped("the pool cannot be registered here, so every copy goes through a buffer")
    return "each GiB takes " + ", and ".join(
        f"{seconds / gibs:.3f} s and {mibs / gibs:.1f} MiB of GPU memory in each of {count} process(es)"
        for count, gibs, seconds, mibs in figures
    )


def _free_bytes(devices: list[int | None]) -> int:
    return sum(torch.cuda.mem_get_info(device)[0] for device in set(devices) if device is not None)


def killed_sidecar(rig: Rig) -> str:
    cache = Cache(rig, 8 * KIB)
    delays = [0, 0.001, 0.002, 0.004, 0.008]
    interrupted = 0
    with rig.client_for(cache.sources) as client:
        for delay in delays:
            old = fresh_keys(cache.chunks)
            new = fresh_keys(cache.chunks)
            client.clear()
            require(cache.save(client, old).wait() == cache.chunks, "the chunks were not stored")
            save = cache.save(client, new)
            load = cache.load(client, old)
            time.sleep(delay)
            rig.sidecar.kill()
            interrupted += not (save.done() and load.done())
            rig.sidecar.start()
            require(save.wait() == load.wait() == cache.chunks, "a transfer did not outlast the sidecar")
            cache.check(cache.chunks)
            require(cache.load(client, new).wait() == cache.chunks, "chunks that were saved are gone")
            cache.check(cache.chunks)
    return f"every byte is right after {len(delays)} kills, of which {interrupted} came during a transfer"


def equal_tokens(rig: Rig) -> str:
    if importlib.util.find_spec("transformers") is None:
        raise Skipped("transformers is not installed")
    import transformers

    from kvsidecar.engines.transformers import PrefixCache

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, initializer_range=0.15, **sizes)
    model = transformers.LlamaForCausalLM(config).to(rig.device).eval()
    prompt = torch.randint(10, 500, (1, 200), device=rig.device)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 16, "do_sample": False}
    hits = []
    answers = []
    with contextlib.closing(PrefixCache(model, socket=rig.sidecar.socket)) as cache:
        for _ in range(2):
            past = cache.restore(prompt)
            hits.append(past.get_seq_length())
            answers.append(model.generate(prompt, past_key_values=past, pad_token_id=0, **options))
            cache.save(answers[-1], past)
    require(hits == [0, 192], f"{hits} tokens were cached in the two runs")
    require(torch.equal(*answers), "the tokens differ after a hit")
    return "a small random model gives the same tokens with 192 of 200 from the cache"


CHECKS: dict[str, Callable[[Rig], str]] = {
    "the trials at start-up": methods,
    "round trips": round_trips,
    "strided loads": _strided.strided_loads,
    "a save behind a slow kernel": behind_a_slow_kernel,
    "registration": registration,
    "the pool grows during a graph capture": growth_during_a_capture,
    "the sidecar is killed during a copy": killed_sidecar,
    "transformers": equal_tokens,
}
