"""Locking, NUMA, huge pages and ranges of a device, each with `doctor` beside `serve`. It needs root.

No DAX device is needed: a filled hugetlbfs file has the same alignment rules, and is used in the same way.
"""

import fcntl
import mmap
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from doctoring import accepted, consult, refused
from mappings import mapped
from rigs.actors import PAUSED_WRITER, actor
from rigs.chunks import MIB, chain, store, turn_over, verified
from rigs.harness import ROOT, eventually
from system.test_isolation import as_user, in_mounts

KEYS = chain("a", 8)
HUGE_PAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")


def add_huge_pages(count):
    """Returns how many the kernel has added."""
    with HUGE_PAGES.open() as setting:
        fcntl.flock(setting, fcntl.LOCK_EX)
        before = int(setting.read())
        HUGE_PAGES.write_text(str(before + count))
        return int(HUGE_PAGES.read_text()) - before


@pytest.fixture
def huge(tmp_path):
    """A hugetlbfs, with 160 MiB of pages for it. Ask for it before `make_sidecar`."""
    (mount := tmp_path / "huge").mkdir()
    subprocess.run(["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", mount], check=True)
    added = add_huge_pages(80)
    yield mount
    subprocess.run(["umount", "--lazy", mount], check=True)
    add_huge_pages(-added)


@pytest.fixture
def device(huge):
    (path := huge / "dax0.0").touch()
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 96 * MIB)
    return path


def fill(sidecar, keys=KEYS):
    with sidecar.client() as client:
        assert store(client, keys, MIB) == len(keys)


def served(sidecar, keys=KEYS):
    with sidecar.client() as client:
        return verified(client, keys, MIB)


def test_a_locked_pool_is_locked_whole_and_again_after_a_kill(make_sidecar):
    sidecar = make_sidecar(size="130MiB", lock="on")
    accepted(sidecar)
    fill(sidecar)
    for _ in range(2):
        eventually(lambda: mapped(sidecar.process.pid, sidecar.pool, "Locked") == 130 * MIB)
        assert served(sidecar.restart()) == 8


def test_locking_past_the_limit_says_what_to_change(make_sidecar):
    sidecar = make_sidecar(size="4MiB", lock="on")
    os.chown(sidecar.directory, 2001, 3000)
    user = as_user(2001, 3000)
    report = refused(sidecar, "limit of 4.0 MiB, and it is 1.0 MiB", ["prlimit", f"--memlock={MIB}", *user])
    assert "IPC_LOCK" in report and os.listdir(sidecar.directory) == []
    accepted(sidecar, ["prlimit", f"--memlock={MIB}:{4 * MIB}", *user])


@pytest.mark.parametrize("on_hugetlbfs", [False, True])
def test_a_pool_is_bound_to_its_node(huge, make_sidecar, on_hugetlbfs):
    sidecar = make_sidecar(size="130MiB", numa=0, **({"pool": huge / "pool"} if on_hugetlbfs else {}))
    assert "node 0" in accepted(sidecar)
    fill(sidecar)
    assert served(sidecar.restart()) == 8
    policies = Path(f"/proc/{sidecar.process.pid}/numa_maps").read_text().splitlines()
    bound = [line.split()[2] for line in policies if " bind:0 " in line]
    assert bound == [f"file={sidecar.settings['pool']}"]


def test_a_hugetlbfs_pool_grows_and_survives_kills_and_resizes(huge, make_sidecar):
    sidecar = make_sidecar(pool=huge / "pool", size="130MiB", lock="on")
    assert "65 huge pages of 2.0 MiB" in accepted(sidecar)
    with sidecar.client() as client:
        eventually(lambda: client.stats()["capacity_bytes"] == 130 * MIB)
        spans = client.reserve([120 * MIB])
        assert store(client, KEYS, MIB) == 8
        del spans
        assert mapped("self", huge / "pool", "KernelPageSize") == 2 * MIB
        for change in ({}, {"size": "140MiB"}, {"size": "32MiB"}, {"page_size": "2MiB"}):
            sidecar.restart(**change)
            assert verified(client, KEYS, MIB) == 8
    assert (sorted(os.listdir(sidecar.directory)), os.listdir(huge)) == (
        ["pool@0.control", "pool@0.scopes", "socket"],
        ["pool"],
    )
    assert (huge / "pool").stat().st_blocks * 512 == 32 * MIB


