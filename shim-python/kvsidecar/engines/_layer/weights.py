"""Tells weights apart by what they hold, since a name or a path can come to mean other weights.

Fingerprints go into keys, so what a given source yields must never change.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kvsidecar import keys

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("kvsidecar")

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
_SAMPLES = 1024
_SAMPLE_BYTES = 16 << 10
_WHOLE_BYTES = 1 << 30


def of_model(source: "str | Mapping[str, Tensor]", revision: str | None = None) -> str | None:
    """Identifies a model by its tensors in memory, its folder, or its commit on the Hugging Face hub."""
    if not isinstance(source, str):
        return _hash_tensors(source)
    if os.path.exists(source):
        fingerprint = _hash_files(Path(source))
    else:
        snapshot = _hub_snapshot(source, "config.json", revision)
        fingerprint = snapshot.name if snapshot else None
    if fingerprint is None:
        logger.warning(
            "only its name identifies the model %r: if its weights change, set weights_version", source
        )
    return fingerprint or revision


def of_adapter(source: str) -> str | None:
    """Identifies an adapter, or another addition to a model, by its files. None if they cannot be read."""
    path = Path(source) if os.path.exists(source) else _hub_snapshot(source, "adapter_config.json")
    return _hash_files(path) if path else None


def change_stamp(path: str) -> keys.Value:
    """Changes whenever the weights at a path are written or replaced. It reads none of them."""
    try:
        statuses = [file.stat() for file in _files(Path(path))]
    except OSError:
        return None
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def tensor_bytes(tensor: "Tensor") -> bytes:
    """Of any dtype, and from any device."""
    import torch

    return bytes(tensor.detach().contiguous().cpu().view(torch.uint8).numpy())


def _hub_snapshot(name: str, file: str, revision: str | None = None) -> Path | None:
    """The downloaded folder that has `file`. It is named after its commit."""
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, file, revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix in _WEIGHTS or file.name in _CONFIGS)


def _samples(file: Path) -> Iterator[bytes]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        for index in range(_SAMPLES + 1):
            yield os.pread(stream.fileno(), _SAMPLE_BYTES, max(0, size - _SAMPLE_BYTES) * index // _SAMPLES)


def _hash_files(path: Path) -> str | None:
    """None if the path has no weights that can be read.

    Up to 1 GiB is read whole. Of more, reading all would delay the engine's start by minutes, so samples,
    sizes and modification times stand in: a copy with new times then misses, but an edit never hits.
    """
    try:
        files = _files(path)
        whole = sum(file.stat().st_size for file in files) <= _WHOLE_BYTES
        digests: list[keys.Value] = []
        for file in files:
            if whole:
                with file.open("rb") as stream:
                    digests.append([file.name, hashlib.file_digest(stream, "sha256").digest()])
            else:
                status = file.stat()
                digest = hashlib.sha256(b"".join(_samples(file))).digest()
                digests.append([file.name, status.st_size, status.st_mtime_ns, digest])
    except OSError:
        return None
    if all(file.name in _CONFIGS for file in files):
        return None
    return hashlib.sha256(keys.encode(digests)).hexdigest()


def _hash_tensors(tensors: Mapping[str, "Tensor"]) -> str:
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
