"""The settings change while the sidecar serves."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
import zmq

from kvsidecar import Client
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import BINARY, eventually, free_port
from rigs.reloading import Configured
from rigs.tiered import key_file, tier
from wire import connect


@pytest.fixture
def live(make_sidecar, tmp_path):
    return Configured(make_sidecar(), tmp_path / "kvsidecar.toml", size="32MiB").start()


def test_sighup_reloads_and_the_process_keeps_its_id_its_name_and_its_chunks(sidecar, client):
    keys = chain("a", 8)
    store(client, keys, MIB)
    sidecar.send(signal.SIGHUP)
    eventually(lambda: client.stats()["epoch"] == 2)
    assert sidecar.process.poll() is None and "reloading" in sidecar.log()
    assert Path(f"/proc/{sidecar.process.pid}/comm").read_text() == "kvsidecar\n"
    assert verified(client, keys, MIB) == 8


def test_a_storm_of_signals_ends_no_process_and_a_stop_among_them_is_not_lost(sidecar, client):
    while client.stats()["epoch"] < 5:
        sidecar.send(signal.SIGHUP)
    sidecar.send(signal.SIGHUP)
    assert sidecar.stop(signal.SIGTERM) == 0


def test_a_changed_file_is_taken_with_no_signal_even_when_a_link_is_swapped(live, tmp_path):
    with live.sidecar.client() as client:
        store(client, chain("a", 8), MIB, tenant="a")
        store(client, chain("b", 8), MIB, tenant="b")
        # The kubelet updates a ConfigMap in this way.
        (tmp_path / "new").write_text('size = "48MiB"\nquota = ["a=3MiB"]\n')
        (tmp_path / "link").symlink_to(tmp_path / "new")
        (tmp_path / "link").rename(live.path)
        eventually(lambda: client.stats()["size_bytes"] == 48 * MIB)
        assert verified(client, chain("a", 8), MIB, tenant="a") == 3
        assert verified(client, chain("b", 8), MIB, tenant="b") == 8


def test_an_age_limit_applies_to_the_chunks_that_are_there(live):
    with live.sidecar.client() as client:
        store(client, chain("a", 4), MIB)
        live.reload(max_age="1s")
        eventually(lambda: client.lookup(chain("a", 4)) == 0)


def test_a_smaller_pool_keeps_all_that_fits_and_gives_its_memory_back(live):
    with live.sidecar.client() as client:
        store(client, chain("gone", 20), MIB)
        store(client, chain("a", 8), MIB)
        client.remove(chain("gone", 20))
        live.reload(size="8MiB")
        assert verified(client, chain("a", 8), MIB) == 8
        assert live.sidecar.pool.stat().st_size == 8 * MIB


def test_a_tier_that_is_added_gets_what_the_pool_has_and_the_others_are_not_written_again(
    live, tmp_path, make_sidecar
):
    first, second = (f"file://{tmp_path}/{name}?size=1GiB" for name in ("first", "second"))
    keys = chain("a", 6)
    with live.sidecar.client() as client:
        store(client, keys, MIB)
        live.reload(tier=[first])
        assert client.flush()
        live.reload(tier=[second, first])
        assert client.flush()
    assert [tier(live.sidecar, index)["written_chunks"] for index in (0, 1)] == [6, 0]
    live.sidecar.stop()
    for url in (first, second):
        with make_sidecar(tier=url, tier_deadline="7s").start().client() as client:
            assert verified(client, keys, MIB) == 6


def test_a_changed_key_file_is_taken_with_no_signal(live, tmp_path, make_sidecar):
    url, keys = f"file://{tmp_path}/tier?size=1GiB", key_file(tmp_path, "old")
    live.reload(tier=[url], tier_key_file=str(keys))
    key_file(tmp_path, "new", "old").rename(keys)
    with live.sidecar.client() as client:
        eventually(lambda: client.stats()["epoch"] == 3)
        store(client, chain("a", 2), MIB)
        assert client.flush()
    live.sidecar.stop()
    reader = make_sidecar(tier=url, tier_deadline="7s", tier_key_file=key_file(tmp_path, "new")).start()
    with reader.client() as client:
        assert verified(client, chain("a", 2), MIB) == 2


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('size = "8MiB"\nqouta = ["a=1MiB"]', 'the nearest valid key is "quota"'),
        ('size = "8 apples"', "a size is a number"),
        ('size = "8MiB"\ntier = ["file:///nowhere"]', "it needs a size cap"),
        ('size = "8MiB"\ntier-key-file = "/nowhere"', "/nowhere"),
        ('size = "900TiB"\npage-size = "1GiB"', "lower --size"),
        ('size = "8MiB"\npool-offset = "2MiB"', "only with a restart"),
        ("", "is empty"),
        (None, "cannot read the config file"),
    ],
)
def test_a_bad_file_changes_nothing_and_says_why(live, text, reason):
    keys = chain("a", 20)
    with live.sidecar.client() as client:
        store(client, keys, MIB)
        live.path.unlink() if text is None else live.path.write_text(text)
        live.sidecar.send(signal.SIGHUP)
        assert reason in eventually(lambda: client.stats()["refused_settings"])
        assert "the new settings are refused" in live.sidecar.log()
        assert (client.stats()["epoch"], verified(client, keys, MIB)) == (1, 20)


def test_a_refusal_ends_when_the_file_is_put_back_or_what_it_names_has_come(live, tmp_path):
    with live.sidecar.client() as client:
        live.write(size="8 apples")
        eventually(lambda: client.stats()["refused_settings"])
        health = [BINARY, "health"]
        variables = {"KVSIDECAR_CONFIG": str(live.path)}
        live.path.write_text(f'socket = "{live.sidecar.socket}"\nsize = "8 apples"')
        subprocess.run(health, env=variables, check=True)
        live.write(size="32MiB")
        eventually(lambda: not client.stats()["refused_settings"])
        assert client.stats()["epoch"] == 1

        live.write(tier_key_file=str(tmp_path / "late"))
        eventually(lambda: client.stats()["refused_settings"])
        key_file(tmp_path, "a").rename(tmp_path / "late")
        eventually(lambda: client.stats()["epoch"] == 2)
        assert client.stats()["refused_settings"] is None


def test_settings_that_pass_the_checks_but_do_not_start_give_way_to_the_earlier_ones(make_sidecar, tmp_path):
    port = free_port()
    live = Configured(make_sidecar(), tmp_path / "kvsidecar.toml", size="32MiB", http=f"127.0.0.1:{port}")
    with live.start().sidecar.client() as client, socket.create_server(("127.0.0.2", port)):
        store(client, chain("a", 4), MIB)
        live.write(http=f"127.0.0.2:{port}")
        assert "cannot listen" in eventually(lambda: client.stats()["refused_settings"])
        assert verified(client, chain("a", 4), MIB) == 4
        socket.create_connection(("127.0.0.1", port)).close()
        time.sleep(1.5)
        assert client.stats()["epoch"] == 2


def test_a_view_keeps_the_pool_from_shrinking_and_no_client_is_disturbed(live):
    with live.sidecar.client() as holder, live.sidecar.client() as other:
        store(holder, chain("a", 20), MIB)
        views = holder.view(chain("a", 1))
        live.write(size="8MiB")
        while not other.stats()["refused_settings"]:
            assert verified(other, chain("a", 20), MIB) == 20
        assert "a client has held views" in other.stats()["refused_settings"]
        views.clear()
        live.reload()
        assert other.stats()["size_bytes"] == 8 * MIB


def test_a_paused_client_delays_a_smaller_pool_while_the_sidecar_stays_healthy(live):
    program = (
        "import kvsidecar, sys; c = kvsidecar.Client(sys.argv[1], strict=True); print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, live.sidecar.socket]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as paused:
        paused.stdout.readline()
        paused.send_signal(signal.SIGSTOP)
        try:
            live.write(size="8MiB")
            eventually(lambda: live.sidecar.run("health") == "" and live.sidecar.stats()["bad_requests"])
            assert live.sidecar.stats()["size_bytes"] == 32 * MIB
        finally:
            paused.kill()
    eventually(lambda: "resized the pool" in live.sidecar.log())


def test_settings_from_a_pipe_are_not_read_twice(make_sidecar, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    sidecar = make_sidecar(config=pipe)
    del sidecar.settings["size"]
    sidecar.launch()
    pipe.write_text('size = "8MiB"')
    with sidecar.client(strict=False) as client:
        eventually(client.stats)
        sidecar.send(signal.SIGHUP)
        eventually(lambda: client.stats().get("epoch") == 2)
        assert client.stats()["size_bytes"] == 8 * MIB


def test_a_client_whose_welcome_is_overtaken_by_a_resize_fails_no_call(live):
    path = live.sidecar.socket + "-relayed"

    def first_call():
        with Client(path, strict=True, timeout=60) as client:
            return client.stats()["size_bytes"]

    with zmq.Context() as context, context.socket(zmq.ROUTER) as relay, ThreadPoolExecutor() as threads:
        relay.bind(f"ipc://{path}")
        size, has_resized = threads.submit(first_call), False
        while not size.done():
            if not relay.poll(10):
                continue
            sender, request = relay.recv_multipart()
            with connect(live.sidecar) as onward:
                onward.send(request)
                reply = onward.recv()
            if not has_resized:
                live.reload(size="16MiB")
                has_resized = True
            relay.send_multipart([sender, reply])
    assert size.result() == 16 * MIB


def test_100_reloads_that_change_the_size_under_load_give_no_wrong_byte_and_fail_no_request(
    make_sidecar, tmp_path
):
    url = f"file://{tmp_path}/tier?size=64MiB&compress=on"
    sidecar = make_sidecar(tier_deadline="7s")
    live = Configured(sidecar, tmp_path / "kvsidecar.toml", size="128MiB", tier=[url]).start()
    stop = Event()

    def work(name, chunks, size):
        """A strict client raises when a call fails. All chains together fit the smaller pool."""
        rounds = 0
        with sidecar.client() as client:
            while not stop.wait(0.01):
                keys = chain(f"{name}/{rounds}", chunks)
                assert store(client, keys, size) == chunks
                assert client.lookup(keys, pin=name) == chunks
                assert verified(client, keys, size) == chunks
                assert len(client.view(keys)) == chunks
                client.remove(keys)
                rounds += 1
        return rounds

    def descriptors():
        links = [os.path.realpath(link) for link in Path(f"/proc/{sidecar.process.pid}/fd").iterdir()]
        return sum("memfd" in link for link in links)

    # The first is large enough to be put in slices.
    loads = [("large", 8, 4 * MIB), ("small", 16, 64 * KIB), ("odd", 3, MIB + 7)]
    sizes = random.Random(1)
    with ThreadPoolExecutor(len(loads)) as threads, sidecar.client() as client:
        lasting = chain("lasting", 4)
        store(client, lasting, MIB)
        workers = [threads.submit(work, *load) for load in loads]
        try:
            for number in range(100):
                size = (sizes.randrange(192, 256) if number % 2 == 0 else sizes.randrange(128, 192)) * MIB
                live.reload(size=size)
                assert client.stats()["size_bytes"] == size
                assert verified(client, lasting, MIB) == 4
                assert not any(worker.done() for worker in workers)
        finally:
            stop.set()
            rounds = [worker.result() for worker in workers]
    assert min(rounds) >= 20
    # The settings, and the tier's memory for compressing.
    assert descriptors() == 2
