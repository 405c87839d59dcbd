"""Stores a chunk and reads it back with pyzmq, msgspec and mmap alone, by docs/internals/protocol.md.

Usage: python plain_client.py [SOCKET]
"""

import fcntl
import hashlib
import itertools
import mmap
import os
import secrets
import struct
import sys
from pathlib import Path
from typing import Any

import msgspec
import zmq

LAYOUT_OFFSET = 24


class PlainClient:
    def __init__(self, path: Path) -> None:
        self.socket = zmq.Context().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 2000
        self.socket.connect(f"ipc://{path}")
        self.holds = itertools.count()

        welcome = self.call("Hello", version=1)
        places = [
            {name: path.parent / file for name, file in place.items()} for place in welcome["locations"]
        ]
        place = next(place for place in places if all(file.exists() for file in place.values()))
        self.id = 1 + secrets.randbits(61)
        with place["control"].open("rb") as file:
            # The sidecar takes us for alive while this lock is held, which the mapping sees to.
            fcntl.fcntl(
                file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, self.id, 1, 0)
            )
            self.control = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if self.word(LAYOUT_OFFSET) != welcome["layout"]:
            raise RuntimeError(f"{place['control']} belongs to another pool")
        with place["data"].open("r+b") as writable:
            self.data = mmap.mmap(writable.fileno(), welcome["size_bytes"], offset=welcome["data_offset"])
        self.call(
            "Attach", version=welcome["version"], client=self.id, layout=welcome["layout"], model="example"
        )

    def call(self, kind: str, **fields: Any) -> Any:
        self.socket.send(msgspec.msgpack.encode({"type": kind, **fields}))
        reply = msgspec.msgpack.decode(self.socket.recv())
        if reply["type"] == "Error":
            raise RuntimeError(reply["message"])
        return reply

    def word(self, offset: int) -> int:
        return int.from_bytes(self.control[offset : offset + 8], "little")

    def put(self, key: bytes, chunk: bytes) -> bool:
        hold = next(self.holds)
        granted = self.call("Reserve", client=self.id, first_hold=hold, sizes=[len(chunk)], keys=[key])[
            "extents"
        ]
        if not granted:  # There is no room.
            return False
        if granted[0] is None:  # It is cached already.
            return True
        for offset, length in granted[0]:
            self.data[offset : offset + length], chunk = chunk[:length], chunk[length:]
        return bool(self.call("Commit", client=self.id, keys=[key], holds=[hold])["count"])

    def get(self, key: bytes) -> bytes | None:
        for part in self.call("Acquire", client=self.id, keys=[key])["parts"]:
            chunk = b"".join(self.data[offset : offset + length] for offset, length in part["extents"])
            # Checked after the copy: the chunk may have been evicted during it.
            if self.word(part["word"]) == part["generation"]:
                return chunk
        return None


def main() -> None:
    client = PlainClient(Path(sys.argv[1] if len(sys.argv) > 1 else "/dev/shm/kvsidecar.sock"))
    key, chunk = hashlib.sha256(b"a prompt's first chunk").digest(), b"keys and values " * 1000
    if not client.put(key, chunk) or (copy := client.get(key)) != chunk:
        sys.exit("the chunk did not come back")
    print(f"stored {len(chunk)} bytes and read back {copy[:32]!r}...")


if __name__ == "__main__":
    main()
