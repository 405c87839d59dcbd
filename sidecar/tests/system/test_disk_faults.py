"""A disk tier on a filesystem of its own, which fills up or turns read-only."""

import subprocess

import pytest

from rigs import stores
from rigs.chunks import MIB, chain, store, verified
from rigs.tiered import start_with, tier


@pytest.fixture
def disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], check=True)
    yield stores.make("disk", tmp_path)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def remount(disk, mode):
    subprocess.run(["mount", "-o", f"remount,{mode}", disk.directory], check=True)


def test_a_filesystem_that_fills_up_before_the_cap_keeps_the_newest(disk, make_sidecar):
    first = start_with(make_sidecar(), disk.url())
    with first.client() as client:
        for number in range(20):
            assert store(client, chain(number, 2), MIB) == 2
            assert client.flush()
    first.stop()
    with start_with(make_sidecar(), disk.url()).client() as client:
        assert [verified(client, chain(number, 2), MIB) for number in (0, 19)] == [0, 2]


def test_a_read_only_disk_is_still_read_and_a_second_put_retries_what_it_refused(disk, make_sidecar):
    first, old, new = start_with(make_sidecar(), disk.url()), chain("old", 2), chain("new", 2)
    with first.client() as client:
        store(client, old, MIB)
        assert client.flush()
    first.stop()

    remount(disk, "ro")
    second = start_with(make_sidecar(), disk.url())
    with second.client() as client:
        assert store(client, new, MIB) == verified(client, new, MIB) == 2
        assert not client.flush()
        assert "Read-only" in tier(second)["last_error"]
        assert verified(client, old, MIB) == 2

        remount(disk, "rw")
        store(client, new, MIB)
        assert client.flush()
    assert len(disk.files()) == 4
