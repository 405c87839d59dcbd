"""The order of a device's copies, and what happens when one fails or never ends."""

import gc
import weakref

import numpy as np
import pytest

import kvsidecar
from devices.stand_in import BATCH, Event, Tensor, random_bytes
from rigs.chunks import KIB, MIB, chain, turn_over
from rigs.harness import eventually


def is_running(transfer):
    with pytest.raises(TimeoutError, match="has not ended"):
        transfer.wait(0.2)
    return not transfer.done()


def test_a_save_waits_for_the_step_that_wrote_its_blocks_and_for_no_later_one(sidecar, stream, connect):
    client, block, keys = connect(sidecar), np.zeros(8 * KIB, np.uint8), chain("a", 2)
    # This save is in the way, so that the next is started only after a later step has been launched.
    earlier = client.submit_put(keys[:1], [Tensor(block)], after=(gate := Event()))
    stream.launch(lambda: block.fill(7))
    save = client.submit_put(keys[1:], [Tensor(block)], parent=keys[0])
    stream.launch(lambda: pytest.fail("the later step never runs"))
    gate.happen()
    assert earlier.wait(20) == 1 and is_running(save)
    stream.run_next_kernel()
    assert save.wait(20) == 1
    assert bytes(client.view(keys)[1]) == bytes([7]) * 8 * KIB


def test_a_load_writes_nothing_before_its_event_and_keeps_its_chunk_meanwhile(sidecar, connect):
    client, target, keys = connect(sidecar), np.zeros(MIB, np.uint8), chain("a", 1)
    client.put(keys, [random_bytes(MIB)])
    load = client.submit_get(keys, [Tensor(target)], after=(event := Event()))
    eventually(lambda: sidecar.stats()["views"] == 1)
    turn_over(client, "other", 128 * MIB)
    assert is_running(load) and not target.any()
    event.happen()
    assert load.wait(20) == 1 and np.array_equal(target, random_bytes(MIB))


def test_loads_go_on_beside_a_save_on_two_streams_that_last(sidecar, driver, connect):
    client, source = connect(sidecar), random_bytes(64 * KIB)
    client.put(chain("old", 1), [Tensor(source)])
    driver.saves_hang = 1
    save = client.submit_put(chain("new", 1), [Tensor(source)])
    eventually(lambda: driver.batches == 2)
    for _ in range(5):
        target = np.zeros_like(source)
        assert client.submit_get(chain("old", 1), [Tensor(target)]).wait(20) == 1
        assert np.array_equal(target, source)
    assert is_running(save) and client.lookup(chain("new", 1)) == 0, "it commits only once the device is done"
    driver.saves_hang = 0
    assert (save.wait(20), driver.streams) == (1, 2)


def test_a_transfer_that_is_under_way_does_not_break_a_capture(sidecar, driver, connect):
    client = connect(sidecar)
    save = client.submit_put(chain("a", 1), [Tensor(random_bytes(KIB))], after=(event := Event()))
    client.pause_registration()
    driver.capturing = 1
    event.happen()
    assert save.wait(20) == 1


def test_a_copy_that_fails_stores_nothing_and_holds_nothing(sidecar, driver, connect):
    client, keys = connect(sidecar), chain("a", 1)
    driver.failing_methods = BATCH
    with pytest.raises(kvsidecar.Unavailable, match="cuMemcpyBatchAsync failed with CUDA error 801"):
        client.put(keys, [Tensor(random_bytes(KIB))])
    eventually(lambda: sidecar.stats()["used_bytes"] == 0)
    driver.failing_methods = 0
    assert client.put(keys, [Tensor(random_bytes(KIB))]) == 1


@pytest.fixture
def impatient(sidecar, connect):
    """It waits 15 s for the device."""
    client = connect(sidecar, timeout=0.5, strict=False)
    eventually(lambda: client.put(chain("a", 1), [bytes(KIB)]))
    return client


def test_an_event_that_never_happens_ends_as_a_miss(sidecar, impatient, caplog):
    assert impatient.submit_put(chain("b", 1), [Tensor(random_bytes(KIB))], after=Event()).wait(60) == 0
    assert "the work before a copy on CUDA device 0 took over 15s" in caplog.text
    eventually(lambda: sidecar.stats()["reservations"] == 0)


def test_a_copy_that_never_ends_times_out_and_keeps_all_that_the_device_may_touch(sidecar, driver, impatient):
    driver.loads_hang = 1
    target = Tensor(np.zeros(KIB, np.uint8))
    load, kept = impatient.submit_get(chain("a", 1), [target]), weakref.ref(target)
    with pytest.raises(TimeoutError, match="may still touch its buffers"):
        load.wait()
    assert not load.done()
    assert impatient.put(chain("b", 1), [target]) == 0, "the device is out of use"
    del target, load
    impatient.close()
    gc.collect()
    assert kept() is not None and sidecar.stats()["views"] == 1


def test_a_save_that_never_ends_gives_its_blocks_back_and_keeps_its_pages(sidecar, driver, impatient):
    driver.saves_hang = 1
    save = impatient.submit_put(chain("b", 1), [Tensor(random_bytes(KIB))])
    eventually(save.done, 60)
    with pytest.raises(TimeoutError):
        save.wait()
    assert (sidecar.stats()["chunks"], sidecar.stats()["reservations"]) == (1, 1)


@pytest.mark.parametrize(
    ("after", "error", "message"),
    [
        (7, TypeError, "torch.cuda.Event, not int"),
        (type("Unrecorded", (), {"cuda_event": 0})(), ValueError, "has not been recorded"),
    ],
)
def test_after_must_be_a_recorded_event(client, after, error, message):
    with pytest.raises(error, match=message):
        client.submit_put(chain("a", 1), [b"x"], after=after)