def test_a_hugetlbfs_pool_that_cannot_be_had_is_refused(huge, make_sidecar):
    sidecar = make_sidecar(pool=huge / "pool")
    refused(sidecar, "set it to 62MiB", size="63MiB")
    refused(sidecar, "nr_hugepages", size="64TiB", page_size="1GiB")
    refused(sidecar, "put --socket on a tmpfs", socket=huge / "socket")
    assert os.listdir(huge) == []


@pytest.mark.parametrize("filesystem", ["tmpfs", "hugetlbfs"])
def test_room_that_others_take_means_a_smaller_pool_that_outlasts_a_kill(huge, make_sidecar, filesystem):
    (mount := huge.with_name("capped")).mkdir()
    options = {"tmpfs": "size=150M", "hugetlbfs": "pagesize=2M,size=130M"}[filesystem]
    subprocess.run(["mount", "-t", filesystem, "-o", options, "none", mount], check=True)
    try:
        sidecar = make_sidecar(pool=mount / "pool").start()
        # A paused client holds the resize up, after the checks and before the growth.
        with actor(sidecar.socket, PAUSED_WRITER) as writer:
            assert writer.hear() == "reserved"
            writer.send(signal.SIGSTOP)
            sidecar.stop()
            sidecar.launch(size="128MiB", page_size="1MiB")
            eventually(lambda: "waiting for attached clients" in sidecar.log())
            subprocess.run(["fallocate", "-l", "32M", mount / "other"], check=True)
        eventually(lambda: "cannot grow" in sidecar.log())
        with sidecar.client() as client:
            turn_over(client, "a", 128 * MIB, size=8 * MIB)
            assert client.stats()["used_bytes"] == 64 * MIB
            assert store(client, KEYS, MIB) == 8
            with (mount / "other").open("ab", buffering=0) as other, pytest.raises(OSError, match="No space"):
                for length in range(32 * MIB, 256 * MIB, 2 * MIB):
                    os.posix_fallocate(other.fileno(), 0, length)

            sidecar.stop()
            refused(sidecar, "lower --size", size="130MiB")
            assert "serves what has grown" in accepted(sidecar)
            assert served(sidecar) == 8
            assert sidecar.stats()["capacity_bytes"] == 64 * MIB
            (mount / "other").unlink()
            eventually(lambda: client.stats()["capacity_bytes"] == 128 * MIB)
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


def test_records_are_not_trusted_for_a_hugetlbfs_file_that_another_sidecar_has_made(huge, make_sidecar):
    first, second = make_sidecar(pool=huge / "pool").start(), make_sidecar(pool=huge / "pool")
    fill(first)
    first.stop()
    refused(second, "not a pool")
    (huge / "pool").unlink()
    fill(second.start(), chain("b", 8))
    refused(first, "another sidecar is serving this pool")
    second.stop()
    assert served(first.start()) == 0


