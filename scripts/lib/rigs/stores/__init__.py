"""The real stores behind the tiers, as the tests and the benchmarks run them. Each module has a `Rig`."""

import abc
import contextlib
import importlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rigs import network
from rigs.harness import running

if TYPE_CHECKING:
    from typing_extensions import Self


def object_name(key: bytes) -> str:
    return f"kvsidecar/1/{key.hex()}"


class Store(abc.ABC):
    """A store on loopback, with its files in `directory`. It starts on entry, and ends on exit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.processes: list[subprocess.Popen[bytes]] = []
        self._running = contextlib.ExitStack()

    @abc.abstractmethod
    def url(self) -> str:
        """For --tier. It stays the same when the store is started again."""

    @abc.abstractmethod
    def start(self) -> None:
        """Starts the servers with `spawn`, and waits until they work."""

    @abc.abstractmethod
    def read(self, key: bytes) -> bytes | None:
        """The stored object, through a client that is not ours."""

    @abc.abstractmethod
    def write(self, key: bytes, data: bytes) -> None:
        """Replaces the stored object, likewise."""

    def spawn(self, command: Sequence[str], **environment: str) -> subprocess.Popen[bytes]:
        process = self._running.enter_context(running(command, self.directory / "log", **environment))
        self.processes.append(process)
        return process

    def send(self, number: signal.Signals) -> None:
        for process in self.processes:
            os.killpg(process.pid, number)

    def kill(self) -> None:
        self._running.close()
        self.processes.clear()

    def __enter__(self) -> "Self":
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.kill)
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def make(kind: str, directory: Path) -> Store:
    store: Store = importlib.import_module(f"rigs.stores.{kind}").Rig(directory)
    return store


OUTAGES = ("frozen", "killed", "cut off")


@contextlib.contextmanager
def outage(store: Store, kind: str) -> Iterator[None]:
    """The store works again on exit. To be cut off, it must have started within `network.own_loopback`."""
    if kind == "cut off":
        with network.cut():
            yield
    elif kind == "frozen":
        store.send(signal.SIGSTOP)
        yield
        store.send(signal.SIGCONT)
    else:
        store.kill()
        yield
        store.start()
