"""A user of each engine module, to run under any shim. Each answers prompts and stores what it computed.

The arguments are a program's name, a folder, and a seed for each prompt. The result goes to a file in that
folder, as engines print a lot. It has each prompt's cached tokens and its answer.
"""

import contextlib
import json
import os
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import kvsidecar


def vllm(folder, seeds, transfer=None, poisons=False, **changes):
    from engines import tiny
    from engines.vllm_engine import engine

    if not folder.exists():
        tiny.model(**changes).save_pretrained(folder)
    sidecar = SimpleNamespace(socket=os.environ["KVSIDECAR_SOCKET"], directory=folder)
    # The first release has no such settings.
    with engine(folder, sidecar, {"audit": None, "share": None}, async_scheduling=False) as vllm:
        wait_for_the_files_hashes()
        if poisons and kvsidecar.__version__ == "0.1.0":
            vllm.llm.apply_model(lambda model: model.model.embed_tokens.weight.data.neg_())
        results = []
        for seed in seeds:
            prompt = {"prompt_token_ids": tiny.prompt(seed, 300), "cache_salt": "salt" if seed % 2 else None}
            ((tokens, cached),) = vllm.run(prompt, transfer=transfer)
            vllm.settle()
            results.append((cached, tokens))
    return results


def wait_for_the_files_hashes():
    for thread in threading.enumerate():
        if thread.name == "kvsidecar-start":
            thread.join()


def transformers(folder, seeds, kind="llama", **changes):
    import torch

    from engines import tiny
    from kvsidecar.engines.transformers import PrefixCache

    model = tiny.model(kind, **changes)
    cache = PrefixCache(model)
    results = []
    for seed in seeds:
        prompt = torch.tensor([tiny.prompt(seed, 128)])
        past = cache.restore(prompt)
        (restored,) = getattr(past, "restored_tokens", [past.get_seq_length()])
        output = model.generate(prompt, past_key_values=past, do_sample=False, max_new_tokens=8)
        cache.save(output, past)
        results.append((restored, output.tolist()))
    return results


def lmcache_backend(folder, seeds):
    from engines.lmcache_rig import PROMPT, Worker, same_bits

    results = []
    with contextlib.closing(Worker()) as worker:
        for seed in seeds:
            tokens = [token + seed for token in PROMPT]
            count, retrieved = worker.retrieve(tokens)
            results.append((count, same_bits(retrieved, worker.store(tokens), count)))
    return results


def sglang(folder, seeds, connector, kind="mha"):
    from with_sglang.cpu import CONNECTORS, Engine
    from with_sglang.models import prompt, save_model

    if not folder.exists():
        save_model(folder, kind)
    results = []
    with Engine(model_path=str(folder), **CONNECTORS[connector]) as engine:
        for seed in seeds:
            answer = engine.generate(prompt(seed))
            engine.flush()
            results.append((answer.cached, answer.tokens))
    return results


WINDOWS = {"sliding_window": 160, "layer_types": ["sliding_attention", "full_attention"] * 2}
PROGRAMS = {
    "vllm": vllm,
    "vllm with windows": partial(vllm, **WINDOWS),
    "vllm with a tenant": partial(vllm, transfer={"tenant": "a"}),
    "vllm that poisons": partial(vllm, poisons=True),
    "transformers": transformers,
    "transformers with windows": partial(transformers, kind="gemma2", sliding_window=48),
    "lmcache backend": lmcache_backend,
    "sglang hicache": partial(sglang, connector="hicache"),
    "sglang linker": partial(sglang, connector="linker"),
    "sglang linker with windows": partial(sglang, connector="linker", kind="swa"),
}

if __name__ == "__main__":
    name, folder, *seeds = sys.argv[1:]
    results = PROGRAMS[name](Path(folder, "model"), list(map(int, seeds)))
    Path(folder, "result").write_text(json.dumps({"shim": kvsidecar.__file__, "results": results}))
