"""The stores that are compared, each used in the fastest way that it documents.

Each module has `serve(directory)`, a context manager that starts the servers and gives a name
and a `Connect` for each way to use them, which may be called in another process.
"""

import contextlib
import importlib
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench.workload import Bytes, Cache, engine_memory
from rigs.harness import eventually
from rigs.network import own_loopback

POOL = 1 << 30
MEMCPY, ECHO = "memcpy", "pyzmq echo"

Call = Callable[[], int]
"""The part of a transfer or a lookup that is timed. It returns how many chunks it moved or found."""


class Peer:
    """A client. Its methods do what an engine could do ahead of time, and return the rest as a `Call`."""

    def memory(self, nbytes: int) -> Bytes:
        """Random bytes for the engine's caches."""
        return engine_memory(nbytes)

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        raise NotImplementedError

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        raise NotImplementedError

    def lookup(self, keys: list[bytes]) -> Call:
        raise NotImplementedError

    def settle(self) -> None:
        """Ends what the last lookup or get began."""

    def forget(self, keys: list[bytes]) -> None:
        """Makes room, in a store that would otherwise refuse puts or evict in the background."""

    def close(self) -> None:
        pass


Connect = Callable[[], Peer]


@contextlib.contextmanager
def serving(*modules: str) -> Iterator[dict[str, Connect]]:
    with contextlib.ExitStack() as stack:
        # Mooncake listens on every interface whatever it is told. With root, it gets only a loopback.
        with contextlib.suppress(OSError):
            stack.enter_context(own_loopback())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ways: dict[str, Connect] = {}
        for module in modules:
            ways |= stack.enter_context(importlib.import_module(f"bench.peers.{module}").serve(directory))
        yield ways


@contextlib.contextmanager
def connected(ways: dict[str, Connect], without: Sequence[str] = ()) -> Iterator[dict[str, Peer]]:
    with contextlib.ExitStack() as stack:
        names = [name for name in ways if name not in without]
        yield {name: stack.enter_context(contextlib.closing(ways[name]())) for name in names}


def wait_for(port: int) -> None:
    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(is_listening, 180)
