"""The yardstick for lookups: the same keys to a pyzmq ROUTER in another process, and back."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zmq

from bench.peers import ECHO, Call, Connect, Peer
from rigs.harness import running

SERVER = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
while True:
    socket.send_multipart(socket.recv_multipart())
"""


class Echo(Peer):
    def __init__(self, endpoint: str) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(endpoint)

    def lookup(self, keys: list[bytes]) -> Call:
        message = msgspec.msgpack.encode(keys)

        def echo() -> int:
            self.socket.send(message)
            return len(keys) if self.socket.recv() == message else 0

        return echo

    def close(self) -> None:
        self.socket.close(linger=0)


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    endpoint = f"ipc://{directory}/echo"
    with running([sys.executable, "-c", SERVER, endpoint], directory / "echo.log"):
        yield {ECHO: functools.partial(Echo, endpoint)}
