import contextlib
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rigs.harness import eventually, free_port
from rigs.stores import Store, object_name


class Rig(Store):
    """One server, with `flags` after the usual ones. `client_options` are for valkey-py."""

    program = "valkey-server"

    def __init__(self, directory: Path, flags: Sequence[object] = (), **client_options: Any) -> None:
        super().__init__(directory)
        self.port, self.flags = free_port(), list(flags)
        # Not at the top, because the tests are also collected where it is not installed.
        self._valkey = importlib.import_module("valkey")
        self.client = self._valkey.Valkey("127.0.0.1", self.port, socket_timeout=20, **client_options)

    def url(self) -> str:
        return f"valkey://127.0.0.1:{self.port}"

    def start(self) -> None:
        self.directory.mkdir(exist_ok=True)
        usual = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.directory, "--save", ""]
        memory = ["--maxmemory", "2gb", "--maxmemory-policy", "allkeys-lru"]
        process = self.spawn([self.program, *map(str, usual + memory + self.flags)])
        eventually(lambda: process.poll() is not None or self._answers(), 60)
        if process.poll() is not None:
            raise RuntimeError(f"{self.program} did not start:\n{(self.directory / 'log').read_text()}")

    def read(self, key: bytes) -> bytes | None:
        data: bytes | None = self.client.get(object_name(key))
        return data

    def write(self, key: bytes, data: bytes) -> None:
        self.client.set(object_name(key), data)

    def _answers(self) -> bool:
        with contextlib.suppress(self._valkey.ConnectionError):
            return bool(self.client.ping())
        return False


class Redis(Rig):
    """Debian's."""

    program = "debian-redis-server"


def start_twemproxy(server: Rig) -> int:
    """Puts the proxy in front of a running server, with which it ends. Returns its port."""
    port, settings = free_port(), server.directory / "twemproxy.yml"
    pool = f"listen: 127.0.0.1:{port}\n  redis: true\n  servers:\n   - 127.0.0.1:{server.port}:1"
    settings.write_text(f"cache:\n  {pool}\n")
    statistics = ["-a", "127.0.0.1", "-s", str(free_port())]
    server.spawn(["debian-nutcracker", "-c", str(settings), *statistics, "-o", "/dev/stderr"])
    return port


def cluster_node(directory: Path) -> Rig:
    """A node for `form_cluster`. The others never give up on it by themselves, so that tests decide when."""
    flags = ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-node-timeout", 600_000]
    return Rig(directory, [*flags, "--cluster-require-full-coverage", "no", "--repl-diskless-sync-delay", 0])


def form_cluster(primaries: Sequence[Rig], spares: Sequence[Rig] = ()) -> None:
    """Shares the slots evenly among running nodes, in order, and waits until all agree."""
    nodes = [*primaries, *spares]
    for index, node in enumerate(primaries):
        start, end = (16384 * edge // len(primaries) for edge in (index, index + 1))
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", start, end - 1)
    for index, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for index, node in enumerate(nodes):
        for other in nodes[:index]:
            bus = other.client.config_get("cluster-port")["cluster-port"]
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)

    def is_ready(node: Rig) -> bool:
        info = node.client.execute_command("CLUSTER", "INFO")
        wanted = (b"state:ok", b"slots_ok:16384", b"known_nodes:%d" % len(nodes))
        is_meeting = b"handshake" in node.client.execute_command("CLUSTER", "NODES")
        return all(field in info for field in wanted) and not is_meeting

    eventually(lambda: all(map(is_ready, nodes)), 60)
