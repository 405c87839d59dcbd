"""The pool on a real DAX device, and on a machine with two NUMA nodes."""

import re
from pathlib import Path

import pytest

from emulated.guest import boot
from emulated.wheels import install
from rigs.harness import eventually

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guest")
    files = {"/opt/kvsidecar": install("x86_64", directory / "package")}
    with boot(
        directory, files | {"/opt/kvsidecar/engine.py": Path(__file__).with_name("engine.py")}
    ) as guest:
        guest("modprobe -a nfit nd_pmem dax_pmem device_dax")
        eventually(lambda: guest.attempt("test -e /dev/pmem0")[0] == 0, 120)
        guest("ndctl create-namespace --force --reconfig namespace0.0 --mode devdax --align 2M")
        yield guest


class Sidecar:
    """It has a PID namespace and a folder of its own, as in a container."""

    def __init__(self, guest, name):
        self.guest, self.folder = guest, f"/dev/shm/{name}"
        self.socket = f"{self.folder}/socket"

    def command(self, flags):
        self.guest(f"mkdir -p {self.folder}")
        alone = "unshare --pid --kill-child --mount-proc"
        return f"{alone} kvsidecar serve --socket {self.socket} --http off {flags}"

    def start(self, flags):
        self.process = self.guest.start(self.command(flags), f"{self.folder}/log")
        eventually(lambda: self.guest.attempt(f"kvsidecar health --socket {self.socket}")[0] == 0, 120)
        return self

    def kill(self):
        self.guest(f"kill -9 {self.process}")

    def ask(self, *words):
        script = f"import engine; print(engine.answer(*{words}))"
        return self.guest(f'KVSIDECAR_SOCKET={self.socket} python3 -c "{script}"').strip()


def test_a_pool_on_a_device_survives_a_kill_and_overlapping_ranges_are_refused(guest):
    low, high = Sidecar(guest, "low"), Sidecar(guest, "high")
    own = "--pool /dev/dax0.0 --size 128MiB --pool-offset 64MiB"
    assert low.start(own).ask("put", "a", 100) == "[100, True]"
    low.kill()
    assert low.start(own).ask("get", "a", 100) == "100"

    # A container gets a device node of its own, so no file lock could reach it.
    guest("cp -a /dev/dax0.0 /dev/other")
    for offset in ("0", "64MiB", "190MiB"):
        status, output = guest.attempt(
            high.command(f"--pool /dev/other --size 128MiB --pool-offset {offset}")
        )
        assert status == 1 and "that another sidecar is serving" in output
    assert (
        high.start("--pool /dev/other --size 128MiB --pool-offset 192MiB").ask("put", "b", 120)
        == "[120, True]"
    )
    assert low.ask("get", "a", 100) == "100"
    low.kill()
    high.kill()


@pytest.mark.parametrize("node", [0, 1])
def test_the_pools_pages_are_on_the_node_that_was_asked_for(guest, node):
    def shared_mebibytes():
        lines = guest("grep Shmem: /sys/devices/system/node/node[01]/meminfo")
        return [int(kibibytes) >> 10 for kibibytes in re.findall(r"(\d+) kB", lines)]

    sidecar, before = Sidecar(guest, f"node{node}"), shared_mebibytes()
    # The sidecar runs on the other node, from which its pages would otherwise come.
    command = sidecar.command(f"--pool {sidecar.folder}/pool --size 256MiB --numa {node}")
    sidecar.process = guest.start(f"taskset -c {1 - node} {command}", f"{sidecar.folder}/log")
    eventually(lambda: "its full size" in guest(f"cat {sidecar.folder}/log"), 120)
    assert sidecar.ask("put", "a", 200) == "[200, True]"
    grown = [after - earlier for after, earlier in zip(shared_mebibytes(), before, strict=True)]
    sidecar.kill()
    assert grown[node] >= 255 and grown[1 - node] <= 8
