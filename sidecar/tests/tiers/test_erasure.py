"""`clear` and `--max-age`: what they erase in the pool and in each tier, and what they say remains."""

import os
import signal
import subprocess
import time

import msgspec
import pytest

from rigs import stores
from rigs.chunks import KIB, MIB, chain, fresh, of_tenant, store, verified
from rigs.harness import BINARY, eventually
from rigs.stores import object_name, valkey
from rigs.tiered import link_to, start_with, tier
from wire import ask, connect

SIZE = 100 * KIB + 7
AGE = 15
SECRET = b"what tenant a said"


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    with stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


def on(*kinds):
    return pytest.mark.parametrize("rig", kinds, indirect=True)


def clear(sidecar, *flags):
    command = [BINARY, "clear", "--socket", sidecar.socket, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def put_secrets(client, keys, **options):
    assert client.put(keys, [(SECRET * SIZE)[:SIZE]] * len(keys), **options) == len(keys)
    assert client.flush()


def has_secrets(sidecar):
    eventually(lambda: sidecar.stats()["erasing_bytes"] == 0)
    return SECRET in sidecar.pool.read_bytes()


@on("valkey", "s3", "mooncake")
def test_a_tenant_is_erased_for_running_stopped_and_new_sidecars(rig, make_sidecar, tmp_path):
    disk = stores.make("disk", tmp_path / "disk")
    first = start_with(make_sidecar(), rig.url())
    second = start_with(make_sidecar(), disk.url(), rig.url())
    stopped = start_with(make_sidecar(), rig.url())
    of_a, of_b = fresh(40), fresh(40)
    stored_a, stored_b = of_tenant("a", of_a), of_tenant("b", of_b)
    with first.client(model="one") as client, first.client(model="other") as other:
        put_secrets(client, of_a[:20], tenant="a")
        put_secrets(other, of_a[20:], tenant="a", parent=of_a[19])
        assert store(client, of_b, SIZE, tenant="b") == 40 and client.flush()
    for sidecar in (second, stopped):
        with sidecar.client() as client:
            assert (client.lookup(of_a, tenant="a"), client.lookup(of_b, tenant="b")) == (40, 40)
            assert has_secrets(sidecar)
    eventually(lambda: all(map(disk.read, stored_a + stored_b)))
    stopped.stop()
    # Otherwise it would delete by their keys the objects that it has only just written.
    first.stop()
    start_with(first, rig.url())

    result = clear(first, "--tenant", "a", "--everywhere")
    can_list = "mooncake" not in rig.url()
    assert (result.returncode, result.stdout) == (0, "removed 40 chunks\n")
    assert ("are deleted" if can_list else "they remain until it evicts them") in result.stderr
    assert [rig.read(key) is None for key in stored_a] == [can_list] * 40
    # A new sidecar is asked at once, before its tier is known to be up.
    new = make_sidecar(tier=rig.url(), tier_deadline="7s").start()
    with new.client() as client:
        assert client.lookup(of_a, tenant="a") == 0
    eventually(lambda: tier(new)["up"], 60)
    for sidecar in (new, first, second, stopped.start()):
        eventually(lambda sidecar=sidecar: sidecar.stats()["chunks"] <= 40)
        with sidecar.client() as client:
            assert not any(client.lookup([key], tenant="a") for key in of_a)
            assert verified(client, of_b, SIZE, tenant="b") == 40
        assert not has_secrets(sidecar)
    eventually(lambda: not any(map(disk.read, stored_a)))
    assert all(map(disk.read, stored_b))

    with second.client() as client, new.client() as other:
        assert store(client, of_a, SIZE, tenant="a") == 40 and client.flush()
        assert verified(other, of_a, SIZE, tenant="a") == 40, "what is stored afterwards is shared again"


def test_bytes_of_evicted_chunks_and_of_views_are_overwritten_too_even_after_a_kill(make_sidecar):
    sidecar = make_sidecar(size="8MiB").start()
    with sidecar.client() as client:
        put_secrets(client, fresh(32), tenant="a")
        short = fresh(16)
        assert store(client, short, KIB, tenant="b") == 16
        put_secrets(client, viewed := fresh(1), tenant="a")
        (view,) = client.view(viewed, tenant="a")
        assert "are being overwritten" in clear(sidecar, "--tenant", "a").stderr
        sidecar.restart()
        eventually(lambda: sidecar.stats()["erasing_bytes"] == 256 * KIB)
        assert bytes(view).startswith(SECRET)
        del view
        assert not has_secrets(sidecar) and verified(client, short, KIB, tenant="b") == 16


@on("valkey")
def test_clear_says_what_remains_and_fails_if_it_cannot_reach_everywhere(rig, make_sidecar):
    sidecar = start_with(make_sidecar(), rig.url())
    with sidecar.client() as client:
        put_secrets(client, keys := fresh(8))
    result = clear(sidecar)
    assert result.returncode == 1 and "--everywhere" in result.stderr and "--local" in result.stderr
    assert sidecar.stats()["chunks"] == 8
    result = clear(sidecar, "--local")
    assert (result.returncode, result.stdout) == (0, "removed 8 chunks\n")
    assert "other sidecars serve them" in result.stderr and all(map(rig.read, keys))

    reader = start_with(make_sidecar(), rig.url() + "?mode=read")
    result = clear(reader, "--everywhere")
    assert result.returncode == 1 and "read-only" in result.stderr
    assert [clear(reader, *flags).returncode for flags in ([], ["--local"])] == [1, 0]

    rig.client.execute_command("ACL", "SETUSER", "default", "-scan")
    result = clear(sidecar, "--everywhere")
    rig.client.execute_command("ACL", "SETUSER", "default", "+scan")
    assert result.returncode == 1 and "cannot list the objects" in result.stderr

    with stores.outage(rig, "frozen"):
        result = clear(sidecar, "--everywhere")
    assert result.returncode == 1 and "since it is down" in result.stderr
    eventually(lambda: not any(map(rig.read, keys)))


@pytest.mark.parametrize("flags", [[], ["--local"], ["--everywhere"]])
def test_clear_fails_for_as_long_as_the_disk_refuses_to_delete(make_sidecar, tmp_path, flags):
    disk = stores.make("disk", tmp_path / "disk")
    sidecar = start_with(make_sidecar(), disk.url())
    with sidecar.client() as client:
        put_secrets(client, fresh(1))
    # Not even root can unlink a directory.
    (file,) = (tmp_path / "disk").rglob("*.kv")
    file.unlink()
    file.mkdir()
    for _ in range(2):
        result = clear(sidecar, *flags)
        assert result.returncode == 1 and "objects may remain" in result.stderr
    file.rmdir()
    assert clear(sidecar, *flags).returncode == 0


def test_writes_go_on_while_a_disk_is_cleared_and_are_spared(make_sidecar, tmp_path):
    disk = stores.make("disk", tmp_path / "disk")
    sidecar = start_with(make_sidecar(), disk.url())
    old, new = fresh(1), fresh(8)
    with sidecar.client() as client, connect(sidecar) as peer:
        # A probe reads the oldest file, which must not be the one that hangs.
        put_secrets(client, fresh(1))
        others = set((tmp_path / "disk").rglob("*.kv"))
        put_secrets(client, old, tenant="a")
        (file,) = set((tmp_path / "disk").rglob("*.kv")) - others
        # To open a pipe waits for its writer, which holds the clear at this header.
        file.unlink()
        os.mkfifo(file)
        for _ in range(2):
            assert ask(peer, {"type": "Erase", "selection": {"tenant": "a"}})["type"] == "Erased"
        assert store(client, new, SIZE, tenant="a") == 8
        eventually(lambda: tier(sidecar)["written_chunks"] == 10)
        assert tier(sidecar)["pending_erasures"] == 2
        file.write_bytes(b"")
        eventually(lambda: tier(sidecar)["pending_erasures"] == 0)
    assert not file.exists() and all(map(disk.read, of_tenant("a", new)))


def test_requests_are_served_while_a_large_tenant_is_cleared(make_sidecar):
    sidecar = make_sidecar(size="256MiB", page_size="4KiB").start()
    with sidecar.client() as client, connect(sidecar) as peer:
        for _ in range(50):
            assert client.put(fresh(1000), [b"kv"] * 1000, tenant="a") == 1000
        keys = fresh(3)
        assert store(client, keys, KIB) == 3
        ask(peer, {"type": "Stats"})
        # The sidecar then finds both requests waiting.
        sidecar.send(signal.SIGSTOP)
        peer.send(msgspec.msgpack.encode({"type": "Erase", "selection": {"tenant": "a"}}))
        peer.send(msgspec.msgpack.encode({"type": "Lookup", "keys": keys}))
        sidecar.send(signal.SIGCONT)
        assert [msgspec.msgpack.decode(peer.recv())["count"] for _ in range(2)] == [50_000, 3]
    assert sidecar.stats()["chunks"] == 3
    eventually(lambda: sidecar.stats()["erasing_bytes"] == 0)
    assert sidecar.stats()["free_bytes"] == 256 * MIB - 12 * KIB


@pytest.mark.parametrize("is_by_peer", [False, True])
def test_a_clear_ends_warming_whoever_asks(make_sidecar, tmp_path, is_by_peer):
    with stores.make("valkey", tmp_path / "valkey") as rig:
        old = start_with(make_sidecar(), rig.url(), warm="on")
        with old.client() as client:
            assert store(client, fresh(200), 256 * KIB) == 200 and client.flush()
        assert old.stop(signal.SIGTERM) == 0
        # By itself, warming would take almost a minute.
        link, url = link_to(rig, bandwidth=MIB)
        with link:
            new = start_with(make_sidecar(), url, warm="on")
            eventually(lambda: new.stats()["warming_chunks"])
            eraser = start_with(make_sidecar(), rig.url()) if is_by_peer else new
            assert clear(eraser, "--tenant", "a", "--everywhere" if is_by_peer else "--local").returncode == 0
            eventually(lambda: new.stats()["warming_chunks"] == 0)
            assert new.stats()["warmed_chunks"] < 200


@on("valkey")
def test_clear_fails_for_a_model_of_which_neither_the_pool_nor_a_tier_knows(rig, make_sidecar, tmp_path):
    sidecar = make_sidecar().start()
    with sidecar.client(model="llama") as client:
        assert store(client, keys := fresh(2), KIB) == client.lookup(keys) == 2
        result = clear(sidecar, "--model", "lama")
        assert result.returncode == 1 and 'no model is called "lama"' in result.stderr
        assert [clear(sidecar, "--model", "llama").returncode for _ in range(2)] == [0, 0]

    for url in (stores.make("disk", tmp_path / "disk").url(), rig.url()):
        old = start_with(make_sidecar(), url)
        with old.client(model="llama") as client:
            put_secrets(client, fresh(2))
        old.stop()
        new = start_with(make_sidecar(), url)
        assert [clear(new, "--model", name, "--everywhere").returncode for name in ("lama", "llama")] == [
            1,
            0,
        ]


@on("valkey")
def test_an_erased_prefix_is_not_written_back_and_the_erasure_outlasts_its_note(rig, make_sidecar):
    first, second = (start_with(make_sidecar(), rig.url()) for _ in range(2))
    keys = fresh(9)
    with second.client(model="m") as client:
        put_secrets(client, keys[:8])
        old = rig.read(keys[0])
        assert clear(first, "--everywhere").returncode == 0
        put_secrets(client, keys[8:], parent=keys[7])
    assert [bool(rig.read(key)) for key in keys] == [False] * 8 + [True]

    rig.client.flushall()
    rig.write(keys[0], old)
    eventually(lambda: rig.client.exists("kvsidecar/notes-2/erasures"))
    with start_with(make_sidecar(), rig.url()).client() as client:
        assert client.lookup(keys) == 0


@on("valkey")
def test_a_sidecar_that_comes_back_does_not_write_what_was_erased_meanwhile(rig, make_sidecar):
    # A new pool takes every erasure in the note for a new one, those of earlier tests too.
    rig.client.flushall()
    away = make_sidecar(tier=rig.url())
    of_a, of_b = fresh(8), fresh(8)
    stored_a, stored_b = of_tenant("a", of_a), of_tenant("b", of_b)
    with stores.outage(rig, "frozen"), away.start().client() as client:
        assert store(client, of_a, SIZE, tenant="a") + store(client, of_b, SIZE, tenant="b") == 16
        away.stop()
    assert clear(start_with(make_sidecar(), rig.url()), "--tenant", "a", "--everywhere").returncode == 0
    away.start()
    eventually(lambda: all(map(rig.read, stored_b)) and tier(away)["queued_chunks"] == 0)
    assert not any(map(rig.read, stored_a)) and away.stats()["chunks"] == 8


def test_each_node_of_a_valkey_cluster_is_erased(make_sidecar, tmp_path):
    with valkey.cluster_node(tmp_path / "0") as one, valkey.cluster_node(tmp_path / "1") as other:
        valkey.form_cluster([one, other])
        sidecar = start_with(make_sidecar(page_size="4KiB"), one.url())
        with sidecar.client() as client:
            assert store(client, fresh(3000), KIB, tenant="a") + store(client, fresh(50), KIB) == 3050
            assert client.flush()
        assert clear(sidecar, "--tenant", "a", "--everywhere").returncode == 0
        assert sum(len(node.client.keys("kvsidecar/1/*")) for node in (one, other)) == 50


def test_a_shard_that_was_added_while_the_eraser_was_idle_is_erased(make_sidecar, tmp_path):
    with valkey.cluster_node(tmp_path / "0") as old, valkey.cluster_node(tmp_path / "1") as new:
        valkey.form_cluster([old], [new])
        eraser = start_with(make_sidecar(), old.url())
        keys = chain("moved", 1)
        slot = old.client.execute_command("CLUSTER", "KEYSLOT", object_name(keys[0]))
        old_id, new_id = (node.client.execute_command("CLUSTER", "MYID") for node in (old, new))
        new.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
        for node in new, old:
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_id)
        with start_with(make_sidecar(), old.url()).client() as client:
            put_secrets(client, keys)
        assert new.read(keys[0])
        assert clear(eraser, "--everywhere").returncode == 0
        assert not new.read(keys[0])


