import fcntl
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from doctoring import accepted
from mappings import mapped
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import eventually
from rigs.tiered import start_with


def test_the_pool_reaches_its_size_and_an_idle_client_follows(make_sidecar):
    report = accepted(sidecar := make_sidecar(size="201MiB"))
    with sidecar.client() as client:
        eventually(lambda: client.stats()["capacity_bytes"] == 201 * MIB)
        # The first step may turn into huge pages after the client has mapped it, which unmaps it.
        eventually(lambda: mapped("self", sidecar.pool) >= (201 - 64) * MIB)
        if "gets pages of" in report:
            eventually(lambda: mapped("self", sidecar.pool, "ShmemPmdMapped") > 0)
    eventually(lambda: "the pool has its full size" in sidecar.log())
    assert mapped(sidecar.process.pid, sidecar.pool) == 0


@pytest.fixture
def start_held(tmp_path):
    """Starts a sidecar whose pool stays at its first 64 MiB, and returns the function that lets it grow."""
    library = tmp_path / "hold_growth.so"
    source = Path(__file__).with_name("hold_growth.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    with (tmp_path / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)

        def start(sidecar):
            sidecar.start(["env", f"LD_PRELOAD={library}", f"GROWTH_GATE={gate.name}"])
            return lambda: fcntl.flock(gate, fcntl.LOCK_UN)

        yield start


def seconds_in_reserve(client):
    return sum(one["sum_seconds"] for one in client.stats()["latencies"] if one["request"] == "reserve")


def test_a_put_waits_past_its_timeout_for_the_pool_to_grow_and_holds_up_no_other_request(
    make_sidecar, start_held
):
    sidecar = make_sidecar(size="257MiB", page_size="1MiB")
    let_grow = start_held(sidecar)
    small, large = chain("small", 1), chain("large", 8)
    with sidecar.client(timeout=2.0) as writer, sidecar.client() as reader, ThreadPoolExecutor(1) as thread:
        try:
            put = thread.submit(writer.put, large, [bytes(32 * MIB)] * len(large))
            # The writer is told once a second that the pool is still growing.
            eventually(lambda: seconds_in_reserve(reader) > 2.5)
            assert store(reader, small, KIB) == verified(reader, small, KIB) == 1
            assert reader.stats()["capacity_bytes"] == 64 * MIB and not put.done()
        finally:
            let_grow()
        assert put.result() == reader.lookup(large) == 8
        assert (reader.stats()["used_bytes"], reader.stats()["evictions"]) == (257 * MIB, 0)


def test_a_fetch_from_a_tier_waits_for_the_pool_to_grow_too(make_sidecar, start_held, tmp_path):
    url, keys = f"file://{tmp_path}/tier?size=1GiB", chain("a", 16)
    first = start_with(make_sidecar(size="256MiB"), url)
    with first.client() as client:
        assert store(client, keys, 8 * MIB) == len(keys) and client.flush(120)
    first.stop(signal.SIGTERM)

    second = make_sidecar(size="256MiB", tier=url, tier_deadline="200ms")
    let_grow = start_held(second)
    with second.client() as client:
        # A fetch that did not wait would evict these.
        assert store(client, chain("old", 4), 8 * MIB) == 4 and client.flush(120)
        eventually(lambda: client.lookup(keys) >= 4, 120)
        assert client.lookup(keys) == 4 and client.stats()["capacity_bytes"] == 64 * MIB
        let_grow()
        eventually(lambda: verified(client, keys, 8 * MIB) == len(keys), 120)
        assert client.stats()["evictions"] == client.stats()["refused_chunks"] == 0


def test_a_sidecar_with_tiers_maps_all_of_a_pool_that_it_has_made_or_found(make_sidecar, tmp_path):
    sidecar = make_sidecar(size="130MiB", tier=f"file://{tmp_path}?size=1MiB")
    for starts in (1, 2):
        sidecar.start()
        eventually(lambda starts=starts: sidecar.log().count("the pool has its full size") == starts)
        assert mapped(sidecar.process.pid, sidecar.pool) == 130 * MIB
        sidecar.stop()


def test_a_restart_touches_no_record_that_was_never_used(make_sidecar):
    sidecar = make_sidecar(size="1280MiB", page_size="4KiB").start()
    with sidecar.client(populate=False) as client:
        eventually(lambda: client.stats()["capacity_bytes"] == 1280 * MIB, 60)
        spans = client.reserve([1024 * MIB, 254 * MIB])
        assert store(client, chain("far", 2), MIB) == 2
        del spans
    assert sidecar.restart().stats()["capacity_bytes"] == 1280 * MIB
    assert mapped(sidecar.process.pid, sidecar.control) < 8 * MIB < sidecar.control.stat().st_size / 4
    with sidecar.client(populate=False) as client:
        assert verified(client, chain("far", 2), MIB) == 2


def test_a_copy_of_a_pool_with_gaps_has_them_filled(make_sidecar):
    sidecar = make_sidecar(size="192MiB").start()
    with sidecar.client() as client:
        eventually(lambda: client.stats()["capacity_bytes"] == 192 * MIB)
        spans = client.reserve([10 * MIB])
        assert store(client, chain("a", 70), MIB) == 70
        del spans
    sidecar.stop(signal.SIGTERM)
    for path in (sidecar.pool, sidecar.control):
        subprocess.run(["cp", "--sparse=always", path, f"{path}.copy"], check=True)
        os.replace(f"{path}.copy", path)
    with sidecar.start().client(populate=False) as client:
        eventually(lambda: client.stats()["capacity_bytes"] == 192 * MIB)
        assert all(it.st_blocks * 512 >= it.st_size for it in (sidecar.pool.stat(), sidecar.control.stat()))
        assert verified(client, chain("a", 70), MIB) == 70
