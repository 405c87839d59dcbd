"""What is particular to Mooncake: its helpers, its settings, and the answers that cannot be trusted."""

import concurrent.futures
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import BINARY, eventually, free_port
from rigs.stores import object_name
from rigs.stores.mooncake import Rig
from rigs.tiered import holds_nothing, start_with, tier

ERASURES = "kvsidecar/notes-2/erasures"


@pytest.fixture
def master(request, tmp_path):
    """A store with no memory yet. A parameter gives the master's flags."""
    rig = Rig(tmp_path, memory="64MB")
    try:
        rig.start_master(*getattr(request, "param", "").split())
        yield rig
    finally:
        rig.kill()


def stored(sidecar, count, size=MIB):
    keys = chain(uuid.uuid4(), count)
    with sidecar.client() as client:
        assert store(client, keys, size) == count
        assert client.flush(), sidecar.log()
    return keys


def served(sidecar, keys, size=MIB):
    with sidecar.client() as client:
        return verified(client, keys, size)


def helpers(sidecar):
    lists = Path(f"/proc/{sidecar.process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def courier(sidecar):
    """The helper that has the pool."""
    (pid,) = (pid for pid in helpers(sidecar) if str(sidecar.pool) in Path(f"/proc/{pid}/maps").read_text())
    return pid


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def complains(sidecar, text):
    return eventually(lambda: text in (tier(sidecar)["last_error"] or ""))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "name a Python that has Mooncake"),
        (f'exec {sys.executable} -I -S "$@"', "install mooncake-transfer-engine"),
        (f'echo Welcome to this machine; exec {sys.executable} "$@"', "prints nothing"),
    ],
    ids=["no Python", "no Mooncake", "a noisy launcher"],
)
def test_the_pool_serves_without_a_helper_and_the_tier_says_why(script, reason, make_sidecar, tmp_path):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    sidecar = make_sidecar(tier=f"mooncake://127.0.0.1:{free_port()}?python={python}").start()
    complains(sidecar, reason)
    keys = chain("pool", 2)
    with sidecar.client() as client:
        assert (store(client, keys, KIB), verified(client, keys, KIB)) == (2, 2)
    assert not tier(sidecar)["up"]


def test_a_store_without_memory_is_down_until_it_has_some(master, make_sidecar):
    sidecar = make_sidecar().start(["env", f"MOONCAKE_MASTER={master.master}"], tier="mooncake://")
    complains(sidecar, "set global_segment_size")
    master.start_holder()
    eventually(lambda: tier(sidecar)["up"])
    assert master.read(stored(sidecar, 1)[0])


def test_a_sidecars_own_segment_is_preferred_outlives_a_stuck_helper_and_leaves_with_it(
    master, make_sidecar, tmp_path
):
    master.start_holder()
    settings = {"master_server_address": master.master, "local_hostname": "127.0.0.1", "later": "ignored"}
    settings |= {"global_segment_size": "64mb", "mooncake_prefer_local_alloc": True}
    (tmp_path / "mooncake.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    owner = make_sidecar().start(
        ["env", f"MOONCAKE_CONFIG_PATH={tmp_path}/mooncake.json"], tier="mooncake://"
    )
    eventually(lambda: tier(owner)["up"], 60)
    keys = stored(owner, 16)

    stuck = courier(owner)
    os.kill(stuck, signal.SIGSTOP)
    keys += stored(owner, 4)
    assert has_ended(stuck)
    assert served(start_with(make_sidecar(), master.url()), keys) == 20

    remaining = helpers(owner)
    owner.stop()
    eventually(lambda: all(map(has_ended, remaining)))
    reader = start_with(make_sidecar(), master.url())
    assert [served(reader, [key]) for key in keys] == [0] * 20
    assert tier(reader)["errors"] == 0, "the master no longer lists them"


