import logging
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvsidecar
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import eventually


def test_every_acknowledged_chunk_outlasts_kills_at_any_instant_and_no_call_fails(make_sidecar):
    sidecar = make_sidecar(page_size="4KiB").start()
    rng = random.Random(0)
    chains = []

    def write(client, name, killed):
        for number in range(20):
            # However quick a writer is, it still has a chain to write after the kill.
            if number == 19:
                killed.wait()
            keys = chain(f"{name}/{number}", 4)
            assert store(client, keys, 5000) == verified(client, keys, 5000) == 4
            chains.append(keys)

    with sidecar.client() as client, ThreadPoolExecutor(2) as threads:
        for turn in range(15):
            killed = threading.Event()
            enough = len(chains) + rng.randint(1, 20)
            writers = [threads.submit(write, client, f"{turn}/{name}", killed) for name in "ab"]
            try:
                eventually(lambda enough=enough: len(chains) >= enough)
                sidecar.stop()
            finally:
                killed.set()
            sidecar.start()
            for writer in writers:
                writer.result()
        assert len(chains) == 15 * 2 * 20
        assert all(verified(client, keys, 5000) == 4 for keys in chains)
        eventually(lambda: client.stats()["used_bytes"] == len(chains) * 4 * 8 * KIB)
    assert "damaged" not in sidecar.log()


@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
def test_one_call_waits_for_a_lost_sidecar_and_the_rest_miss_at_once(sidecar, caplog, outage):
    caplog.set_level(logging.INFO)
    keys = chain("a", 2)
    with sidecar.client(strict=False, timeout=1.0) as client:
        eventually(lambda: store(client, keys, KIB) == 2)
        client.lookup(keys, pin="before")
        caplog.clear()
        sidecar.send(outage)
        assert store(client, chain("b", 8), MIB) == 0
        # Were each of these to wait for its second, they would take five minutes.
        with ThreadPoolExecutor(1) as thread:
            calls = [
                lambda: client.lookup(keys),
                lambda: verified(client, keys, KIB),
                lambda: store(client, keys, KIB),
            ]
            assert not any(thread.map(lambda call: call(), calls * 100, timeout=60))
        client.unpin("before")
        assert (client.stats(), client.flush(), client.view(keys)) == ({}, False, [])

        sidecar.send(signal.SIGCONT) if outage == signal.SIGSTOP else sidecar.restart()
        eventually(lambda: verified(client, keys, KIB) == 2)
        eventually(lambda: client.stats()["held_bytes"] == client.stats()["pins"] == 0)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_a_client_made_before_the_sidecar_finds_it(make_sidecar):
    sidecar = make_sidecar()
    with sidecar.client(strict=False, timeout=0.2) as client:
        assert store(client, chain("a", 1), KIB) == 0
        sidecar.start()
        eventually(lambda: store(client, chain("a", 1), KIB))


def test_a_strict_client_raises_and_recovers(sidecar):
    with sidecar.client(timeout=1.0) as client:
        sidecar.stop()
        with pytest.raises(kvsidecar.Unavailable, match="did not answer"):
            client.lookup([])
        with pytest.raises(ConnectionError, match=sidecar.socket):
            sidecar.client(timeout=0.1)
        sidecar.start()
        eventually(lambda: sidecar.stats()["clients"] == 1)
        for _ in range(1000):
            try:
                assert store(client, chain("a", 1), KIB) == 1
                return
            except kvsidecar.Unavailable:
                time.sleep(0.02)
    pytest.fail("it never recovered")


def test_a_write_to_a_pool_that_was_removed_is_not_committed_to_its_successor(sidecar):
    keys = chain("a", 1)
    with sidecar.client(strict=False) as client:
        (span,) = client.reserve([KIB])
        sidecar.stop()
        os.remove(sidecar.control)
        os.remove(sidecar.pool)
        sidecar.start()
        assert client.commit(keys, [span]) == 0
        eventually(lambda: store(client, keys, KIB))
        memoryview(span)[:] = bytes(KIB)
        assert verified(client, keys, KIB) == 1


def test_clear_takes_effect_at_once_and_outlasts_a_restart(sidecar):
    odd, ours, theirs = 'a "model"\n\x1b[2J/../é', chain("ours", 3), chain("theirs", 2)
    with sidecar.client(model=odd) as client, sidecar.client(model="other") as other:
        store(client, ours, KIB)
        store(other, theirs, KIB)
        client.lookup(ours, pin="even pinned")
        assert "\x1b" not in sidecar.run("stats")
        with pytest.raises(subprocess.CalledProcessError):
            sidecar.run("clear", "--model", "unknown")
        assert sidecar.run("clear", "--model", odd) == "removed 3 chunks\n"
        for _ in range(2):
            assert (client.lookup(ours), client.lookup(theirs)) == (0, 2)
            assert client.stats()["models"] == [{"name": "other", "chunks": 2}]
            sidecar.restart()
        assert sidecar.run("clear") == "removed 2 chunks\n"
        assert sidecar.restart().stats()["used_bytes"] == 0
    assert "\x1b" not in sidecar.log()
