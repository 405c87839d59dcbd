"""The fingerprints of a model's files in keys of versions 1 and 2. They cover files that no loader reads."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kvsidecar import keys
from kvsidecar.engines._layer import digests
from kvsidecar.engines._layer.checkpoint import locate
from kvsidecar.engines._layer.files import Fingerprints, of_digests
from kvsidecar.engines._layer.settings import Settings

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
_SAMPLES = 1024
_SAMPLE_BYTES = 16 << 10
_WHOLE_BYTES = 1 << 30


class OlderFingerprints(NamedTuple):
    content: str | None
    """The same for every copy of the files. None if only its name identifies the model."""
    older: str | None
    """What keys of version 1 have in its place, beside the model's name."""


def of_model(source: str, revision: str | None, settings: Settings) -> OlderFingerprints:
    """Reads a folder, a file or a model of the Hugging Face hub, as its files are now. That can take long."""
    path = locate(source, "config.json", revision)
    if path is None:
        return OlderFingerprints(None, revision)
    stamps, changed_at = _stamps(path)
    by_file = _all_digests(path, settings)
    found = _fingerprints(source, path, by_file)
    later_stamps, later_changed_at = _stamps(path)
    # A new owner or mode changes only the ctime, and leaves a second reading as the first.
    if later_stamps != stamps or (later_changed_at != changed_at and _all_digests(path, settings) != by_file):
        raise RuntimeError(f"the files of {source!r} changed while they were read: restart the engine")
    return found._replace(older=found.older or revision)


def of_loaded_model(loaded: Fingerprints | None, settings: Settings) -> OlderFingerprints | None:
    """None unless the files that the engine has in memory are still in their folder."""
    if loaded is None:
        return None
    chosen = loaded.checkpoint
    known = {chosen.path / name: digest for name, digest in chosen.digests.items()}
    try:
        files = set(_files(chosen.path))
        if not files >= known.keys():
            return None
        # A wrong guess for a file that was not loaded only names another folder with the same weights.
        others = digests.of_files(list(files - known.keys()), settings, may_guess=True)
        by_file = known | {file: digest.value for file, digest in others.items()}
        found = _fingerprints(chosen.load.source, chosen.path, by_file)
        return found if chosen.is_as_loaded() else None
    except OSError:
        return None


def of_addition(source: str) -> str | None:
    """The fingerprint of an adapter, or of a file of scales. None if it cannot be read."""
    path = locate(source, "adapter_config.json")
    return _hash_files(path, {}) if path else None


def _fingerprints(source: str, path: Path, by_file: Mapping[Path, bytes]) -> OlderFingerprints:
    # A lone file's name is a part of its path.
    named = {file.name if file != path else "": digest for file, digest in by_file.items()}
    older = _hash_files(path, by_file) if os.path.exists(source) else path.name
    return OlderFingerprints(of_digests(named) if named else None, older)


def _stamps(path: Path) -> tuple[keys.Value, list[int]]:
    """Each file's stamp and ctime."""
    try:
        files = _files(path)
        return [digests.stamp(file) for file in files], [file.stat().st_ctime_ns for file in files]
    except OSError:
        return None, []


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix in _WEIGHTS or file.name in _CONFIGS)


def _all_digests(path: Path, settings: Settings) -> dict[Path, bytes]:
    """Empty if the path has no weights that can be read."""
    try:
        files = _files(path)
        if all(file.name in _CONFIGS for file in files):
            return {}
        found = digests.of_files(files, settings, may_guess=False)
        return {file: digest.value for file, digest in found.items()}
    except OSError:
        return {}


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
