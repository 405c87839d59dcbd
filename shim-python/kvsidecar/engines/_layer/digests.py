"""The SHA-256 of a file of weights: as the Hugging Face hub gave it, as it was remembered, or by reading.

A known hash is sure until the file's ctime changes. After that it is only a guess, since no status tells
a `chmod` from an edit whose modification time was put back.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.client import socket_path
from kvsidecar.engines._layer import background
from kvsidecar.engines._layer.settings import Settings

_HEX = re.compile(r"[0-9a-f]{64}")
_READERS = 8
_NICENESS = 10
# Each read and each update waits for the GIL, which a busy engine gives up only every 5 ms.
_READ_BYTES = 32 << 20
# A smaller file is read in less time than it is worth remembering.
_REMEMBERED_BYTES = 16 << 20
# A file that is written twice within one tick of its file system's clock keeps its times.
_TICK_SECONDS = 2.0
# A remembered hash, and the ctime for which it is sure.
_ENTRY = struct.Struct("<32sq")


class Digest(NamedTuple):
    value: bytes
    is_sure: bool


def stamp(file: Path) -> keys.Value:
    """Changes when the file is written or replaced in any usual way, and not with its owner or mode."""
    status = file.stat()
    return [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns]


def of_files(files: Sequence[Path], settings: Settings, may_guess: bool) -> dict[Path, Digest]:
    """Of several processes that use one socket, only the first reads a large file."""
    memory = Path(f"{socket_path(settings.socket)}.weights")

    def of_share(share: Sequence[Path]) -> dict[Path, Digest]:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        return {file: _of_file(file, memory, may_guess) for file in share}

    shares = [files[first::_READERS] for first in range(min(_READERS, len(files)))]
    readers = [background.start(partial(of_share, share)) for share in shares]
    return {file: digest for reader in readers for file, digest in reader.result().items()}


def read(file: Path) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        while data := stream.read(_READ_BYTES):
            digest.update(data)
    return digest.digest()


def _of_file(file: Path, memory: Path, may_guess: bool) -> Digest:
    # This also fails for a circle of links, before they are followed below.
    status = file.stat()
    given = _from_hub_cache(file) or _from_download(file)
    if given and given.is_sure:
        return given
    if status.st_size < _REMEMBERED_BYTES:
        return Digest(read(file), True)
    with _entry(memory / hashlib.sha256(keys.encode(stamp(file))).hexdigest()) as entry:
        data = b"" if entry is None else os.pread(entry, _ENTRY.size, 0)
        changed_at = file.stat().st_ctime_ns
        if len(data) == _ENTRY.size:
            value, sure_at = _ENTRY.unpack(data)
            given = Digest(value, sure_at == changed_at)
        if given and (given.is_sure or may_guess):
            return given
        has_settled = time.time() >= changed_at / 1e9 + _TICK_SECONDS
        value = read(file)
        if entry is not None:
            with contextlib.suppress(OSError):
                os.pwrite(entry, _ENTRY.pack(value, changed_at if has_settled else -1), 0)
        return Digest(value, True)


def _from_hub_cache(file: Path) -> Digest | None:
    """A snapshot links to a blob that is named after its hash. That may link on to one with Xet's name."""
    while file.is_symlink():
        blob = file.parent / file.readlink()
        if blob.parent.name == "blobs" and _HEX.fullmatch(blob.name):
            # The hub writes a blob before it links to it, so a later time is that of an edit.
            return Digest(bytes.fromhex(blob.name), blob.stat().st_mtime <= file.lstat().st_mtime)
        file = blob
    return None


def _from_download(file: Path) -> Digest | None:
    """A download to a folder leaves the hash beside the file."""
    with contextlib.suppress(OSError, ValueError):
        note = file.parent / f".cache/huggingface/download/{file.name}.metadata"
        _, tag, written_at = note.read_text().split()
        status = file.stat()
        if _HEX.fullmatch(tag) and status.st_mtime <= float(written_at):
            return Digest(bytes.fromhex(tag), status.st_ctime <= float(written_at))
    return None


@contextlib.contextmanager
def _entry(path: Path) -> Iterator[int | None]:
    """A locked file of this user's own. None if there can be none."""
    with contextlib.ExitStack() as stack:
        entry = None
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.geteuid():
                # A forked child does not inherit this kind of lock.
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                entry = descriptor
        yield entry
