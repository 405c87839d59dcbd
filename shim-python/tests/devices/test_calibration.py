"""How a method is chosen at start-up."""

import logging
import sys

import numpy as np
import pytest

import kvsidecar
from devices import stand_in
from devices.stand_in import BATCH, KERNEL, SINGLE, Tensor, paged, random_bytes
from kvsidecar.layout import Layer, PagedKV
from rigs.actors import actor
from rigs.chunks import KIB, chain


def round_trip(client, name="a"):
    """Whether a chunk of 8 KiB pieces came back, and it fails if that is wrong."""
    source, target, keys = random_bytes(3, 8, 8 * KIB), np.zeros((3, 8, 8 * KIB), np.uint8), chain(name, 1)
    client.put(keys, [paged(source).blocks([0, 2, 5])])
    if not client.get_into(keys, [paged(target).blocks([6, -1, 1])]):
        return False
    assert np.array_equal(target[:, [6, 1]], source[:, [0, 5]]) and not target[:, [0, 2, 3, 4, 5, 7]].any()
    return True


@pytest.mark.parametrize(
    ("faults", "chosen", "logged"),
    [
        ({"slow_methods": BATCH | SINGLE}, "kernel", "GB/s"),
        (
            {"slow_methods": KERNEL, "corrupting_methods": BATCH},
            "single",
            "batch failed (it gave wrong bytes)",
        ),
        (
            {"slow_methods": SINGLE, "corrupting_methods": KERNEL},
            "batch",
            "kernel failed (it gave wrong bytes)",
        ),
        ({"failing_methods": KERNEL | BATCH}, "single", "cuLaunchKernel failed with CUDA error 701"),
    ],
)
def test_the_fastest_method_that_is_right_is_used_and_the_blocks_keep_their_contents(
    sidecar, driver, connect, caplog, faults, chosen, logged
):
    caplog.set_level(logging.INFO)
    client, cache = connect(sidecar), random_bytes(3, 8, 8 * KIB)
    caplog.clear()
    for name, methods in faults.items():
        setattr(driver, name, methods)
    assert client.calibrate([paged(cache).blocks([1, 3]), paged(cache).blocks([5, 7])])
    assert np.array_equal(cache, random_bytes(3, 8, 8 * KIB))
    assert len(caplog.messages) == 2
    assert all(f"use the method {chosen!r}" in line and logged in line for line in caplog.messages)

    driver.slow_methods = driver.launches = driver.batches = 0
    assert round_trip(client)
    assert (driver.launches, driver.batches) == (2 * (chosen == "kernel"), 2 * (chosen == "batch"))


@pytest.mark.parametrize(("multiprocessors", "is_worth_them"), [(10_000, True), (16, False)])
def test_a_faster_kernel_is_used_only_if_it_is_worth_the_multiprocessors_that_it_takes(
    sidecar, driver, connect, multiprocessors, is_worth_them
):
    client = connect(sidecar)
    driver.multiprocessors, driver.kernel_ms, driver.slow_methods = multiprocessors, 40, BATCH | SINGLE
    assert client.calibrate([paged(random_bytes(3, 8, 8 * KIB)).blocks([1, 3])])
    driver.launches = 0
    assert round_trip(client)
    assert driver.launches == 2 * is_worth_them


@pytest.mark.parametrize("fault", ["failing_methods", "corrupting_methods"])
def test_with_no_method_that_is_right_nothing_is_cached_and_the_log_says_so(
    sidecar, driver, connect, caplog, fault
):
    client = connect(sidecar, strict=False)
    setattr(driver, fault, KERNEL | BATCH | SINGLE)
    assert not client.calibrate([paged(random_bytes(3, 8, 8 * KIB)).blocks([1, 3])])
    assert "nothing is cached, since no load works on CUDA device 0" in caplog.text
    assert not round_trip(client)
    assert sidecar.stats()["used_bytes"] == 0


def test_layers_that_share_their_memory_are_not_taken_for_a_wrong_copy(sidecar, connect):
    shared = Layer([Tensor(random_bytes(8, 8 * KIB))])
    assert connect(sidecar).calibrate(
        [PagedKV([shared, shared]).blocks([1, 3, 3]), paged(random_bytes(1, 2, 9)).blocks([1])]
    )


def test_a_method_that_does_not_exist_is_named(client):
    with pytest.raises(ValueError, match="one of kernel, batch, single, not 'dma'"):
        client.calibrate([bytearray(8)], method="dma")


def test_without_calibration_the_copy_engines_are_used_and_may_read_the_pool_in_any_order(
    sidecar, driver, connect
):
    assert round_trip(connect(sidecar))
    assert (driver.launches, driver.batches, driver.loads_may_reorder) == (0, 2, 1)


@pytest.mark.parametrize(("version", "batches"), [(11, 0), (12, 2)])
def test_older_drivers_work(sidecar, tmp_path, version, batches):
    script = f"""
        from devices import stand_in, test_calibration
        driver = stand_in.load({str(stand_in.build(tmp_path, version))!r})
        sys.modules["torch"] = stand_in.torch_with(stand_in.Stream())
        print(test_calibration.round_trip(client), driver.batches, driver.refusals)
    """
    with actor(sidecar.socket, script) as engine:
        assert engine.hear() == f"True {batches} 0"


@pytest.mark.parametrize(("device", "hip", "name"), [("cuda", "7.1", "ROCm"), ("xpu", None, "xpu")])
def test_other_devices_are_refused_by_name_when_the_cache_is_described(
    monkeypatch, tmp_path, device, hip, name
):
    monkeypatch.setitem(sys.modules, "torch", stand_in.torch_with(stand_in.Stream(), hip))
    tensor = Tensor(random_bytes(4, 64), device)
    with pytest.raises(TypeError, match=name):
        PagedKV([Layer([tensor])])
    with kvsidecar.Client(tmp_path / "absent") as client, pytest.raises(TypeError, match=name):
        client.put(chain("a", 1), [tensor])
