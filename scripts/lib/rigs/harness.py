"""Real processes for the tests, the benchmarks and the chaos run."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import kvsidecar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[3]
BINARY = os.environ.get("KVSIDECAR_DEV_BINARY", str(ROOT / "target/release/kvsidecar"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Below the range for outgoing connections, and above those that Mooncake picks for itself.
_PORTS = range(20_000, 28_000)
_claims = contextlib.ExitStack()


def eventually(condition: Callable[[], T], seconds: float = 20.0) -> T:
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was not true within {seconds} s")
        time.sleep(0.005)
    return value


def free_port() -> int:
    """It stays free until it is used, since neither the kernel nor another call of this gives it out."""
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0kvsidecar-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
            _claims.enter_context(stack.pop_all())
            return port
    raise OSError(f"no port in {_PORTS} is free")


@contextlib.contextmanager
def running(command: Sequence[str], log: Path, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a server in a process group of its own, which ends with SIGKILL."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class PlainKeysClient(kvsidecar.Client):
    """Stores a tenant's chunks under the keys as given, as engines do and as release 0.1 did."""

    _keys_name_tenant = True


class Sidecar:
    """A sidecar with its socket and pool in a directory of their own. Settings are flags: `size="1GiB"`."""

    def __init__(self, directory: Path | None = None, **settings: object) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="kvsidecar-", dir=directory or "/dev/shm"))
        self.socket = str(self.directory / "socket")
        self.pool, self.control = self.directory / "pool", self.directory / "pool.control"
        self.settings = {"socket": self.socket, "pool": self.pool, "size": "64MiB", "http": "off"} | settings
        self.process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.NamedTemporaryFile("ab", prefix="kvsidecar-", suffix=".log")  # noqa: SIM115

    def command(self, **changes: object) -> list[str]:
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in (self.settings | changes).items())
        return [BINARY, "serve", *flags]

    def launch(self, prefix: Sequence[str] = (), **changes: object) -> subprocess.Popen[bytes]:
        """Starts it, behind a command such as `unshare`, and does not wait. The changes last."""
        self.settings |= changes
        # A test's new pool stays empty unless it asks for `warm`. The first release has no such flag.
        environment = os.environ | {"KVSIDECAR_WARM": "off"}
        self.process = subprocess.Popen([*prefix, *self.command()], stderr=self._log, env=environment)
        return self.process

    def start(self, prefix: Sequence[str] = (), **changes: object) -> "Sidecar":
        process = self.launch(prefix, **changes)
        eventually(lambda: process.poll() is not None or self.is_listening(), 60)
        if process.poll() is not None:
            raise RuntimeError(f"the sidecar did not start:\n{self.log()}")
        return self

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0

    def send(self, number: signal.Signals) -> None:
        assert self.process is not None
        self.process.send_signal(number)
        if number == signal.SIGSTOP:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def stop(self, number: signal.Signals = signal.SIGKILL) -> int:
        assert self.process is not None
        self.process.send_signal(number)
        return self.process.wait(30)

    def restart(self, **changes: Any) -> "Sidecar":
        self.stop()
        return self.start(**changes)

    def client(self, kind: type[kvsidecar.Client] = kvsidecar.Client, **options: Any) -> kvsidecar.Client:
        """A strict client unless told otherwise, so that a fault cannot pass for a miss."""
        options = {"strict": True, "timeout": 10.0} | options
        return kind(self.socket, **options)

    def run(self, subcommand: str, *arguments: str) -> str:
        command = [BINARY, subcommand, "--socket", self.socket, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def stats(self) -> dict[str, Any]:
        return dict(json.loads(self.run("stats", "--json")))

    def kept(self) -> dict[str, tuple[int, int]]:
        """For each name that this sidecar wants: the chunks that it holds, and all the name's chunks."""
        rows = json.loads(self.run("kept", "--json"))
        return {row["name"]: (row["held_chunks"], row["chunks"]) for row in rows if row["is_wanted"]}

    def explain(self, request_id: str) -> dict[str, Any]:
        (request,) = json.loads(self.run("explain", "--json", request_id))
        return dict(request)

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def __enter__(self) -> "Sidecar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process is not None:
            self.stop()
        self._log.close()
        shutil.rmtree(self.directory)
