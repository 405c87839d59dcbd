"""A loopback of one's own, which can be cut. It needs root, iproute2 and iptables."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

CLONE_NEWNET = 0x40000000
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
    if os.readlink("/proc/thread-self/ns/net") == _MACHINE:
        raise RuntimeError("this would cut the machine's own network")
    subprocess.run(["iptables", "--append", "INPUT", "--jump", "DROP"], check=True)
    try:
        yield
    finally:
        subprocess.run(["iptables", "--delete", "INPUT", "--jump", "DROP"], check=True)
