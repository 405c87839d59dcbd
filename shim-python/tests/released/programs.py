"""A user of each engine module, to run under either shim. Each answers a prompt and stores what it computed.

The arguments are a program's name and a folder. The result goes to a file there, as engines print a lot.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import kvsidecar


def vllm(folder, **changes):
    from engines import tiny
    from engines.vllm_engine import engine

    if not folder.exists():
        tiny.model(**changes).save_pretrained(folder)
    sidecar = SimpleNamespace(socket=os.environ["KVSIDECAR_SOCKET"], directory=folder)
    with engine(folder, sidecar, enable_prompt_embeds=True, async_scheduling=False) as vllm:
        embeddings = tiny.model().model.embed_tokens.weight[:300].detach()
        salted = {"prompt_token_ids": tiny.prompt(1, 300), "cache_salt": "salt"}
        answers = vllm.run(tiny.prompt(0, 300), salted, {"prompt_embeds": embeddings})
        vllm.settle()
    return sum(cached for _, cached in answers), [tokens for tokens, _ in answers]


def transformers(folder, *kind, **changes):
    from engines.test_transformers import answer, tiny
    from kvsidecar.engines.transformers import PrefixCache

    model = tiny.model(*kind, **changes)
    restored, output = answer(model, PrefixCache(model))
    return restored, output.tolist()


def lmcache_backend(folder):
    from engines.lmcache_rig import Worker, same_bits

    with contextlib.closing(Worker()) as worker:
        count, retrieved = worker.retrieve()
        return count, same_bits(retrieved, worker.store(), count)


def lmcache_l2(folder):
    from engines.test_lmcache_server import PLAIN, Adapter, object_keys

    is_released = kvsidecar.__file__.startswith(os.environ["KVSIDECAR_DEV_RELEASED"])
    adapter = Adapter() if is_released else Adapter(**PLAIN)
    keys = object_keys(3, cache_salt="salt")
    loaded = adapter.load(keys)
    return len(loaded), adapter.store(keys).is_successful()


def sglang(folder, connector, kind="mha"):
    from with_sglang.cpu import CONNECTORS, Engine
    from with_sglang.models import prompt, save_model

    if not folder.exists():
        save_model(folder, kind)
    with Engine(model_path=str(folder), **CONNECTORS[connector]) as engine:
        answer = engine.generate(prompt(1))
        engine.flush()
    return answer.cached, answer.tokens


WINDOWS = {"sliding_window": 160, "layer_types": ["sliding_attention", "full_attention"] * 2}
PROGRAMS = {
    "vllm": vllm,
    "vllm with windows": lambda folder: vllm(folder, **WINDOWS),
    "transformers": transformers,
    "transformers with windows": lambda folder: transformers(folder, "gemma2", sliding_window=48),
    "lmcache backend": lmcache_backend,
    "lmcache l2": lmcache_l2,
    "sglang hicache": lambda folder: sglang(folder, "hicache"),
    "sglang linker": lambda folder: sglang(folder, "linker"),
    "sglang linker with windows": lambda folder: sglang(folder, "linker", "swa"),
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    cached, output = PROGRAMS[name](folder / "model")
    (folder / "result").write_text(
        json.dumps({"shim": kvsidecar.__file__, "cached": cached, "output": output})
    )
