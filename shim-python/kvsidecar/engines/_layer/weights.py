"""Tells weights apart by what they hold, since a name or a path can come to mean other weights.

Fingerprints go into keys, so what a given source yields must never change.
"""

import contextlib
import hashlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvsidecar import keys
from kvsidecar.client import socket_path
from kvsidecar.engines._layer import background, digests
from kvsidecar.engines._layer.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("kvsidecar")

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


def of_model(source: str, revision: str | None, settings: Settings) -> Future[Fingerprints]:
    """Starts to identify a folder, a file or a model of the Hugging Face hub, as its files are now."""
    is_local = os.path.exists(source)
    path = _locate(source, "config.json", revision)
    stamp = change_stamp(str(path)) if path else None
    memory = Path(f"{socket_path(settings.socket)}.weights")

    def identify() -> Fingerprints:
        by_file = _all_digests(path, memory) if path and stamp else {}
        content = _hash_content(path, by_file) if path and by_file else None
        older = path and (_hash_files(path, by_file) if is_local else path.name)
        if path and change_stamp(str(path)) != stamp:
            raise RuntimeError(f"the files of {source!r} changed while they were read: restart the engine")
        if older is None:
            message = "only its name identifies the model %r: if its weights change, set weights_version"
            logger.warning(message, source)
        return Fingerprints(content, older or revision)

    return background.start(identify)


def of_adapter(source: str) -> str | None:
    """Identifies an adapter, or another addition to a model, by its files. None if they cannot be read."""
    path = _locate(source, "adapter_config.json")
    return _hash_files(path, {}) if path else None


def of_tensors(tensors: Mapping[str, "Tensor"]) -> str:
    """Covers every bit of every weight at memory speed, on whichever device it is: sums of short rows."""
    import torch

    digest = hashlib.sha256()
    for name, weight in tensors.items():
        if weight.is_meta:
            raise ValueError(f"kvsidecar cannot identify this model: {name} is offloaded")
        data = weight.detach().flatten().view(torch.uint8)
        whole = len(data) // 4096 * 4096 if data.storage_offset() % 4 == 0 else 0
        sums = data[:whole].view(torch.int32).view(-1, 1024).sum(1, dtype=torch.int32) if whole else data[:0]
        digest.update(keys.encode([name, str(weight.dtype), tensor_bytes(sums), tensor_bytes(data[whole:])]))
    return digest.hexdigest()


def change_stamp(source: str, revision: str | None = None) -> keys.Value:
    """Changes whenever a source's weights are written or replaced. It reads none of them."""
    path = _locate(source, "config.json", revision)
    try:
        return [digests.stamp(file) for file in _files(path)] if path else None
    except OSError:
        return None


def tensor_bytes(tensor: "Tensor") -> bytes:
    """Of any dtype, and from any device."""
    import torch

    return bytes(tensor.detach().contiguous().cpu().view(torch.uint8).numpy())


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
    began = time.monotonic()
    shares = [files[first::_READERS] for first in range(min(_READERS, len(files)))]
    readers = [background.start(partial(_digests, share, memory)) for share in shares]
    try:
        by_file = {file: digest for reader in readers for file, digest in reader.result().items()}
    except OSError:
        return {}
    if (seconds := time.monotonic() - began) > 10:
        logger.info(
            "reading the weights in %r took %.0f s, before which nothing was cached", str(path), seconds
        )
    return by_file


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
