"""A loopback of one's own, which can be cut or joined to a second node.

It needs root, iproute2 and iptables.
"""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

CLONE_NEWNET = 0x40000000
NODES = ("10.0.0.1", "10.0.0.2")
_MACHINE = os.readlink("/proc/thread-self/ns/net")


@contextlib.contextmanager
def own_loopback() -> Iterator[None]:
    """Moves this thread, and the processes that it starts, to a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.setns(original.fileno(), CLONE_NEWNET)


@contextlib.contextmanager
def cut() -> Iterator[None]:
    """Silently drops every packet. Use it within `own_loopback`."""
    _require_own_network()
    subprocess.run(["iptables", "--append", "INPUT", "--jump", "DROP"], check=True)
    try:
        yield
    finally:
        subprocess.run(["iptables", "--delete", "INPUT", "--jump", "DROP"], check=True)


@contextlib.contextmanager
def two_nodes() -> Iterator[list[list[str]]]:
    """For each of two nodes, a prefix that runs a command on it. Use it within `own_loopback`.

    Each has a /dev/shm of its own, and its address of `NODES` on the device `node`. The first has this
    thread's network.
    """
    _require_own_network()
    with _namespaces("--mount") as first, _namespaces("--mount", "--net") as second:
        prefixes = [["nsenter", f"--target={holder}", "--net", "--mount"] for holder in (first, second)]
        subprocess.run(f"ip link add node type veth peer name node netns {second}".split(), check=True)
        for prefix, address in zip(prefixes, NODES, strict=True):
            for step in (f"address add {address}/24 dev node", "link set node up", "link set lo up"):
                subprocess.run([*prefix, "ip", *step.split()], check=True)
        yield prefixes


@contextlib.contextmanager
def _namespaces(*kinds: str) -> Iterator[int]:
    """The id of a process that keeps them alive."""
    command = ["unshare", *kinds, "sh", "-c", "mount -t tmpfs tmpfs /dev/shm && echo ready && cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout and holder.stdout.readline()
        yield holder.pid


def _require_own_network() -> None:
    if os.readlink("/proc/thread-self/ns/net") == _MACHINE:
        raise RuntimeError("this would change the machine's own network")