def test_pages_lent_to_a_helper_outlast_a_killed_sidecar(master, make_sidecar):
    master.start_holder()
    sidecar = start_with(make_sidecar(), master.url())
    paused = courier(sidecar)
    with sidecar.client() as client:
        os.kill(paused, signal.SIGSTOP)
        try:
            store(client, chain("lent", 1), MIB)
            eventually(lambda: client.stats()["views"] == 1)
            sidecar.restart(tier="")
            assert sidecar.stats()["views"] == 1
        finally:
            os.kill(paused, signal.SIGCONT)
    eventually(lambda: has_ended(paused) and holds_nothing(sidecar))


def test_what_a_dead_holder_had_is_a_miss_though_the_master_lists_it(master, make_sidecar):
    holder = master.start_holder()
    keys = stored(start_with(make_sidecar(), master.url()), 4)
    reader = start_with(make_sidecar(), master.url())
    holder.kill()
    holder.wait()
    with reader.client() as client:
        assert client.lookup(keys) == 0
    assert tier(reader)["corrupt_chunks"] == 0
    eventually(lambda: holds_nothing(reader))


def test_a_key_that_a_dead_writer_left_unfinished_is_written(master, make_sidecar):
    master.start_holder()
    keys = chain("unfinished", 2)
    begin = f"client.batch_put_session_start([{object_name(keys[0])!r}], [100])[0]"
    writer = f"import os, rigs.stores.mooncake as m; client = m.connect({master.master!r}); os._exit({begin})"
    subprocess.run([sys.executable, "-c", writer], check=True)
    with start_with(make_sidecar(), master.url()).client() as client:
        assert store(client, keys, MIB) == 2
        assert client.flush()
    assert served(start_with(make_sidecar(), master.url()), keys) == 2


def test_a_write_that_the_store_has_no_room_for_is_dropped_and_reads_go_on(master, make_sidecar):
    master.start_holder()
    sidecar = start_with(make_sidecar(size="128MiB"), master.url())
    keys = stored(sidecar, 2)
    with sidecar.client() as client:
        assert store(client, chain("too large", 1), 65 * MIB) == 1
        assert not client.flush()
    assert (tier(sidecar)["up"], tier(sidecar)["dropped_chunks"]) == (True, 1)
    assert "full" in tier(sidecar)["last_error"]
    assert served(start_with(make_sidecar(), master.url()), keys) == 2


def test_a_chunk_in_thousands_of_pieces_travels_both_ways(master, make_sidecar):
    master.start_holder()
    keys = chain("scattered", 1)
    for is_writer in (True, False):
        sidecar = start_with(make_sidecar(size="24MiB", page_size="4KiB"), master.url())
        with sidecar.client() as client:
            spans = [span for _ in range(6) for span in client.reserve([4 * KIB] * 1024)]
            del spans[::2]
            eventually(lambda: client.stats()["free_bytes"] == 12 * MIB)
            if is_writer:
                assert store(client, keys, 10 * MIB) == 1
                assert client.flush()
            assert verified(client, keys, 10 * MIB) == 1


def test_a_password_in_the_metadata_servers_address_is_not_logged(master, make_sidecar):
    url = f"{master.url()}&metadata_server=http://me:hunter2@127.0.0.1:{free_port()}/metadata"
    sidecar = make_sidecar(tier=url, log_level="debug").start()
    complains(sidecar, "metadata_server")
    eventually(lambda: "***@127.0.0.1" in sidecar.log())
    assert "hunter2" not in sidecar.log() + json.dumps(sidecar.stats())


def test_doctor_tells_a_store_without_memory_from_one_that_the_sidecar_will_give_some(master, make_sidecar):
    def doctor(url):
        binary, _, *flags = make_sidecar(tier=url).command()
        return subprocess.run([binary, "doctor", *flags], capture_output=True, text=True, timeout=60).stdout

    assert "no free memory" in doctor(master.url())
    assert "memory limit" in doctor(f"{master.url()}&global_segment_size=64mb")


def erase_everywhere(sidecar):
    command = [BINARY, "clear", "--socket", sidecar.socket, "--everywhere"]
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def stored_by_a_sidecar_that_is_gone(master, make_sidecar):
    """A living writer would delete what it has only just written, once it hears of an erasure."""
    writer = start_with(make_sidecar(), master.url())
    keys = stored(writer, 1)
    writer.stop()
    return keys


