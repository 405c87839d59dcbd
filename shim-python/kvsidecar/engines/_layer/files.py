"""The fingerprints of a model's files, which engines have in common however they hold its weights."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.client import socket_path
from kvsidecar.engines._layer import background, digests
from kvsidecar.engines._layer.settings import Settings

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
_READERS = 8
_NICENESS = 10
_SAMPLES = 1024
_SAMPLE_BYTES = 16 << 10
_WHOLE_BYTES = 1 << 30


class Fingerprints(NamedTuple):
    content: str | None
    """The same for every copy of the files. None if only its name identifies the model."""
    older: str | None
    """What keys of version 1 have in its place, beside the model's name."""


def of_model(source: str, revision: str | None, settings: Settings) -> Fingerprints:
    """Reads a folder, a file or a model of the Hugging Face hub, as its files are now. That can take long."""
    path = _locate(source, "config.json", revision)
    if path is None:
        return Fingerprints(None, revision)
    stamp = _stamp(path)
    by_file = _all_digests(path, Path(f"{socket_path(settings.socket)}.weights")) if stamp else {}
    content = _hash_content(path, by_file) if by_file else None
    older = _hash_files(path, by_file) if os.path.exists(source) else path.name
    if _stamp(path) != stamp:
        raise RuntimeError(f"the files of {source!r} changed while they were read: restart the engine")
    return Fingerprints(content, older or revision)


def of_loaded_model(
    source: str, revision: str | None, loaded_after: float, settings: Settings
) -> Fingerprints | None:
    """None unless the files are sure to be those that an engine began to load after that time.

    For a model of the hub, `revision` is the commit that the engine has loaded, or else what it asked for.
    """
    is_local = os.path.exists(source)
    commit = revision if is_local else _loaded_commit(source, revision, loaded_after)
    if not (_is_unchanged(Path(source), loaded_after) if is_local else commit):
        return None
    fingerprints = of_model(source, commit, settings)
    if fingerprints.content is None or (is_local and not _is_unchanged(Path(source), loaded_after)):
        return None
    return fingerprints


def of_addition(source: str) -> str | None:
    """The fingerprint of an adapter, or of a file of scales. None if it cannot be read."""
    path = _locate(source, "adapter_config.json")
    return _hash_files(path, {}) if path else None


def _loaded_commit(source: str, revision: str | None, since: float) -> str | None:
    """A commit's files never change, but a branch may have moved on since the engine began to load."""
    snapshot = _locate(source, "config.json", revision)
    if snapshot is None or snapshot.name == revision:
        return revision if snapshot else None
    branch = snapshot.parents[1] / "refs" / (revision or "main")
    is_the_only_one = list(snapshot.parent.iterdir()) == [snapshot]
    return snapshot.name if is_the_only_one or _is_in_place(branch, since) else None


def _is_unchanged(path: Path, since: float) -> bool:
    return all(_is_in_place(file, since) for file in _files(path.absolute()))


def _is_in_place(path: Path, since: float) -> bool:
    """Whether nothing on the way to a file has been written, linked anew or renamed since then."""
    for part in [path, *path.parents]:
        status = part.lstat()
        # A new entry changes both of a folder's times, and a new name for the folder only one.
        has_new_entry = part.is_dir() and not part.is_symlink() and status.st_ctime == status.st_mtime
        if status.st_ctime > since and not has_new_entry:
            return False
        if part.is_symlink() and not _is_in_place(part.parent / part.readlink(), since):
            return False
    return True


def _stamp(path: Path) -> keys.Value:
    """Changes whenever the weights are written or replaced. It reads none of them."""
    try:
        return [digests.stamp(file) for file in _files(path)]
    except OSError:
        return None


def _locate(source: str, file: str, revision: str | None = None) -> Path | None:
    """The path itself, or else the hub's folder that has `file`, which is named after its commit."""
    if os.path.exists(source):
        return Path(source)
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(source, file, revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix in _WEIGHTS or file.name in _CONFIGS)


def _all_digests(path: Path, memory: Path) -> dict[Path, bytes]:
    """Empty if the path has no weights that can be read."""
    files = _files(path)
    if all(file.name in _CONFIGS for file in files):
        return {}
    shares = [files[first::_READERS] for first in range(min(_READERS, len(files)))]
    readers = [background.start(partial(_digests, share, memory)) for share in shares]
    try:
        return {file: digest for reader in readers for file, digest in reader.result().items()}
    except OSError:
        return {}


def _hash_content(path: Path, by_file: Mapping[Path, bytes]) -> str:
    # A lone file's name is a part of its path.
    named = {file.name if file != path else "": digest for file, digest in by_file.items()}
    return hashlib.sha256(keys.encode(named)).hexdigest()


def _digests(files: list[Path], memory: Path) -> dict[Path, bytes]:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
    return {file: digests.of_file(file, memory) for file in files}


def _samples(file: Path) -> Iterator[bytes]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        for index in range(_SAMPLES + 1):
            yield os.pread(stream.fileno(), _SAMPLE_BYTES, max(0, size - _SAMPLE_BYTES) * index // _SAMPLES)


def _hash_files(path: Path, known: Mapping[Path, bytes]) -> str | None:
    """None if the path has no weights that can be read.

    Up to 1 GiB is hashed whole. Of more, samples, sizes and modification times stand in: a copy with new
    times then misses, but an edit never hits.
    """
    try:
        files = _files(path)
        whole = sum(file.stat().st_size for file in files) <= _WHOLE_BYTES
        entries: list[keys.Value] = []
        for file in files:
            if whole:
                entries.append([file.name, known.get(file) or digests.read(file)])
            else:
                status = file.stat()
                digest = hashlib.sha256(b"".join(_samples(file))).digest()
                entries.append([file.name, status.st_size, status.st_mtime_ns, digest])
    except OSError:
        return None
    if all(file.name in _CONFIGS for file in files):
        return None
    return hashlib.sha256(keys.encode(entries)).hexdigest()
