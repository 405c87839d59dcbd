"""Linux under QEMU's software emulation, with two NUMA nodes and an NVDIMM.

It can reach nothing outside itself, except for one port of our loopback if it is given one.
"""

import contextlib
import lzma
import shutil
import socket
import subprocess
import time

from emulated.wheels import EMULATION
from rigs.harness import eventually, free_port, running

QEMU = EMULATION / "qemu"
TREE = EMULATION / "guest"
BUSYBOX = TREE / "usr/bin/busybox"
HOST = "10.0.2.100"
"""Where the guest finds that port."""

INIT = """#!/busybox sh
/busybox mount -t devtmpfs none /dev
for module in /modules/*; do /busybox insmod "$module"; done
until /busybox mount -t ext4 /dev/vda /root; do /busybox sleep 1; done
exec /busybox switch_root /root /start
"""
START = """#!/bin/bash -e
export PATH=/usr/sbin:/usr/bin:/applets:/opt/kvsidecar/bin PYTHONPATH=/opt/kvsidecar
mkdir -p /applets && /usr/bin/busybox --install -s /applets
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir -p /dev/shm /dev/pts
ln -s /proc/self/fd /dev/fd
mount -t tmpfs none /dev/shm
mount -t devpts none /dev/pts
mount -t cgroup2 none /sys/fs/cgroup
mount --make-rshared /
hostname guest
echo root:x:0:0::/root:/bin/bash >/etc/passwd
modprobe virtio_net
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
nc -ll -p 23 -e /usr/bin/env --default-signal /bin/bash &
while true; do sleep 60; done
"""


class Guest:
    def __init__(self, port):
        self._port = port

    def attempt(self, script):
        """The status and the output of a shell script. The status is None if the guest does not answer."""
        with socket.create_connection(("127.0.0.1", self._port), timeout=600) as connection:
            connection.sendall(f"(set -e\n{script}\n) </dev/null 2>&1; echo status $?; exit\n".encode())
            with contextlib.suppress(ConnectionError), connection.makefile() as reply:
                output, found, status = reply.read().rpartition("status ")
                if found:
                    return int(status), output
        return None, ""

    def __call__(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"{script}\n{output}"
        return output

    def start(self, command, log):
        """Starts it in the background, and returns its process id."""
        return int(self(f"setsid {command} >>{log} 2>&1 3>&- & echo $!"))

    def write(self, path, text):
        self(f"mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND")


def make_initial_disk(directory):
    """It has just the modules that are needed to mount the real one."""
    (root := directory / "initial").mkdir()
    for name in ("dev", "modules", "root"):
        (root / name).mkdir()
    (version,) = (path.name for path in (TREE / "usr/lib/modules").iterdir())
    needs = ["chroot", TREE, "/usr/sbin/modprobe", "-S", version, "--show-depends", "-a"]
    lines = subprocess.check_output(
        [*needs, "crc32c_generic", "virtio_pci", "virtio_blk", "ext4"], text=True
    ).splitlines()
    for number, path in enumerate(
        dict.fromkeys(line.split()[1] for line in lines if line.startswith("insmod"))
    ):
        (root / f"modules/{number:02}.ko").write_bytes(lzma.decompress((TREE / path[1:]).read_bytes()))
    shutil.copy(BUSYBOX, root)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    subprocess.run(f"find . | {BUSYBOX} cpio -o -H newc >../initial.cpio", shell=True, cwd=root, check=True)
    return directory / "initial.cpio"


def make_disk(directory, files):
    root = directory / "root"
    subprocess.run(["cp", "--archive", TREE, root], check=True)
    for path, source in files.items():
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "--archive", source, root / path[1:]], check=True)
    (root / "start").write_text(START)
    (root / "start").chmod(0o755)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, directory / "disk", "8G"], check=True)
    shutil.rmtree(root)
    return directory / "disk"


@contextlib.contextmanager
def boot(directory, files, host_port=None):
    """`files` maps paths in the guest to files or folders of this machine."""
    port = free_port()
    network = f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:23"
    if host_port:
        network += f",guestfwd=tcp:{HOST}:{host_port}-cmd:{BUSYBOX} nc 127.0.0.1 {host_port}"
    libraries = QEMU / "usr/lib/x86_64-linux-gnu"
    (kernel,) = TREE.glob("boot/vmlinuz-*")
    command = [
        libraries / "ld-linux-x86-64.so.2",
        "--library-path",
        libraries,
        QEMU / "usr/bin/qemu-system-x86_64",
    ]
    command += [
        "-L",
        QEMU / "usr/share/qemu",
        "-L",
        QEMU / "usr/share/seabios",
        "-nodefaults",
        "-display",
        "none",
    ]
    command += ["-machine", "q35,nvdimm=on", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2,sockets=2"]
    command += ["-m", "4G,slots=2,maxmem=8G", "-serial", f"file:{directory}/console", "-no-reboot"]
    for node in range(2):
        command += [
            "-object",
            f"memory-backend-ram,id=node{node},size=2G",
            "-numa",
            f"node,cpus={node},memdev=node{node}",
        ]
    command += ["-object", "memory-backend-ram,id=persistent,size=513M"]
    command += ["-device", "nvdimm,memdev=persistent,label-size=1M"]
    command += ["-drive", f"file={make_disk(directory, files)},format=raw,if=virtio,cache=unsafe"]
    command += ["-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile="]
    command += ["-kernel", kernel, "-initrd", make_initial_disk(directory)]
    command += ["-append", "console=ttyS0 panic=-1 mitigations=off quiet"]
    guest = Guest(port)

    def is_up():
        time.sleep(1)
        assert process.poll() is None, "".join(path.read_text() for path in directory.glob("[cl]o[ng]*"))
        with contextlib.suppress(OSError):
            return guest.attempt("true")[0] == 0

    with running(command, directory / "log", QEMU_MODULE_DIR=str(libraries / "qemu")) as process:
        eventually(is_up, 600)
        yield guest
    (directory / "disk").unlink()
