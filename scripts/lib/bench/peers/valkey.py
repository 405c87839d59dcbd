"""Valkey on a Unix socket. Commands are pipelined, and values go straight between the socket and the engine's
memory, which is several times as fast as valkey-py."""

import contextlib
import functools
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.peers import Call, Connect, Peer
from bench.workload import MIB, Cache
from rigs.harness import eventually, running

END = b"\r\n"


def command(*words: bytes, more: int = 0) -> bytes:
    return b"*%d\r\n" % (len(words) + more) + b"".join(b"$%d\r\n%s\r\n" % (len(it), it) for it in words)


class Valkey(Peer):
    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        eventually(lambda: self.socket.connect_ex(str(path)) == 0)

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        length = b"$%d\r\n" % cache.shape.chunk_bytes
        messages: list[list[Any]] = [
            [command(b"SET", key, more=1) + length, *pieces, END]
            for key, pieces in zip(keys, cache.pieces, strict=True)
        ]

        def put() -> int:
            for message in messages:
                self.socket.sendmsg(message)
            return self.socket.recv(len(b"+OK\r\n") * len(keys), socket.MSG_WAITALL).count(b"+OK")

        return put

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        request, length = b"".join(command(b"GET", key) for key in keys), b"$%d\r\n" % cache.shape.chunk_bytes
        heads = [bytearray(length) for _ in keys]
        replies: list[list[Any]] = [
            [head, *pieces, bytearray(END)] for head, pieces in zip(heads, cache.pieces, strict=True)
        ]

        def get() -> int:
            self.socket.sendall(request)
            for reply in replies:
                self.socket.recvmsg_into(reply, 0, socket.MSG_WAITALL)
            return sum(head == length for head in heads)

        return get

    def lookup(self, keys: list[bytes]) -> Call:
        """A count rather than a prefix."""
        return functools.partial(self._count, command(b"EXISTS", *keys))

    def forget(self, keys: list[bytes]) -> None:
        self._count(command(b"DEL", *keys))

    def close(self) -> None:
        self.socket.close()

    def _count(self, request: bytes) -> int:
        self.socket.sendall(request)
        return int(self.socket.recv(64).removeprefix(b":"))


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    path = directory / "valkey"
    flags = ["--port", "0", "--unixsocket", str(path), "--save", "", "--dir", str(directory)]
    with running(["valkey-server", *flags], directory / "valkey.log"):
        yield {"Valkey": functools.partial(Valkey, path)}
