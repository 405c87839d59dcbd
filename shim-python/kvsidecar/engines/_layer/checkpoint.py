"""Which files an engine's stock loader has read, and whether they are still as it found them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_CONFIGS = ("config.json", "params.json")
_MISTRAL = "consolidated*.safetensors"
_HF = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
# By vLLM's names for the formats. A loader takes the first pattern that any file has.
_PATTERNS = {"auto": (_MISTRAL, *_HF), "mistral": (_MISTRAL,), "pt": ("*.pt",)}
_INDEXES = {"*.safetensors": "model.safetensors.index.json", _MISTRAL: "consolidated.safetensors.index.json"}
_TRAINERS_FILES = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")


class Load(NamedTuple):
    """What an engine has asked its loader for."""

    source: str
    """A folder, a file or a model of the Hugging Face hub."""
    revision: str | None
    """The commit that it has loaded, or else what it asked for."""
    began: float
    format: str = "hf"
    download_dir: str | None = None


class Checkpoint(NamedTuple):
    load: Load
    path: Path
    """The source itself, or else the hub's folder that has its config, which is named after its commit."""
    files: dict[str, Path]
    """The weights and the config, by their names in the model's folder."""
    deciding: list[Path]
    """If any of these has changed, the loader may have read something else."""
    digests: Mapping[str, bytes] = {}
    """By the same names, once the files have been hashed."""

    def is_as_loaded(self) -> bool:
        return all(_is_in_place(file.absolute(), self.load.began) for file in self.deciding)


def find(load: Load) -> Checkpoint | None:
    """None if there are no such weights."""
    path = locate(load.source, "config.json", load.revision)
    if path is None:
        return None
    if path.is_file():
        # A lone file's name is a part of its path.
        return Checkpoint(load, path, {"": path}, [path])
    is_local = os.path.exists(load.source)
    folder = path
    if load.download_dir and not is_local:
        # Only the weights go there, into a cache that is laid out as the hub's own.
        folder = Path(load.download_dir, *path.parts[-3:])
    names, indexes = _weights(folder, load.format)
    if not names:
        return None
    files = {name: folder / name for name in names}
    files |= {name: path / name for name in _CONFIGS if (path / name).exists()}
    if is_local:
        return Checkpoint(load, path, files, [*files.values(), *indexes])
    # A commit's files never change, but a branch may have moved on from another commit.
    branches = [
        snapshot.parents[1] / "refs" / (load.revision or "main")
        for snapshot in {path, folder}
        if snapshot.name != load.revision and list(snapshot.parent.iterdir()) != [snapshot]
    ]
    if any(branch.read_text() != path.name for branch in branches):
        return None
    return Checkpoint(load, path, files, branches)


def locate(source: str, file: str, revision: str | None = None) -> Path | None:
    """The path itself, or else the hub's folder that has `file`."""
    if os.path.exists(source):
        return Path(source)
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(source, file, revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def _weights(folder: Path, format: str) -> tuple[set[str], list[Path]]:
    """Their names, and the index that lists them if there is one."""
    for pattern in _PATTERNS.get(format, _HF):
        names = {file.name for file in folder.glob(pattern) if not file.name.startswith(".")}
        names = {name for name in names if not name.endswith(_TRAINERS_FILES)}
        if pattern in _INDEXES and (index := folder / _INDEXES[pattern]).is_file():
            listed = set(json.loads(index.read_bytes())["weight_map"].values())
            # A hub's cache may have an index with none of its files.
            if names or all((folder / name).is_file() for name in listed):
                return listed, [index]
        if names:
            return names, []
    return set(), []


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