def start_with_segment(sidecar, master):
    url = f"{master.url()}&global_segment_size=32mb&mooncake_prefer_local_alloc=true"
    return start_with(sidecar, url)


def assert_erased_for_a_new_sidecar(master, make_sidecar, keys):
    reader = start_with(make_sidecar(), master.url(), tier_deadline="40s")
    with reader.client(timeout=60) as client:
        assert [client.lookup([key]) for key in keys] == [0] * len(keys)
    assert all(map(master.read, keys)), "the objects are still there, so only the note can hide them"


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_erasure_outlives_the_segment_of_the_sidecar_that_wrote_it(master, make_sidecar, end):
    master.start_holder()
    keys = stored_by_a_sidecar_that_is_gone(master, make_sidecar)
    eraser = start_with_segment(make_sidecar(), master)
    erase_everywhere(eraser)
    assert master.replicas(ERASURES) == 2
    if end == signal.SIGKILL:
        # Then nobody unmounts the segment, and the master goes on listing its replicas.
        eraser.send(signal.SIGSTOP)
        for pid in helpers(eraser):
            os.kill(pid, signal.SIGKILL)
    eraser.stop(end)
    assert_erased_for_a_new_sidecar(master, make_sidecar, keys)


def test_an_erasure_reaches_a_segment_that_joins_later(master, make_sidecar):
    stopped = start_with_segment(make_sidecar(), master)
    keys = stored(stopped, 1)
    stopped.stop()
    eraser = start_with_segment(make_sidecar(), master)
    erase_everywhere(eraser)
    master.start_holder()
    eventually(lambda: master.replicas(ERASURES) == 2, 30)
    eraser.stop()
    start_with(stopped, master.url())
    eventually(lambda: stopped.stats()["chunks"] == 0)
    assert served(stopped, keys) == 0


def test_an_erasure_holds_while_its_note_is_being_replaced(master, make_sidecar):
    master.start_holder()
    keys = stored_by_a_sidecar_that_is_gone(master, make_sidecar)
    eraser = start_with(make_sidecar(), master.url())
    erase_everywhere(eraser)
    eraser.stop()
    master.begin_replacing(ERASURES)
    assert_erased_for_a_new_sidecar(master, make_sidecar, keys)


@pytest.mark.parametrize("master", ["--put_start_discard_timeout_sec=10"], indirect=True)
def test_an_erasure_waits_for_another_writers_turn_and_outlasts_a_dead_ones(master, make_sidecar):
    master.start_holder()
    keys = stored_by_a_sidecar_that_is_gone(master, make_sidecar)
    eraser = start_with(make_sidecar(), master.url())
    master.begin_replacing(f"{ERASURES}/lock")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        erasure = threads.submit(erase_everywhere, eraser)
        assert not concurrent.futures.wait([erasure], 2).done
        assert master.replicas(ERASURES) == 0
        erasure.result()
    eraser.stop()
    assert_erased_for_a_new_sidecar(master, make_sidecar, keys)


def test_a_note_with_no_spare_is_read(master, make_sidecar):
    master.start_holder()
    keys = stored_by_a_sidecar_that_is_gone(master, make_sidecar)
    eraser = start_with(make_sidecar(), master.url())
    erase_everywhere(eraser)
    eraser.stop()
    master.remove(f"{ERASURES}/spare")
    assert_erased_for_a_new_sidecar(master, make_sidecar, keys)


@pytest.mark.parametrize(
    "master", ["--default_kv_lease_ttl=200 --eviction_high_watermark_ratio=0.3"], indirect=True
)
def test_a_full_store_does_not_evict_an_erasure(master, make_sidecar):
    """With short leases the note, which is the oldest object, is the first that Mooncake would evict."""
    master.start_holder()
    eraser = start_with(make_sidecar(), master.url())
    erase_everywhere(eraser)
    eraser.stop()
    keys = chain("filling", 4)
    for key in keys:
        master.write(key, bytes(13 * MIB))
    eventually(lambda: master.replicas(object_name(keys[0])) == 0)
    assert master.replicas(ERASURES) == 1
