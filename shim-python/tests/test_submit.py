"""Transfers that run beside their caller, on the host."""

import os
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

import kvsidecar
from rigs.chunks import KIB, MIB, chain, payload, store, verified
from rigs.harness import eventually


def test_a_transfer_gives_what_the_blocking_call_would(client):
    keys, buffers = chain("a", 3), [bytearray(KIB) for _ in range(3)]
    save = client.submit_put(keys[:2], [payload(key, KIB) for key in keys[:2]])
    assert isinstance(save, kvsidecar.Transfer)
    assert save.wait() == save.wait(0) == 2 and save.done()
    assert client.submit_get(keys, buffers).wait(20) == 2
    assert buffers[:2] == [payload(key, KIB) for key in keys[:2]]
    with pytest.raises(ValueError, match="buffer 0 has 5 bytes"):
        client.submit_get(keys[:1], [bytearray(5)]).wait()


def test_submitting_does_not_wait_for_the_sidecar_and_a_wait_can_time_out(sidecar, client):
    sidecar.send(signal.SIGSTOP)
    save = client.submit_put(chain("a", 1), [b"data"])
    with pytest.raises(TimeoutError):
        save.wait(0.05)
    assert not save.done()
    sidecar.send(signal.SIGCONT)
    assert save.wait(20) == 1


def test_with_no_sidecar_a_transfer_misses_or_raises_as_its_client_does(sidecar):
    with sidecar.client(timeout=1.0) as strict, sidecar.client(timeout=0.2, strict=False) as lenient:
        sidecar.stop()
        assert lenient.submit_put(chain("a", 1), [b"data"]).wait() == 0
        with pytest.raises(kvsidecar.Unavailable):
            strict.submit_get(chain("a", 1), [bytearray(4)]).wait()


def test_transfers_need_no_gil(client):
    """This thread never gives the GIL up."""
    keys, data, target = chain("a", 1), payload(b"a", 9 * MIB), bytearray(9 * MIB)
    interval, deadline = sys.getswitchinterval(), time.monotonic() + 60
    sys.setswitchinterval(600)
    try:
        for submit, buffer in [(client.submit_put, data), (client.submit_get, target)]:
            transfer = submit(keys, [buffer])
            while not transfer.done():
                assert time.monotonic() < deadline
    finally:
        sys.setswitchinterval(interval)
    assert target == data


def test_saves_that_nobody_waits_for_keep_their_buffers_and_end_in_order_before_the_client_closes(
    sidecar, client
):
    keys, arrays = chain("a", 20), []
    with sidecar.client() as writer:
        sidecar.send(signal.SIGSTOP)
        for parent, key in zip([None, *keys], keys, strict=False):
            array = np.frombuffer(payload(key, MIB), np.uint8).copy()
            arrays.append(weakref.ref(array))
            writer.submit_put([key], [array], parent=parent)
        del array
        assert all(array() is not None for array in arrays)
        sidecar.send(signal.SIGCONT)
    assert verified(client, keys, MIB) == 20
    assert all(array() is None for array in arrays)


def test_a_buffer_is_let_go_once_its_transfer_is_seen_to_end(client):
    buffer = bytearray(KIB)
    save = client.submit_put(chain("a", 1), [buffer])
    with pytest.raises(BufferError):
        buffer.clear()
    eventually(save.done)
    buffer.clear()


def test_a_process_may_exit_with_transfers_under_way(sidecar):
    code = """if True:
        import os, sys, kvsidecar
        client = kvsidecar.Client(sys.argv[1], strict=True, timeout=20)
        saves = [client.submit_put([os.urandom(32)], [bytes(1 << 20)]) for _ in range(50)]
    """
    subprocess.run([sys.executable, "-c", code, sidecar.socket], check=True, timeout=60)
    eventually(lambda: sidecar.stats()["reservations"] == 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_transfers_of_its_own_and_none_of_its_parents(client):
    save = client.submit_put(chain("parent", 1), [b"data"])
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(20)
            with pytest.raises(ValueError, match="fork"):
                save.done()
            del save
            status = 1 - client.submit_put(chain("child", 1), [b"data"]).wait()
        finally:
            os._exit(status)
    assert (os.waitpid(child, 0)[1], save.wait(), client.lookup(chain("child", 1))) == (0, 1, 1)


@pytest.mark.parametrize("cached", [0, 3, 20, 39, 40])
def test_a_put_in_slices_is_one_chain_and_copies_only_what_is_new(client, cached):
    keys = chain("a", 40)
    store(client, keys[:cached], MIB)
    assert store(client, keys, MIB) == verified(client, keys, MIB) == 40
    assert client.stats()["written_bytes"] == 40 * MIB
    # Only a chain's end is evicted, so what is left of it has no gap.
    store(client, chain("b", 50), MIB)
    assert client.lookup(keys) == client.stats()["chunks"] - 50 == 14


@pytest.mark.parametrize(("parts", "kept"), [(1, 64), (2, 32)])
def test_a_put_in_slices_that_is_larger_than_the_pool_keeps_its_head(client, parts, kept):
    keys = chain("a", 100)
    store(client, keys[:10], MIB, part=0, parts=parts)
    for part in range(parts):
        assert store(client, keys, MIB, part=part, parts=parts) == kept
    assert verified(client, keys, MIB) == kept
    stats = client.stats()
    assert (stats["evictions"], stats["reservations"], stats["refused_chunks"]) == (
        0,
        0,
        parts * (100 - kept),
    )
