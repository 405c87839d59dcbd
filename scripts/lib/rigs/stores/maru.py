"""A Maru that is already running on this host. KVSIDECAR_DEV_MARU is its server's HOST:PORT."""

import contextlib
import importlib
import mmap
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

from rigs.stores import Store, object_name

ALLOCATE, GIVE_BACK, REGISTER, LOOK_UP, DELETE, STATISTICS, HANDSHAKE = 1, 3, 16, 17, 19, 240, 254


class Rig(Store):
    def url(self, size: str = "128MiB") -> str:
        return f"maru://{os.environ['KVSIDECAR_DEV_MARU']}?size={size}"

    def start(self) -> None:
        self.call(HANDSHAKE)

    def call(self, kind: int, **fields: object) -> Any:
        zmq, msgpack = importlib.import_module("zmq"), importlib.import_module("msgspec.msgpack")
        with zmq.Context() as context, context.socket(zmq.REQ) as server:
            server.linger, server.rcvtimeo = 0, 10_000
            server.connect(f"tcp://{os.environ['KVSIDECAR_DEV_MARU']}")
            payload = msgpack.encode(fields)
            server.send(struct.pack(">HBB4xII", 0xCF00, 1, kind, 0, len(payload)) + payload)
            return msgpack.decode(server.recv()[16:])

    def regions(self) -> int:
        return int(self.call(STATISTICS)["allocation_manager"]["num_allocations"])

    @contextlib.contextmanager
    def mapped(self, handle: dict[str, int]) -> Iterator[mmap.mmap]:
        host, _, port = self.call(HANDSHAKE)["rm_address"].rpartition(":")
        fields = [handle[name] for name in ("region_id", "offset", "length", "auth_token")]
        with socket.create_connection((host, int(port)), 10) as manager, manager.makefile("rb") as reply:
            manager.sendall(struct.pack("<4sHHI4Q", b"URAM", 2, 9, 32, *fields))
            (length,) = struct.unpack("<16xI", reply.read(20))
            path = reply.read(length)
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), fields[2], offset=fields[1]) as region:
            yield region

    def read(self, key: bytes) -> bytes | None:
        place = self.call(LOOK_UP, key=object_name(key))
        if not place["found"]:
            return None
        with self.mapped(place["handle"]) as region:
            return region[place["kv_offset"] : place["kv_offset"] + place["kv_length"]]

    def write(self, key: bytes, data: bytes) -> None:
        """Into a region of its own, which Maru frees when the key is deleted."""
        handle = self.call(ALLOCATE, instance_id="rig", size=len(data))["handle"]
        with self.mapped(handle) as region:
            region.write(data)
        name, region_id = object_name(key), handle["region_id"]
        self.call(DELETE, key=name)
        self.call(REGISTER, key=name, region_id=region_id, kv_offset=0, kv_length=len(data))
        self.call(GIVE_BACK, instance_id="rig", region_id=region_id)
