"""The socket as a client in another language would use it."""

import contextlib

import msgspec
import zmq


@contextlib.contextmanager
def connect(sidecar, kind=zmq.DEALER):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.connect(f"ipc://{sidecar.socket}")
        yield socket


def ask(socket, message):
    socket.send(message if isinstance(message, bytes) else msgspec.msgpack.encode(message))
    return msgspec.msgpack.decode(socket.recv())
