"""When the pool is registered with the driver, and what copies do until then."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from devices.stand_in import Tensor, paged, random_bytes
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.settings import Settings
from rigs.chunks import KIB, MIB, chain
from rigs.harness import eventually

GIB = 1024 * MIB
# Several of the background thread's turns. A longer wait could only find more.
WHILE = 0.4


def round_trip(client, name, size=100 * KIB):
    source, target, keys = random_bytes(size), np.zeros(size, np.uint8), chain(name, 1)
    assert client.put(keys, [Tensor(source)]) == client.get_into(keys, [Tensor(target)]) == 1
    assert np.array_equal(source, target)


def grown(sidecar, size):
    eventually(lambda: sidecar.stats()["capacity_bytes"] == size, 120)
    return sidecar


def enlarge(sidecar, client, size):
    grown(sidecar.restart(size=size), size)
    eventually(lambda: client._connection.pool()[1] == size)


def test_the_pool_is_registered_on_the_thread_that_makes_the_client_and_given_back_on_closing(
    sidecar, driver, connect
):
    client = connect(grown(sidecar, 64 * MIB))
    assert (driver.registered, driver.last_registering_thread) == (1, threading.get_native_id())
    assert client.calibrate([paged(random_bytes(1, 4, 64)).blocks([1])])
    round_trip(client, "a")
    client.close()
    assert (driver.registered, driver.allocations) == (0, 0)


def test_start_up_waits_for_a_pool_that_is_still_growing_and_logs_what_it_cost(make_sidecar, connect, caplog):
    caplog.set_level(logging.INFO)
    client = connect(make_sidecar(size=2 * GIB).start(), timeout=30)
    assert client._connection.registered_bytes() == 2 * GIB
    (line,) = caplog.messages
    assert "2048 of the pool's 2048 MiB" in line and "4 MiB of GPU memory" in line


def test_registration_leaves_the_engine_the_memory_that_it_needs(make_sidecar, driver, caplog):
    sidecar = grown(make_sidecar(size=GIB + 64 * MIB).start(), GIB + 64 * MIB)
    # What the engine is promised, the spare, and the page tables of one GiB.
    driver.free_kib = (1000 + 256 + 2) * KIB
    with EngineClient("model", Settings(socket=sidecar.socket)) as client:
        client.register(0, promised_bytes=1000 * MIB)
        filler = client.reserve([GIB - 10 * MIB])
        round_trip(client, "a", 30 * MIB)
        time.sleep(WHILE)
        assert (len(filler), client._connection.registered_bytes()) == (1, GIB)
        del filler
    assert driver.free_kib == (1000 + 256) * KIB
    assert "has 1256 MiB free, and the engine needs 1256 MiB" in caplog.text


def test_what_is_registered_while_an_engine_serves_goes_in_small_pieces(sidecar, driver):
    with EngineClient("model", Settings(socket=grown(sidecar, 64 * MIB).socket)) as client:
        client.register(0)
        enlarge(sidecar, client, 128 * MIB)
        driver.largest_registration_mib = 0
        round_trip(client, "a")
        eventually(lambda: client._connection.registered_bytes() == 128 * MIB and driver.registered == 16)
        assert driver.largest_registration_mib == 8
        round_trip(client, "b", 70 * MIB)
    assert driver.registered == 0


def test_a_pool_that_grows_during_a_capture_is_registered_after_the_first_real_step(sidecar, driver, connect):
    client = connect(grown(sidecar, 64 * MIB))
    driver.capturing = 1
    enlarge(sidecar, client, 128 * MIB)
    assert client.lookup(chain("a", 1)) == 0
    time.sleep(WHILE)
    assert driver.broken_captures == 0
    driver.capturing = 0

    round_trip(client, "a")
    eventually(lambda: client._connection.registered_bytes() == 128 * MIB and driver.registered == 1)


def test_a_pause_waits_for_the_piece_in_hand_and_lasts_until_bytes_next_move(make_sidecar, driver, connect):
    sidecar = grown(make_sidecar().start(), 64 * MIB)
    client = connect(sidecar, cuda_device=None)
    driver.registration_hangs_after = 0
    round_trip(client, "a")
    eventually(lambda: driver.registering)
    with ThreadPoolExecutor(1) as thread:
        paused = thread.submit(client.pause_registration)
        time.sleep(WHILE)
        was_early = paused.done()
        driver.registration_hangs_after = -1
    assert not was_early

    driver.capturing = 1
    enlarge(sidecar, client, 128 * MIB)
    time.sleep(WHILE)
    driver.capturing = 0
    client.view(chain("a", 1))
    eventually(lambda: client._connection.registered_bytes() == 128 * MIB)


def test_a_pause_gives_up_on_a_registration_that_hangs(sidecar, driver, connect, caplog):
    client = connect(sidecar, cuda_device=None, timeout=0.25, strict=False)
    driver.registration_hangs_after = 0
    eventually(lambda: client.put(chain("a", 1), [Tensor(random_bytes(8))]) and driver.registering)
    client.pause_registration()
    assert driver.registering and "registering a piece of the pool has taken over 7.5s" in caplog.text


@pytest.mark.parametrize("method", ["kernel", "batch"])
def test_no_copy_waits_for_the_rest_of_the_pool_to_be_registered(make_sidecar, driver, connect, method):
    client = connect(grown(make_sidecar(size=GIB + 64 * MIB).start(), GIB + 64 * MIB), cuda_device=None)
    assert client.calibrate([paged(random_bytes(1, 4, 64)).blocks([1])], method=method)
    driver.registration_hangs_after = 1
    filler = client.reserve([GIB - 10 * MIB])
    # Each chunk lies in both pieces, and what it has in the second is too much for the buffer.
    round_trip(client, "a", 70 * MIB)
    eventually(lambda: driver.registered == driver.registering == 1)
    round_trip(client, "b", 70 * MIB)
    assert (len(filler), driver.registering) == (1, 1)

    driver.registration_hangs_after = -1
    eventually(lambda: driver.registered == 2)
    round_trip(client, "c", 70 * MIB)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("registration_fails", "CUDA error 2"), ("registration_is_elsewhere", "host's address")],
)
def test_a_pool_that_cannot_be_registered_is_used_all_the_same_with_one_warning(
    sidecar, driver, connect, caplog, fault, cause
):
    setattr(driver, fault, 1)
    client = connect(grown(sidecar, 64 * MIB))
    round_trip(client, "a")
    time.sleep(WHILE)
    round_trip(client, "b")
    (warning,) = caplog.messages
    assert "cannot be registered" in warning and cause in warning
    assert driver.registered == 0
