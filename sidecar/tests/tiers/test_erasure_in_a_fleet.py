"""`clear --everywhere` among sidecars with wrong clocks, slow links and other paths, on one Valkey."""

import time
from pathlib import Path

import pytest

from rigs import stores
from rigs.chunks import KIB, fresh, of_tenant, store, verified
from rigs.harness import eventually
from rigs.tiered import link_to, start_with, tier


@pytest.fixture
def rig(tmp_path):
    with stores.make("valkey", tmp_path) as rig:
        yield rig


def put(sidecar, keys, **options):
    with sidecar.client() as client:
        assert store(client, keys, KIB, **options) == len(keys) and client.flush()
    return keys


def served(sidecar, keys, **options):
    with sidecar.client() as client:
        return sum(verified(client, [key], KIB, **options) for key in keys)


def start_with_clock(sidecar, offset, url):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    prefix = ["env", f"LD_PRELOAD={library}", f"FAKETIME={offset}", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
    return start_with(sidecar, url, prefix=prefix)


@pytest.mark.parametrize("offset", ["+1d", "-1d"])
def test_erasures_and_age_limits_hold_whatever_a_clock_has_said(rig, make_sidecar, offset):
    wrong = start_with_clock(make_sidecar(), offset, rig.url())
    right = start_with(make_sidecar(), rig.url())
    for eraser, peer in (wrong, right), (right, wrong):
        keys = put(wrong, fresh(4)) + put(right, fresh(4))
        assert served(peer, keys) == 8
        eraser.run("clear", "--everywhere")
        assert not any(map(rig.read, keys))
        eventually(lambda peer=peer: peer.stats()["chunks"] == 0)
        assert served(peer, keys) == 0

    limited = start_with(make_sidecar(), rig.url(), max_age="3s")
    assert served(limited, put(wrong, fresh(4))) == 0, "no such birth can be true"
    keys = put(right, fresh(4))
    eventually(lambda: served(limited, put(right, fresh(1))))
    time.sleep(3)
    assert served(limited, keys) == 0


def test_an_upload_that_lands_after_the_clear_has_ended_is_never_served_and_is_deleted(rig, make_sidecar):
    keys = fresh(4)
    link, url = link_to(rig)
    with link:
        slow = start_with(make_sidecar(), url)
        link.hold(keys)
        with slow.client() as client:
            assert store(client, keys, KIB) == 4
        eventually(lambda: link.held_requests)
        eraser = start_with(make_sidecar(), rig.url())
        eraser.run("clear", "--everywhere")
        link.release()
        eventually(lambda: rig.client.info("commandstats").get("cmdstat_unlink"))
        assert served(eraser, keys) == 0
        eventually(lambda: tier(slow)["pending_erasures"] == 0 and not any(map(rig.read, keys)))


def put_as(sidecar, path, weights, **fields):
    with sidecar.client(model=path) as client:
        client._connection.describe(fresh(1)[0], {"weights": weights} | fields, 16, 1, False, "llm", [])
        client.lookup([])
        keys = fresh(4)
        assert store(client, keys, KIB) == 4 and client.flush()
    return keys


def test_a_model_is_erased_under_every_path_that_its_weights_were_stored_from(rig, make_sidecar):
    first, second = (start_with(make_sidecar(), rig.url()) for _ in range(2))
    erased = put_as(first, "/models/llm", "same") + put_as(second, "/mnt/copy", "same")
    kept = put_as(second, "/mnt/other", "other")
    first.run("clear", "--model", "llm", "--everywhere")
    assert not any(map(rig.read, erased))
    eventually(lambda: second.stats()["chunks"] == 4)
    assert [(served(it, erased), served(it, kept)) for it in (first, second)] == [(0, 4)] * 2


def test_a_model_is_erased_however_it_was_split_and_before_its_files_were_hashed(rig, make_sidecar):
    eraser, gone = (start_with(make_sidecar(), rig.url()) for _ in range(2))
    erased = put_as(eraser, "/models/llm", "on 1 rank", files="same")
    erased += put_as(gone, "/mnt/copy", "on 2 ranks") + put_as(gone, "/mnt/copy", "on 2 ranks", files="same")
    kept = put_as(gone, "/mnt/copy", "other", files="other")
    gone.stop()
    eraser.run("clear", "--model", "/models/llm", "--everywhere")
    assert not any(map(rig.read, erased))
    start_with(gone, rig.url())
    eventually(lambda: gone.stats()["chunks"] == 4)
    assert [(served(it, erased), served(it, kept)) for it in (eraser, gone)] == [(0, 4)] * 2


def test_a_peer_erases_for_all_the_weights_that_only_it_knows_to_be_of_those_files(rig, make_sidecar):
    eraser, peer, third = (start_with(make_sidecar(), rig.url()) for _ in range(3))
    put_as(eraser, "/models/llm", "on 1 rank", files="same")
    early = put_as(peer, "/mnt/copy", "on 2 ranks")
    for key in put_as(peer, "/mnt/copy", "on 2 ranks", files="same"):
        assert rig.client.delete(f"kvsidecar/1/{key.hex()}")
    assert served(third, early) == 4
    eraser.run("clear", "--model", "/models/llm", "--everywhere")
    eventually(lambda: peer.stats()["chunks"] == third.stats()["chunks"] == 0)
    assert served(peer, early) == served(third, early) == 0


def test_an_erasure_is_announced_again_after_the_store_and_the_eraser_have_restarted(rig, make_sidecar):
    eraser, peer = (start_with(make_sidecar(), rig.url()) for _ in range(2))
    keys = put(peer, fresh(8), tenant="a")
    peer.stop()
    eraser.run("clear", "--tenant", "a", "--everywhere")
    eraser.stop()
    rig.client.flushall()
    start_with(eraser, rig.url())
    eventually(lambda: rig.client.exists("kvsidecar/notes-2/erasures"))
    assert served(start_with(peer, rig.url()), keys, tenant="a") == 0


def test_of_2000_tenants_only_the_one_that_is_cleared_loses_its_objects(rig, make_sidecar):
    keys, tenants = fresh(1), [str(number) for number in range(2000)]
    eraser = start_with(make_sidecar(page_size="4KiB"), rig.url())
    with eraser.client() as client:
        assert all(store(client, keys, KIB, tenant=tenant) for tenant in tenants) and client.flush()
    eraser.run("clear", "--tenant", "1500", "--everywhere")
    assert [tenant for tenant in tenants if not rig.read(*of_tenant(tenant, keys))] == ["1500"]
    with start_with(make_sidecar(page_size="4KiB"), rig.url()).client() as client:
        assert [tenant for tenant in tenants if not verified(client, keys, KIB, tenant=tenant)] == ["1500"]