@on("disk", "valkey", "s3", "mooncake")
def test_a_chunk_past_its_age_is_a_miss_however_often_it_was_hit_or_copied(rig, make_sidecar):
    first = start_with(make_sidecar(), rig.url(), max_age=AGE)
    keys = fresh(8)
    with first.client() as client:
        put_secrets(client, keys)
    expired_by = time.monotonic() + AGE
    first.stop()

    # This pool gets them later than they were stored, and must not count from then.
    second = start_with(make_sidecar(size=4 * MIB), rig.url(), max_age=AGE)
    with second.client() as client:
        while True:
            is_expired = time.monotonic() > expired_by
            hits = client.lookup(keys)
            if is_expired:
                break
            time.sleep(0.1)
        assert hits == 0 and not any(client.lookup([key]) for key in keys)
    stats = second.stats()
    assert stats["hit_chunks"] > 0 and stats["misses"]["expired"] > 0 and stats["chunks"] == 0
    assert not has_secrets(second)
    if rig.url().startswith(("file", "valkey")):
        eventually(lambda: not any(map(rig.read, keys)))
    second.stop()
    assert first.start().stats()["chunks"] == 0 and not has_secrets(first)


@on("valkey")
def test_valkey_is_told_the_age_that_is_left_and_no_touch_extends_it(rig, make_sidecar):
    keys = fresh(3)
    with start_with(make_sidecar(), rig.url() + "?ttl=2h", max_age="1h").client() as client:
        put_secrets(client, keys[:1])
        expires = rig.client.pexpiretime(object_name(keys[0]))
        assert 3000 < rig.client.ttl(object_name(keys[0])) <= 3600
        put_secrets(client, keys)
    assert rig.client.pexpiretime(object_name(keys[0])) == expires
