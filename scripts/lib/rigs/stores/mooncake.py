"""A Mooncake master, and one client that holds the store's memory."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from rigs.harness import eventually, free_port
from rigs.stores import Store, object_name

ABSENT = 3


def program(name: str) -> str:
    """The wheel's own binary, which starts sooner than its launcher."""
    package = importlib.util.find_spec("mooncake")
    if package is None or package.origin is None:
        raise RuntimeError("Mooncake is not installed: run this through scripts/with-engines")
    return str(Path(package.origin).with_name(name))


def connect(master: str) -> Any:
    """Mooncake's own client, with no memory to give to the store."""
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    client = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    if code := client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 32 << 20, "tcp", "", master):
        raise RuntimeError(f"Mooncake's client did not start: {code}")
    return client


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Rig(Store):
    def __init__(self, directory: Path, memory: str = "1024MB") -> None:
        super().__init__(directory)
        self.memory = memory
        self.port = free_port()
        self.master = f"127.0.0.1:{self.port}"

    def url(self) -> str:
        return f"mooncake://{self.master}?local_hostname=127.0.0.1"

    def start(self) -> None:
        self.start_master()
        self.start_holder()

    def start_master(self, *flags: str) -> subprocess.Popen[bytes]:
        addresses = ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}", "--metrics_host=127.0.0.1"]
        master = self.spawn([program("mooncake_master"), *addresses, f"--metrics_port={free_port()}", *flags])
        eventually(lambda: is_listening(self.port), 60)
        return master

    def start_holder(self) -> subprocess.Popen[bytes]:
        port = free_port()
        flags = ["--host=127.0.0.1", f"--port={port}", "--metadata_server=P2PHANDSHAKE"]
        flags += [f"--master_server_address={self.master}", f"--global_segment_size={self.memory}"]
        holder = self.spawn([program("mooncake_client"), *flags])
        # It listens only once its memory is mounted.
        eventually(lambda: is_listening(port), 60)
        return holder

    def read(self, key: bytes) -> bytes | None:
        return self._run("read", object_name(key), b"")

    def write(self, key: bytes, data: bytes) -> None:
        self._run("write", object_name(key), data)

    def replicas(self, name: str) -> int:
        return int(self._run("count", name, b"") or 0)

    def remove(self, name: str) -> None:
        self._run("remove", name, b"")

    def begin_replacing(self, name: str) -> None:
        """Leaves the object as a writer does that has removed it and has not yet written it again."""
        self._run("begin", name, b"")

    def _run(self, action: str, name: str, data: bytes) -> bytes | None:
        """In a process of its own, since the client's threads would outlive the servers."""
        command = [sys.executable, "-m", "rigs.stores.mooncake", self.master, action, name]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run(command, input=data, capture_output=True, env=environment, timeout=60)
        if result.returncode not in (0, ABSENT):
            raise RuntimeError(f"Mooncake's client could not {action}:\n{result.stderr.decode()}")
        return None if result.returncode == ABSENT else result.stdout


def _main(master: str, action: str, name: str) -> None:
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        client = connect(master)
        if action == "write":
            client.remove(name, True)
            status = 1 if client.put(name, sys.stdin.buffer.read()) else 0
        elif action == "remove":
            status = 1 if client.remove(name, True) else 0
        elif action == "begin":
            client.remove(name, True)
            status = 1 if client.batch_put_session_start([name], [100])[0] else 0
        elif action == "count":
            status = 0 if output.write(b"%d" % len(client.get_replica_desc(name))) else 1
        else:
            status = 0 if output.write(client.get(name)) else ABSENT
    # Closing the client would take a second.
    os._exit(status)


if __name__ == "__main__":
    _main(*sys.argv[1:])
