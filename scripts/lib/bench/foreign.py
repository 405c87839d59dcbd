"""One rank loads a prompt that an engine like its own has stored, and then from other kinds."""

import os
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import kvsidecar
from bench.tables import print_rates
from bench.timing import fresh_keys, require, timed
from bench.workload import MIB
from rigs.caches import Engine, Model, Rank
from rigs.harness import Sidecar, eventually

LIKE = "a like engine"
BATCH, POOL, ROUNDS = 128 * MIB, 3 << 30, 11
SHAPES = {"Llama-8B": (Model(32, 8, 128), 1), "Llama-70B": (Model(80, 8, 128), 4)}


def main() -> None:
    for name, (model, ranks) in SHAPES.items():
        vllm, sglang = Engine("LBNHC", ranks, 16, 128), Engine("nhd", ranks, 64, 64)
        writers = {
            f"vLLM on {2 * ranks} ranks": Engine("LBNHC", 2 * ranks, 16, 128),
            "vLLM, head-major, blocks of 64": Engine("LBHNC", ranks, 64, 128),
        }
        if ranks > 1:
            writers[f"vLLM on {ranks // 2} ranks"] = Engine("LBNHC", ranks // 2, 16, 128)
        compare(f"{name}, vLLM on {ranks}", model, vllm, writers | {"SGLang": sglang})
        writers = {f"SGLang on {2 * ranks} ranks": Engine("nhd", 2 * ranks, 64, 64), "vLLM": vllm}
        compare(f"{name}, SGLang on {ranks}", model, sglang, writers)


def compare(title: str, model: Model, reader: Engine, writers: dict[str, Engine]) -> None:
    """Working out the addresses is part of the timed call."""
    token_bytes = model.layers * 2 * model.heads // reader.ranks * model.width * model.item_bytes
    tokens = BATCH // token_bytes // 128 * 128
    target = Rank(model, reader, 0, tokens, torch.from_numpy)
    shape = (model.layers, 2, tokens, model.heads, model.width)
    values = np.frombuffer(os.urandom(2 * int(np.prod(shape))), np.int16).reshape(shape)
    with Sidecar(size=POOL) as sidecar, sidecar.start().client(timeout=30) as client:
        eventually(lambda: client.stats()["capacity_bytes"] == POOL, 120)

        def store(writer: Engine) -> tuple[Rank, list[list[bytes]]]:
            keys = [fresh_keys(tokens // writer.chunk_tokens) for _ in range(writer.ranks)]
            for number in range(max(1, writer.ranks // reader.ranks)):
                rank = Rank(model, writer, number, tokens, torch.from_numpy)
                rank.values = values[:, :, :, rank.heads]
                client.put(keys[number], rank.chunks())
            return rank, keys

        own = store(reader)[1][0]
        loads: dict[str, Callable[[], object]] = {LIKE: partial(_load_own, client, own, target)}
        for name, writer in writers.items():
            rank, keys = store(writer)
            loads[name] = partial(target.load, client, rank.kind(), keys)
        for name, load in loads.items():
            target.values = ~values[:, :, :, target.heads]
            load()
            require(np.array_equal(target.values, values[:, :, :, target.heads]), f"{name} gave wrong bytes")
        rates: dict[str, list[float]] = {name: [] for name in loads}
        for _ in range(ROUNDS):
            for name in random.sample(list(loads), len(loads)):
                rates[name].append(tokens * token_bytes / timed(loads[name])[0] / 1e9)
    print_rates(title, {"load": rates}, LIKE)


def _load_own(client: kvsidecar.Client, keys: list[bytes], target: Rank) -> None:
    require(client.get_into(keys, target.chunks()) == len(keys), "a like engine's chunks were gone")
