"""Loads from another layout: on the host, and on a stand-in device that runs the kernel's source."""

import itertools
import logging
from functools import partial

import numpy as np
import pytest

from devices.stand_in import BATCH, KERNEL, SINGLE, Tensor, random_bytes
from kvsidecar.engines._layer.conversion import Placement, Read
from rigs.caches import ORDERS, VLLM, Engine, Model, Rank
from rigs.chunks import KIB, chain, store
from rigs.harness import eventually

TOKENS = 96
ON_HOST, ON_DEVICE = partial(Tensor, device="cpu"), Tensor
# Each has ranks, and tokens in a block and in one of vLLM's chunks.
SPLITS = [(1, 16, 48), (2, 32, 32), (8, 8, 96), (4, 48, 48), (2, 4, 16)]
MODELS = [Model(2, 4, 8), Model(3, 8, 6, 4), Model(2, 1, 16, 1), Model(1, 2, 3, 1)]


def engine(layout, split):
    ranks, block, chunk = split
    return Engine(layout, ranks, block, chunk if layout in VLLM else block)


def write(client, model, writer, name):
    """Returns the values, the kind of the chunks, and each rank's keys."""
    shape = (model.layers, 2, TOKENS, model.heads, model.width * model.item_bytes)
    values = random_bytes(*shape).view(f"i{model.item_bytes}")
    keys = [chain(f"{name} {rank}", TOKENS // writer.chunk_tokens) for rank in range(writer.ranks)]
    for number, own in enumerate(keys):
        rank = Rank(model, writer, number, TOKENS, ON_HOST)
        rank.values = values[:, :, :, rank.heads]
        assert client.put(own, rank.chunks()) == len(own)
    return values, rank.kind(), keys


@pytest.mark.parametrize("way", ["host", "kernel", "kernel through the buffer", "batch", "single"])
def test_every_pair_of_layouts_converts_bit_for_bit(make_sidecar, driver, connect, way):
    driver.registration_fails = way.endswith("buffer")
    client, wrap = connect(make_sidecar(size="16MiB", page_size="4KiB").start()), ON_DEVICE
    if way == "host":
        wrap = ON_HOST
    else:
        sample = Rank(MODELS[0], engine("nhd", SPLITS[0]), 0, TOKENS, wrap).cache.sample()
        assert client.calibrate(sample, method=way.split()[0])
    # With every other page of a full pool held, a new chunk is in many runs.
    singles = [chain(f"filler {number}", 1) for number in range(4096)]
    views = [client.view(keys) for keys in singles if store(client, keys, 4 * KIB)][::2]
    eventually(lambda: client.stats()["views"] == len(views))
    driver.launches = 0

    rng = np.random.default_rng(0)
    for layouts in itertools.product(ORDERS, ORDERS):
        model = MODELS[rng.integers(len(MODELS))]
        writer, reader = (engine(layout, SPLITS[rng.integers(len(SPLITS))]) for layout in layouts)
        values, kind, keys = write(client, model, writer, str(layouts))
        for number in {0, reader.ranks - 1}:
            rank = Rank(model, reader, number, TOKENS, wrap)
            rank.load(client, kind, keys)
            assert np.array_equal(rank.values, values[:, :, :, rank.heads]), (model, writer, reader)
    assert len(views) == 2048 and (driver.launches > 0) == way.startswith("kernel")


@pytest.mark.parametrize("wrap", [ON_HOST, ON_DEVICE])
def test_a_load_passes_over_the_blocks_that_it_is_not_given_and_cannot_leave_its_tensors(
    sidecar, connect, wrap
):
    client, model = connect(sidecar), MODELS[0]
    values, kind, keys = write(client, model, engine("LBHNC", SPLITS[0]), "a")
    rank = Rank(model, engine("nhd", (1, 32, 32)), 0, TOKENS, wrap)
    client.calibrate(rank.cache.sample(), method="kernel")

    def buffers(kind, *placement):
        (get,) = rank.cache.gets(Read(kind, keys, [0, 48], [Placement(*placement)]))
        return get.buffers

    assert client.get_into(keys[0], buffers(kind, 32, 32, rank.table[1:2])) == 2
    assert np.array_equal(rank.values[:, :, 32:64], values[:, :, 32:64])
    assert not rank.values[:, :, :32].any() and not rank.values[:, :, 64:].any()
    with pytest.raises(ValueError, match="past the end of its tensor"):
        buffers(kind, 0, 32, [3])
    with pytest.raises(ValueError, match="ends past its chunk"):
        buffers(kind._replace(shard_bytes=kind.shard_bytes - 1), 0, 32, [0])
    with pytest.raises(ValueError, match="but its chunk has"):
        client.get_into(keys[0], buffers(kind._replace(shard_bytes=kind.shard_bytes + 1), 0, 32, [0]))
    with pytest.raises(ValueError, match="cannot be stored"):
        client.put(chain("b", 2), buffers(kind, 0, 32, rank.table))


def test_strided_loads_have_trials_of_their_own(sidecar, driver, connect, caplog):
    caplog.set_level(logging.INFO)
    client, model = connect(sidecar, strict=False), MODELS[0]
    values, kind, keys = write(client, model, engine("LBHNC", SPLITS[0]), "a")
    rank = Rank(model, engine("nhd", SPLITS[0]), 0, TOKENS, ON_DEVICE)
    rank.values = ~values
    driver.corrupting_methods, driver.slow_methods = KERNEL, SINGLE
    assert client.calibrate(rank.cache.sample())
    assert np.array_equal(rank.values, ~values)
    (line,) = [line for line in caplog.messages if "registered" not in line]
    assert "strided loads on CUDA device 0 use the method 'batch'" in line and "kernel failed" in line

    driver.corrupting_methods, driver.slow_methods = KERNEL | BATCH | SINGLE, 0
    assert not client.calibrate(rank.cache.sample())
    driver.corrupting_methods = 0
    (get,) = rank.cache.gets(Read(kind, keys, [0, 48], [Placement(0, 16, rank.table)]))
    assert client.get_into(get.keys, get.buffers) == 0
    assert client.put(chain("own", 6), rank.chunks()) == 6
