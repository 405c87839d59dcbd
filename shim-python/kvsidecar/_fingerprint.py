"""Tells weights apart by their files, since a name or a path can come to mean other weights."""

import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from kvsidecar import keys

logger = logging.getLogger("kvsidecar")

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
_SAMPLES, _SAMPLE_BYTES = 1024, 16 << 10
_WHOLE_BYTES = 1 << 30


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix in _WEIGHTS or file.name in _CONFIGS)


def _samples(file: Path) -> Iterator[bytes]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        for index in range(_SAMPLES + 1):
            yield os.pread(stream.fileno(), _SAMPLE_BYTES, max(0, size - _SAMPLE_BYTES) * index // _SAMPLES)


def of_files(path: str) -> str | None:
    """A hash of the weights at a path, or None if it has none that can be read.

    Up to 1 GiB is read whole. Of more, reading all would delay the engine's start by minutes, so samples,
    sizes and modification times stand in: a copy with new times then misses, but an edit never hits.
    """
    try:
        files = _files(Path(path))
        whole = sum(file.stat().st_size for file in files) <= _WHOLE_BYTES
        digests: list[keys.Value] = []
        for file in files:
            if whole:
                with file.open("rb") as stream:
                    digests.append([file.name, hashlib.file_digest(stream, "sha256").digest()])
            else:
                status, digest = file.stat(), hashlib.sha256(b"".join(_samples(file))).digest()
                digests.append([file.name, status.st_size, status.st_mtime_ns, digest])
    except OSError:
        return None
    if all(file.name in _CONFIGS for file in files):
        return None
    return hashlib.sha256(keys.encode(digests)).hexdigest()


def change_stamp(path: str) -> keys.Value:
    """Changes whenever the weights at a path are written or replaced. It reads none of them."""
    try:
        statuses = [file.stat() for file in _files(Path(path))]
    except OSError:
        return None
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def of_model(name: str, revision: str | None = None) -> str | None:
    """The fingerprint of a model's folder, or the commit of a model from the Hugging Face hub."""
    fingerprint = of_files(name) if os.path.exists(name) else _hub_commit(name, revision)
    if fingerprint is None:
        logger.warning(
            "only its name identifies the model %r: if its weights change, set weights_version",
            name,
        )
    return fingerprint or revision


def _hub_commit(name: str, revision: str | None) -> str | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent.name if isinstance(config, str) else None
