"""Shares of the pool, quotas, and what the statistics say of each tenant."""

import concurrent.futures
import re
import subprocess
import threading

import pytest

from observed import scrape
from rigs.chunks import KIB, MIB, chain, store, verified
from rigs.harness import BINARY, eventually, free_port

SIZE = 64 * KIB


def tenants(sidecar):
    return {row["name"]: row for row in sidecar.stats()["tenants"]}


@pytest.mark.parametrize("eviction", ["learned", "lru"])
@pytest.mark.parametrize(("length", "optional"), [(1, False), (40, True), (2048, False)])
def test_a_flood_of_ten_pools_leaves_another_tenant_its_chunks(make_sidecar, eviction, length, optional):
    sidecar = make_sidecar(size="32MiB", page_size="4KiB", eviction=eviction).start()
    kept = [chain(name, 24) for name in range(10)]
    with sidecar.client() as client:
        for keys in kept:
            assert store(client, keys, SIZE, tenant="b") == 24
        for name in range(0, 10 * 32 * MIB // SIZE, length):
            client.put(chain(f"flood {name}", length), [bytes(SIZE)] * length, tenant="a", optional=optional)
        assert [verified(client, keys, SIZE, tenant="b") for keys in kept] == [24] * 10
    assert tenants(sidecar)["a"]["used_bytes"] == 17 * MIB, "it gets all that the other does not use"


def test_a_quota_holds_under_concurrent_writers_and_kills(make_sidecar):
    sidecar = make_sidecar(page_size="4KiB", quota="a=8MiB").start()
    has_ended = threading.Event()

    def write(writer):
        with sidecar.client(strict=False, model=f"model {writer % 2}") as client:
            for name in range(1 << 20):
                store(client, chain((writer, name), 20), SIZE, tenant="a")
                if has_ended.is_set():
                    return

    with concurrent.futures.ThreadPoolExecutor(4) as threads, sidecar.client(strict=False) as client:
        writers = [threads.submit(write, writer) for writer in range(4)]
        try:
            for _ in range(4):
                sidecar.restart()
                seen = []
                eventually(
                    lambda seen=seen: seen.append(client.stats()) or seen[-1].get("evictions", 0) > 300, 60
                )
                assert max(stats.get("used_bytes", 0) for stats in seen) <= 8 * MIB
        finally:
            has_ended.set()
        assert [writer.result() for writer in writers] == [None] * 4
    assert 4 * MIB < tenants(sidecar)["a"]["used_bytes"] <= tenants(sidecar)["a"]["quota_bytes"] == 8 * MIB
    assert tenants(sidecar.restart(quota="a = 1Mi, b=0"))["a"]["used_bytes"] == MIB
    with sidecar.client() as client:
        assert store(client, chain("b", 1), SIZE, tenant="b") == len(client.reserve([KIB], tenant="b")) == 0


def test_stats_top_and_metrics_show_each_tenant_with_few_labels(make_sidecar):
    sidecar = make_sidecar(page_size="4KiB", http=f"127.0.0.1:{free_port()}").start()
    odd = 'é "a"\\ {x="1"}'
    with sidecar.client() as client:
        client.lookup(chain("none", 1))
        assert sidecar.stats()["tenants"] == []
        store(client, chain("a", 3), SIZE, tenant=odd)
        assert client.lookup(chain("a", 4), tenant=odd) == 3
        row = tenants(sidecar)[odd]
        assert (row["used_bytes"], row["chunks"], row["asked_chunks"], row["hit_chunks"]) == (
            3 * SIZE,
            3,
            4,
            3,
        )
        assert re.search(rf"{re.escape(odd)} +192.0 KiB +none +3 +4 +75", sidecar.run("top"))
        for number in range(200):
            store(client, chain(number, 1), 4 * KIB, tenant=str(number))
    used = dict(re.findall(r'^kvsidecar_tenant_used_bytes\{tenant="(.*)"\} (\d+)$', scrape(sidecar), re.M))
    assert len(used) == 65 and "(other)" in used and len(tenants(sidecar)) == 202
    assert sum(map(int, used.values())) == sidecar.stats()["used_bytes"]


@pytest.mark.parametrize(
    ("model", "tenant", "cause"),
    [
        ("", "x" * 129, "limit of 128"),
        ("", "a\nb", "control character"),
        ("m" * 400, "t" * 100, "limit of 480"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_stored(sidecar, model, tenant, cause):
    with sidecar.client(model=model) as client:
        for call in (
            lambda: store(client, chain("a", 1), KIB, tenant=tenant),
            lambda: client.lookup([], tenant=tenant),
            lambda: client.get_into([], [], tenant=tenant),
            lambda: client.submit_get([], [], tenant=tenant),
            lambda: client.view([], tenant=tenant),
            lambda: client.remove([], tenant=tenant),
        ):
            with pytest.raises(ValueError, match=cause):
                call()
        assert client.stats()["chunks"] == 0


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--quota=a", "not NAME=SIZE"),
        ("--quota=a=20", "give a unit"),
        ("--quota==1G", "names no tenant"),
        ("--quota=a=1,5G", "give a unit"),
        ("--quota=a=1G b=1G", "put a comma"),
        ("--quota=a=1G,a=2G", "two quotas"),
        ("--max-age=0", "at least 1s"),
    ],
)
def test_a_bad_limit_is_refused(make_sidecar, flag, cause):
    result = subprocess.run([*make_sidecar().command(), flag], capture_output=True, text=True, timeout=20)
    assert result.returncode == 1 and cause in result.stderr


def test_clear_refuses_an_empty_name_that_a_script_may_have_passed(sidecar, client):
    store(client, chain("a", 1), KIB)
    command = [BINARY, "clear", "--socket", sidecar.socket, "--tenant", ""]
    assert "the name is empty" in subprocess.run(command, capture_output=True, text=True).stderr
    assert client.stats()["chunks"] == 1
