"""The gather kernel: its PTX, and its own source compiled for the host. Neither shows that a GPU runs it."""

import subprocess
import sys

import numpy as np
import pytest

from devices.stand_in import Tensor, paged, random_bytes
from kvsidecar.layout import Layer, PagedKV
from rigs import ptx
from rigs.chunks import KIB, chain, store


def test_the_shipped_ptx_is_what_the_source_compiles_to():
    compiled = subprocess.run([sys.executable, ptx.__file__], check=True, stdout=subprocess.PIPE, text=True)
    assert ptx.PTX.read_text().strip() == compiled.stdout.strip(), "run scripts/build-ptx"


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_100"])
def test_the_ptx_assembles_with_all_its_values_in_registers(chip, tmp_path):
    command = [ptx.NVIDIA / "cuda_nvcc/bin/ptxas", "--verbose", "--gpu-name", chip, ptx.PTX]
    report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr
    assert f"entry function 'move_rows' for '{chip}'" in report
    assert " 0 bytes stack frame" in report


class Layout:
    """Layers of random shapes in one array, each with its own gaps and order of dimensions."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.unit = int(rng.choice([1, 2, 4, 16, 16, 16]))
        self.blocks = int(rng.integers(9, 20))
        self.tables = int(rng.integers(1, 3))
        self.layers = []
        self.nbytes = 0
        for _ in range(rng.integers(1, 4)):
            outer = [self.blocks, *rng.integers(1, 4, rng.integers(0, 3))]
            order = rng.permutation(len(outer))
            width = self.unit * int(rng.choice([1, 3, 37, 512, 1400]))
            padded = [*np.take(outer, order), width + self.unit * int(rng.integers(0, 2))]
            self.layers.append(
                (self.nbytes, padded, width, int(np.argmin(order)), int(rng.integers(self.tables)))
            )
            self.nbytes += int(np.prod(padded)) + self.unit

    def over(self, memory, device):
        layers = []
        for start, padded, width, block_dim, table in self.layers:
            array = memory[start : start + np.prod(padded)].reshape(padded)[..., :width]
            layers.append(Layer([Tensor(array, device)], block_dim, table))
        return PagedKV(layers)

    def chunks(self, rng, skipping):
        """For each of three chunks, and each table, the ids of up to three blocks."""
        ids = np.array([rng.permutation(self.blocks)[:9] for _ in range(self.tables)])
        ids[rng.random(ids.shape) < skipping] = -1
        return [[table[3 * chunk :][: chunk + 1].tolist() for table in ids] for chunk in range(3)]


@pytest.mark.parametrize("is_registered", [True, False], ids=["directly", "through the buffer"])
@pytest.mark.parametrize("method", ["kernel", "batch", "single"])
def test_each_method_moves_the_bytes_that_the_cpu_does_on_generated_layouts(
    make_sidecar, driver, connect, method, is_registered
):
    driver.registration_fails = not is_registered
    client = connect(make_sidecar(size="8MiB", page_size="4KiB").start())
    assert client.calibrate([paged(random_bytes(1, 4, 64)).blocks([1, 3])], method=method)
    # With every other chunk gone from a full pool, a new one is in many runs.
    singles = [chain(f"filler {number}", 1) for number in range(680)]
    views = [client.view(keys) for keys in singles if store(client, keys, 12 * KIB)][::2]
    before = driver.launches, driver.batches

    for seed in range(60):
        layout, rng = Layout(seed), np.random.default_rng(seed)
        memory = random_bytes(layout.nbytes, seed=seed)
        saved, loaded = layout.chunks(rng, skipping=0), layout.chunks(rng, skipping=0.2)
        stored, filled = {}, {}
        for device in ("cpu", "cuda"):
            keys, source = chain(f"{device} {seed}", 3), layout.over(memory, device)
            assert client.put(keys, [source.blocks(*tables) for tables in saved]) == 3
            spans = client.view(keys)
            stored[device] = [bytearray(span.nbytes) for span in spans]
            client.read(spans, stored[device])
            filled[device] = random_bytes(layout.nbytes, seed=1000)
            target = layout.over(filled[device], device)
            assert client.get_into(keys, [target.blocks(*tables) for tables in loaded]) == 3
        assert stored["cuda"] == stored["cpu"], f"seed {seed}"
        assert np.array_equal(filled["cuda"], filled["cpu"]), f"seed {seed}"
    assert len(views) == 340
    assert (driver.launches > before[0], driver.batches > before[1]) == (
        method == "kernel",
        method == "batch",
    )


def test_a_ranks_share_of_a_long_prompt_of_a_large_model_is_one_launch(sidecar, driver, connect):
    """It has the pieces of 32,000 tokens of a 70B model on 8 ranks, though each is smaller."""
    client, keys = connect(sidecar), chain("long", 250)
    source, target = random_bytes(80, 2000, 16), np.zeros((80, 2000, 16), np.uint8)
    tables = np.random.default_rng(0).permutation(2000).reshape(250, 8).tolist()
    from_kv, to_kv = paged(source), paged(target)
    assert client.calibrate([from_kv.blocks(tables[0])], method="kernel")
    assert client.put(keys, [from_kv.blocks(table) for table in tables]) == 250
    driver.launches = driver.singles = 0
    assert client.get_into(keys, [to_kv.blocks(table) for table in tables]) == 250
    assert np.array_equal(source, target)
    assert (driver.launches, driver.singles, driver.batches) == (1, 1, 0), (
        "the one copy is the launch's table"
    )


def test_more_pieces_than_a_table_holds_take_several_launches(sidecar, driver, connect):
    client, keys = connect(sidecar), chain("many", 1)
    source, target = random_bytes(1, 500_000, 2), np.zeros((1, 500_000, 2), np.uint8)
    ids = np.random.default_rng(0).permutation(500_000).tolist()
    assert client.calibrate([paged(source).blocks(ids[:9])], method="kernel")
    driver.launches = 0
    assert (
        client.put(keys, [paged(source).blocks(ids)])
        == client.get_into(keys, [paged(target).blocks(ids)])
        == 1
    )
    assert np.array_equal(source, target)
    assert driver.launches == 4
