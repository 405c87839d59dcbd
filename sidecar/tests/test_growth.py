import os
import signal
import subprocess

from doctoring import accepted
from mappings import mapped
from rigs.chunks import MIB, chain, store, verified
from rigs.harness import eventually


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
