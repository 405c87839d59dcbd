"""Builds the Python package: maturin's wheel of the shim, with the native `kvsidecar` command added.

maturin packs a module or a command, never both, and its source distribution would leave the sidecar out.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maturin

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["Cargo.lock", "Cargo.toml", "LICENSE", "README.md", "pyproject.toml"]
SOURCES += ["ipc-protocol", "shim-python", "sidecar"]

Settings = dict[str, Any] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """Without this, maturin would download a Rust toolchain."""
    for tool, advice in [("cargo", "install Rust with rustup"), ("c++", "install a C++ compiler")]:
        if not shutil.which(tool):
            sys.exit(f"error: building kvsidecar needs `{tool}`: {advice}")
    return []


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    directory = str(Path(metadata_directory).resolve())
    with _in_root():
        return str(maturin.prepare_metadata_for_build_wheel(directory, config_settings))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    directory = Path(wheel_directory).resolve()
    with _in_root(), tempfile.TemporaryDirectory() as work:
        command = _build_command()
        name = str(maturin.build_wheel(work, _for_this_python(config_settings)))
        release = "-".join(name.split("-")[:2])
        _wheel("unpack", Path(work, name), "--dest", work)
        scripts = Path(work, release, f"{release}.data", "scripts")
        scripts.mkdir(parents=True)
        shutil.copy(command, scripts)
        _wheel("pack", Path(work, release), "--dest-dir", directory)
    return name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with tempfile.TemporaryDirectory() as work:
        metadata = Path(work, prepare_metadata_for_build_wheel(work, config_settings))
        release = metadata.name.removesuffix(".dist-info")
        with tarfile.open(Path(sdist_directory, f"{release}.tar.gz"), "w:gz") as archive:
            archive.add(metadata / "METADATA", f"{release}/PKG-INFO", filter=_source)
            for path in SOURCES:
                archive.add(ROOT / path, f"{release}/{path}", filter=_source)
    return f"{release}.tar.gz"


@contextlib.contextmanager
def _in_root() -> Iterator[None]:
    before = Path.cwd()
    os.chdir(ROOT)
    try:
        yield
    finally:
        os.chdir(before)


def _for_this_python(settings: Settings) -> Settings:
    """Python 3.10 needs a module of its own, since its stable ABI has no buffers."""
    return settings if sys.version_info >= (3, 11) else {"maturin.build-args": "--no-default-features"}


def _build_command() -> str:
    cargo = ["cargo", "build", "--release", "--locked", "--package", "kvsidecar"]
    cargo += ["--message-format", "json-render-diagnostics"]
    messages = subprocess.run(cargo, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return str(next(filter(None, (json.loads(message).get("executable") for message in messages))))


def _wheel(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)


def _source(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out what builds and fuzzers put in a checkout, and the packager's name."""
    path = Path(member.name)
    if path.suffix == ".so" or path.name in ("__pycache__", "artifacts", "corpus", "target"):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
