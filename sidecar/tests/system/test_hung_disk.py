"""A real file system that stops answering. It needs root and a loop device."""

import contextlib
import subprocess

import pytest

from rigs import stores
from rigs.chunks import MIB, chain, store, verified
from rigs.harness import eventually
from rigs.tiered import start_with, tier


@pytest.fixture
def mount(tmp_path):
    image, mount = tmp_path / "image", tmp_path / "mount"
    mount.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "64M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount], check=True)
    yield mount
    subprocess.run(["umount", "--lazy", mount], check=True)


@contextlib.contextmanager
def frozen(mount):
    subprocess.run(["fsfreeze", "--freeze", mount], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", mount], check=True)


def test_a_disk_that_hangs_is_down_and_the_pool_serves_on(mount, make_sidecar):
    with stores.make("disk", mount / "tier") as disk:
        sidecar, keys = start_with(make_sidecar(), disk.url("32MiB")), chain("a", 8)
        with sidecar.client() as client:
            with frozen(mount):
                assert store(client, keys, MIB) == 8
                eventually(lambda: not tier(sidecar)["up"], 60)
                errors = tier(sidecar)["errors"]
                eventually(lambda: tier(sidecar)["errors"] > errors + 1, 60)
                assert not tier(sidecar)["up"], "its probes fail too"
                assert verified(client, keys + chain("absent", 2), MIB) == 8
            assert client.flush(60)
        assert all(map(disk.read, keys))