def test_sidecars_keep_to_their_ranges_of_a_device_through_kills_and_resizes(device, make_sidecar, tmp_path):
    low = make_sidecar(
        pool=device, pool_offset="2MiB", size="32MiB", tier=f"file://{tmp_path}/disk?size=1GiB"
    )
    high = make_sidecar(pool=device, pool_offset="34MiB", size="32MiB")
    before = device.stat()
    accepted(low)
    accepted(high)
    with high.client() as client:
        spans = client.reserve([23 * MIB])
        assert store(client, KEYS, MIB) == 8
        del spans
        with low.client() as neighbour:
            # A chunk that is evicted before the disk has it is dropped, so the pool turns over in two halves.
            for name in ("b", "later"):
                turn_over(neighbour, name, 20 * MIB)
                assert neighbour.flush()
            assert verified(neighbour, chain("b", 1), MIB) == 1
            assert store(neighbour, chain("c", 8), MIB) == 8
            assert served(low.restart(), chain("c", 8)) == 8
        for change in ({}, {"size": "48MiB"}, {"size": "16MiB"}):
            high.restart(**change)
            assert verified(client, KEYS, MIB) == 8
    example = [sys.executable, ROOT / "examples/plain_client.py", high.socket]
    subprocess.run(example, check=True, stdout=subprocess.DEVNULL)

    contents, after = device.read_bytes(), device.stat()
    assert 34 * MIB <= contents.index(b"keys and values") < 50 * MIB
    assert not any(contents[start * MIB : end * MIB].strip(b"\0") for start, end in [(0, 2), (66, 96)])
    assert (after.st_ino, after.st_size, after.st_mode) == (before.st_ino, before.st_size, before.st_mode)
    assert f"{os.minor(after.st_dev):02x}:{after.st_ino} " not in Path("/proc/locks").read_text()


def is_blank(device, start, end):
    return not device.read_bytes()[start * MIB : end * MIB].strip(b"\0")


def test_the_range_that_a_smaller_pool_gives_up_is_overwritten(device, make_sidecar):
    sidecar = make_sidecar(pool=device, pool_offset="2MiB", size="32MiB").start()
    neighbour = make_sidecar(pool=device, pool_offset="34MiB", size="16MiB").start()
    fill(neighbour)
    with sidecar.client() as client:
        spans = client.reserve([23 * MIB])
        assert store(client, KEYS, MIB) == 8
        del spans
    assert not is_blank(device, 18, 34)
    sidecar.restart(size="16MiB")
    assert is_blank(device, 18, 34)
    assert served(sidecar) == served(neighbour) == 8
    accepted(make_sidecar(pool=device, pool_offset="18MiB", size="16MiB"))


def test_the_next_sidecar_overwrites_a_range_that_a_killed_one_had_yet_to(device, make_sidecar):
    sidecar = make_sidecar(pool=device, pool_offset="2MiB", size="32MiB").start()
    fill(sidecar, chain("old", 28))
    sidecar.stop()
    with device.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        mark, tail = slice(2 * MIB, 2 * MIB + 4096), slice(18 * MIB, 34 * MIB)
        old_mark, old_tail = memory[mark], memory[tail]
    sidecar.start(size="16MiB").stop()
    # The records are now those of the smaller pool, and the device is put back to before the overwriting.
    with device.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[mark], memory[tail] = old_mark, old_tail
    assert not is_blank(device, 18, 34)
    sidecar.start()
    assert is_blank(device, 18, 34)


def test_a_smaller_pool_spares_a_range_that_another_has_taken_meanwhile(device, make_sidecar):
    sidecar = make_sidecar(pool=device, pool_offset="2MiB", size="32MiB").start()
    sidecar.stop()
    other = make_sidecar(pool=device, pool_offset="18MiB", size="16MiB").start()
    fill(other)
    sidecar.start(size="16MiB")
    assert served(other) == 8


def test_a_range_that_is_misaligned_too_long_or_taken_is_refused(device, make_sidecar):
    owner = make_sidecar(pool=device, pool_offset="32MiB", size="32MiB").start()
    other = make_sidecar(pool=device, size="32MiB")
    refused(other, "set it to 2MiB", pool_offset="3MiB")
    refused(other, "the device has 96.0 MiB", pool_offset="66MiB")
    refused(other, "drop --numa", pool_offset="64MiB", numa=0)
    refused(other, f"process {owner.process.pid} has this range", pool_offset="2MiB")
    owner.stop()
    refused(other, "would overlap the 32.0 MiB", pool_offset="62MiB", socket=owner.directory / "other")
    accepted(other, pool_offset="64MiB", socket=owner.directory / "other")


