import contextlib
import ctypes
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from doctoring import accepted
from mappings import mapped
from rigs.chunks import KIB, MIB, chain, store, turn_over, verified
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


def test_a_new_pool_grows_before_it_evicts(make_sidecar):
    with make_sidecar(size="512MiB").start().client() as client:
        turn_over(client, "a", 512 * MIB, size=32 * MIB)
        assert (client.stats()["chunks"], client.stats()["evictions"]) == (16, 0)


@contextlib.contextmanager
def growth_paused(sidecar):
    """Stops the thread that grows the pool, and no other, as a debugger would."""
    threads = Path(f"/proc/{sidecar.process.pid}/task").iterdir()
    (thread,) = [int(one.name) for one in threads if (one / "comm").read_text() == "growth\n"]
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    assert ptrace(seize, thread, None, None) == ptrace(interrupt, thread, None, None) == 0, ctypes.get_errno()
    os.waitpid(thread, any_thread)
    try:
        yield
    finally:
        ptrace(detach, thread, None, None)


def test_a_put_waits_past_its_timeout_for_the_pool_to_grow_and_holds_up_no_other_request(make_sidecar):
    sidecar = make_sidecar(size="3GiB").start()
    small, large = chain("small", 1), chain("large", 64)
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as clients:
        with growth_paused(sidecar):
            writer = clients.enter_context(sidecar.client(timeout=2.0, populate=False))
            reader = clients.enter_context(sidecar.client(populate=False))
            assert reader.stats()["capacity_bytes"] < 2048 * MIB
            put = thread.submit(writer.put, large, [bytes(32 * MIB)] * len(large))

            def reserves():
                assert store(reader, small, KIB) == verified(reader, small, KIB) == 1
                latencies = {one["request"]: one for one in reader.stats()["latencies"]}
                return latencies["reserve"]["sum_seconds"] > 3

            # The writer has been told three times, a second apart, that the pool is still growing.
            eventually(reserves)
            assert not put.done()
        assert put.result() == reader.lookup(large) == 64
        assert reader.stats()["evictions"] == 0


def test_a_fetch_from_a_tier_waits_for_the_pool_to_grow_too(make_sidecar, tmp_path):
    url, keys = f"file://{tmp_path}?size=2GiB", chain("a", 24)
    first = start_with(make_sidecar(size="1GiB"), url)
    with first.client(populate=False) as client:
        assert client.put(keys, [bytes(32 * MIB)] * len(keys)) == len(keys) and client.flush(120)
    first.stop(signal.SIGTERM)

    second = make_sidecar(size="2GiB", tier=url, tier_deadline="200ms").start()
    with contextlib.ExitStack() as clients:
        with growth_paused(second):
            client = clients.enter_context(second.client(populate=False))
            assert client.stats()["capacity_bytes"] < 24 * 32 * MIB
            eventually(lambda: client.stats()["tiers"][0]["up"])
            assert all(client.lookup(keys) < len(keys) for _ in range(8))
        eventually(lambda: client.lookup(keys) == len(keys), 120)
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
