"""The SHA-256 of a file of weights: as the Hugging Face hub gave it, as it was remembered, or by reading."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from kvsidecar import keys

_HEX = re.compile(r"[0-9a-f]{64}")
# Each read and each update waits for the GIL, which a busy engine gives up only every 5 ms.
_READ_BYTES = 32 << 20
# A smaller file is read in less time than it is worth remembering.
_REMEMBERED_BYTES = 16 << 20
# A file that is written twice within one tick of its file system's clock keeps its times.
_TICK_SECONDS = 2.0


def stamp(file: Path) -> keys.Value:
    """Changes whenever the file is written or replaced."""
    status = file.stat()
    return [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def of_file(file: Path, memory: Path) -> bytes:
    """Of several processes that use the folder `memory`, only the first reads the file."""
    if known := _from_hub(file):
        return known
    status = file.stat()
    if status.st_size < _REMEMBERED_BYTES or time.time() < status.st_ctime + _TICK_SECONDS:
        return read(file)
    with _entry(memory / hashlib.sha256(keys.encode(stamp(file))).hexdigest()) as entry:
        if entry is None:
            return read(file)
        digest = os.pread(entry, 32, 0)
        if len(digest) < 32:
            digest = read(file)
            with contextlib.suppress(OSError):
                os.pwrite(entry, digest, 0)
        return digest


def _from_hub(file: Path) -> bytes | None:
    """The hub's cache names a large file after its hash. A download to a folder leaves the hash beside it."""
    target = file.resolve()
    if target.parent.name == "blobs" and _HEX.fullmatch(target.name):
        return bytes.fromhex(target.name)
    with contextlib.suppress(OSError, ValueError):
        _, tag, written_at = (
            (file.parent / f".cache/huggingface/download/{file.name}.metadata").read_text().split()
        )
        # Unlike the modification time, this one cannot be carried over from another file.
        if _HEX.fullmatch(tag) and file.stat().st_ctime <= float(written_at):
            return bytes.fromhex(tag)
    return None


def read(file: Path) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        while data := stream.read(_READ_BYTES):
            digest.update(data)
    return digest.digest()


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