def test_sidecars_that_share_only_the_device_refuse_each_others_ranges(device, make_sidecar):
    alone = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    owner = make_sidecar(pool=device, pool_offset="32MiB", size="32MiB").start()
    fill(owner)
    other = make_sidecar(pool=device, size="32MiB")
    for offset in ("2MiB", "32MiB", "62MiB"):
        refused(other, "that another sidecar is serving", alone, pool_offset=offset)
    assert served(owner.restart()) == 8

    owner.stop()
    fill(other.start(pool_offset="34MiB"), chain("b", 8))
    other.stop()
    assert served(owner.start()) == 0, "its range has been another's"


def test_a_range_without_its_control_file_starts_empty_once_the_old_clients_have_gone(device, make_sidecar):
    sidecar = make_sidecar(pool=device, pool_offset="2MiB").start()
    fill(sidecar)
    with actor(sidecar.socket, PAUSED_WRITER) as writer:
        assert writer.hear() == "reserved"
        sidecar.stop()
        (sidecar.directory / f"dax0.0@{2 * MIB}.control").unlink()
        with pytest.raises(RuntimeError, match="has this range"):
            sidecar.start()
    assert served(sidecar.start()) == 0


def test_a_client_finds_a_device_when_the_sockets_volume_is_mounted_elsewhere(device, make_sidecar, tmp_path):
    sidecar = make_sidecar(pool=device, pool_offset="2MiB").start()
    fill(sidecar)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    moved = in_mounts('mount --bind "$1" "$2"; mount -t tmpfs none "$1"', sidecar.directory, elsewhere)
    with actor(elsewhere / "socket", "print(verified(client, chain('a', 8), MIB))", moved) as reader:
        assert reader.hear() == "8"


def test_a_character_device_has_the_size_and_alignment_that_sysfs_gives(make_sidecar, tmp_path):
    """The device is a node of our own for /dev/zero, which can be mapped but shares nothing."""
    os.mknod(device := tmp_path / "dax0.0", stat.S_IFCHR | 0o600, os.makedev(1, 5))
    (home := tmp_path / "char/1:5").mkdir(parents=True)
    (home / "subsystem").symlink_to("../../bus/dax")
    (home / "size").write_text(f"{4 << 30}\n")
    (home / "align").write_text(f"{1 << 30}\n")
    sysfs = in_mounts('mount --bind "$1" /sys/dev/char', home.parent)
    sidecar = make_sidecar(pool=device, size="1GiB")
    refused(sidecar, "only multiples of 1.0 GiB", sysfs, size="64MiB")
    refused(sidecar, "the device has 4.0 GiB", sysfs, pool_offset="4GiB")
    assert "has 4.0 GiB in units of 1.0 GiB" in accepted(sidecar, sysfs)
    assert sidecar.stats()["capacity_bytes"] == 1 << 30 and device.stat().st_mode == stat.S_IFCHR | 0o600


def test_doctor_and_serve_agree_on_permissions(make_sidecar):
    sidecar, first, second = make_sidecar(), as_user(2001, 3000), as_user(2002, 3000)

    def starts(prefix, **changes):
        _, started = consult(sidecar, prefix, **changes)
        sidecar.stop()
        return started

    assert not starts(first)
    sidecar.directory.chmod(0o1777)
    assert starts(first)
    assert not starts(second), "the stale socket is the first user's"
    os.unlink(sidecar.socket)
    assert not starts(as_user(2003, 3001))
    assert starts(second)
    assert not starts(second, size="32MiB"), "the control file would be replaced"
    sidecar.pool.chmod(0o060)
    assert not starts(second, size="64MiB")
