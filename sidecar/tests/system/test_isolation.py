"""What containers do to the sidecar and its clients, done with the kernel's own tools. It needs root."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from rigs.actors import PAUSED_WRITER, actor
from rigs.chunks import MIB, chain, store, turn_over, verified
from rigs.harness import eventually

NAMESPACES = ["unshare", "--pid", "--ipc", "--net", "--mount", "--fork", "--kill-child"]


def in_mounts(script, *arguments):
    """A prefix that runs a command after `script`, in a mount namespace of its own."""
    return [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        f'{script}; shift {len(arguments)}; exec "$@"',
        "sh",
        *map(str, arguments),
    ]


def as_user(user, group):
    """It may read everything, so that it can start wherever the checkout is, but write only as itself."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--pdeathsig=keep", *reading]


def test_the_safety_rules_hold_across_namespaces_users_and_mount_paths(make_sidecar, tmp_path):
    sidecar = make_sidecar()
    os.chown(sidecar.directory, 2001, 3000)
    sidecar.directory.chmod(0o770)
    sidecar.start([*NAMESPACES, *as_user(2001, 3000)])
    moved = in_mounts('mount --bind "$1" "$2"; mount -t tmpfs none "$1"', sidecar.directory, tmp_path)
    elsewhere = [*moved, *NAMESPACES, *as_user(2002, 3000)]

    with (
        sidecar.client() as client,
        actor(tmp_path / "socket", PAUSED_WRITER, elsewhere) as paused,
        actor(tmp_path / "socket", PAUSED_WRITER, elsewhere) as killed,
    ):
        assert paused.hear() == killed.hear() == "reserved"
        paused.send(signal.SIGSTOP)
        killed.send(signal.SIGKILL)
        eventually(lambda: client.stats()["held_bytes"] == 8 * MIB)
        sidecar.stop()
        eventually(lambda: not sidecar.is_listening())
        sidecar.start([*NAMESPACES, *as_user(2003, 3000)])
        turn_over(client, "writes", 128 * MIB)
        assert store(client, chain("others", 64), MIB) == 56
        paused.send(signal.SIGCONT)
        paused.go_on()
        assert paused.hear() == "1"
        assert (verified(client, chain("others", 64), MIB), verified(client, chain("slow", 1), 8 * MIB)) == (
            56,
            1,
        )


def test_a_client_that_may_not_map_the_pool_is_told_what_to_change(sidecar, capfd):
    # The sidecar sets the socket's mode after it listens, and before it answers.
    sidecar.stats()
    os.chmod(sidecar.socket, 0o666)
    with actor(sidecar.socket, "", as_user(2002, 3000)) as stranger:
        assert stranger.process.wait() == 1
    assert "share a group with the sidecar" in capfd.readouterr().err


def test_a_size_past_dockers_default_shm_is_refused_with_both_numbers(make_sidecar):
    sidecar = make_sidecar(size="1GiB")
    small = in_mounts('mount -t tmpfs -o size=64m none "$1"', sidecar.directory)
    assert sidecar.launch(small).wait() == 1
    assert all(part in sidecar.log() for part in ["1.0 GiB", "64.0 MiB free", "shm_size"])


@pytest.fixture
def small_cgroup():
    """The file that takes a process into a new cgroup with 128 MiB of memory."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in groups:
        group, limit = Path(f"/sys/fs/cgroup/memory{groups['memory']}"), "memory.limit_in_bytes"
    else:
        group, limit = Path("/sys/fs/cgroup"), "memory.max"
    (group := group / f"kvsidecar-test-{os.getpid()}").mkdir()
    try:
        (group / limit).write_text(str(128 * MIB))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def test_a_size_past_the_cgroups_limit_is_refused_with_both_numbers(small_cgroup, make_sidecar):
    sidecar = make_sidecar(size="1GiB")
    assert sidecar.launch(["sh", "-ec", 'echo $$ >"$0"; exec "$@"', str(small_cgroup)]).wait() == 1
    assert all(part in sidecar.log() for part in ["1.0 GiB", "limit is 128.0 MiB", "resources.limits.memory"])


def test_a_volume_that_others_fill_up_means_a_smaller_pool_and_no_sigbus(make_sidecar):
    sidecar = make_sidecar(size="2GiB")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2100m", "none", sidecar.directory], check=True)
    try:
        sidecar.start().send(signal.SIGSTOP)
        taken = sidecar.pool.stat().st_blocks * 512 // MIB
        subprocess.run(["mount", "-o", f"remount,size={taken + 100}m", sidecar.directory], check=True)
        sidecar.send(signal.SIGCONT)
        eventually(lambda: "cannot grow" in sidecar.log())
        with sidecar.client() as client:
            capacity = client.stats()["capacity_bytes"]
            turn_over(client, "a", 2 * capacity, size=8 * MIB)
            assert client.stats()["used_bytes"] == capacity < 2048 * MIB
    finally:
        sidecar.stop()
        subprocess.run(["umount", "--lazy", sidecar.directory], check=True)
