"""The fingerprints of a model's files: which files count, and when they must be read."""

import contextlib
import hashlib
import json
import os
import shutil
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest

from kvsidecar import keys
from kvsidecar.engines._layer import background, digests
from kvsidecar.engines._layer.checkpoint import Load
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.family import Family, Member, has_equal
from kvsidecar.engines._layer.files import LoadedFiles
from kvsidecar.engines._layer.layouts import Layout
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import files as older_files
from rigs.harness import eventually

WEIGHTS = bytes(range(256)) * 100
EDITED = WEIGHTS[:9000] + b"\0" + WEIGHTS[9001:]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "model/model.safetensors").write_bytes(WEIGHTS)
    return tmp_path / "model"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files of weights that are read."""
    names, read = [], digests.read

    def noting(file):
        names.extend([file.name] if file.suffix != ".json" else [])
        return read(file)

    monkeypatch.setattr(digests, "read", noting)
    return names


def content(model):
    return older_files.of_model(str(model), None, Settings(str(model.parent / "socket"))).content


def loaded(model, format="hf", began=None):
    load = Load(str(model), None, began or time.time(), format)
    found = LoadedFiles(load, Settings(str(model.parent / "socket")), lambda content: False)()
    return found and found.content


def a_tick_later(folder):
    """A file's times lag behind the clock."""
    now = time.time()
    eventually(lambda: (folder / "tick").touch() or (folder / "tick").stat().st_ctime > now)


def test_a_copy_has_the_same_fingerprint_until_one_byte_of_it_differs(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    os.utime(copy / "model.safetensors", (1, 1))
    assert content(copy) == content(model) is not None
    (copy / "model.safetensors").write_bytes(WEIGHTS[:9000] + b"\0" + WEIGHTS[9001:])
    assert content(copy) != content(model)


def test_the_hubs_hash_is_taken_unread_from_its_cache_and_from_a_download_until_that_is_replaced(
    model, tmp_path, reads
):
    expected, digest = content(model), hashlib.sha256(WEIGHTS).hexdigest()
    snapshot = shutil.copytree(model, tmp_path / "snapshot")
    (tmp_path / "blobs").mkdir()
    (snapshot / "model.safetensors").rename(tmp_path / "blobs" / digest)
    (snapshot / "model.safetensors").symlink_to(f"../blobs/{digest}")
    note = model / ".cache/huggingface/download/model.safetensors.metadata"
    note.parent.mkdir(parents=True)
    note.write_text(f"{'c' * 40}\n{digest}\n{time.time()}\n")
    reads.clear()
    assert (content(snapshot), content(model), reads) == (expected, expected, [])

    def replace():
        (model / "model.safetensors").write_bytes(WEIGHTS[::-1])
        os.utime(model / "model.safetensors", (1, 1))
        return (model / "model.safetensors").stat().st_ctime > float(note.read_text().split()[2])

    eventually(replace)
    assert content(model) != expected


def test_a_hash_is_remembered_beside_the_socket_for_as_long_as_its_file_is_unchanged(
    model, reads, monkeypatch
):
    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 1000)
    monkeypatch.setattr(digests, "_TICK_SECONDS", 0)
    first = content(model)
    assert (content(model), reads) == (first, ["model.safetensors"])
    (model / "model.safetensors").write_bytes(WEIGHTS * 2)
    assert content(model) != first
    shutil.rmtree(model.parent / "socket.weights")
    (model.parent / "socket.weights").write_text("no folder can be made here")
    assert content(model) not in (first, None)


def test_files_that_change_while_they_are_read_identify_nothing(model, monkeypatch):
    reading, may_read, read = threading.Event(), threading.Event(), digests.read
    monkeypatch.setattr(digests, "read", lambda file: (reading.set() or may_read.wait(60)) and read(file))
    fingerprints = background.start(lambda: content(model))
    assert reading.wait(60)
    (model / "model.safetensors").write_bytes(WEIGHTS * 2)
    may_read.set()
    with pytest.raises(RuntimeError, match="changed while they were read"):
        fingerprints.result()


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_mount_while_files_are_read_costs_nothing_unless_they_differ_then(model, monkeypatch, is_edited):
    expected, read = content(model), digests.read
    changes = [edit_in_secret if is_edited else remount]

    def read_and_change(file):
        digest = read(file)
        if file.suffix != ".json" and changes:
            changes.pop()(model)
        return digest

    monkeypatch.setattr(digests, "read", read_and_change)
    with pytest.raises(RuntimeError, match="changed while") if is_edited else contextlib.nullcontext():
        assert content(model) == expected


def move_the_link(folder):
    (folder / "current").unlink()
    (folder / "current").symlink_to("other")


def swap_the_folder(folder):
    (folder / "model").rename(folder / "before")
    (folder / "other").rename(folder / "model")


@pytest.mark.parametrize(
    ("change", "is_loaded"),
    [
        (lambda folder: (folder / "model/notes.txt").write_text("no weights"), True),
        (lambda folder: (folder / "model/optimizer.pt").write_bytes(WEIGHTS), True),
        (lambda folder: (folder / "model/model.safetensors").write_bytes(WEIGHTS), False),
        (move_the_link, False),
        (swap_the_folder, False),
    ],
)
def test_files_stand_for_what_is_in_memory_only_if_nothing_has_touched_them_since_the_load(
    model, tmp_path, change, is_loaded
):
    shutil.copytree(model, tmp_path / "other")
    (tmp_path / "current").symlink_to("model")
    loaded_after = time.time()
    a_tick_later(tmp_path)
    change(tmp_path)
    assert (loaded(tmp_path / "current", began=loaded_after) is not None) == is_loaded


def remount(model):
    """What the kubelet does to a volume for a pod with an `fsGroup`, even if it has done so before."""
    a_tick_later(model.parent)
    for path in [model, *model.rglob("*")]:
        os.lchown(path, -1, path.stat().st_gid)
        path.chmod(path.stat().st_mode | 0o660)


def edit_in_secret(model):
    """One byte, with the file's inode, size and modification time left as they were."""
    before = (file := model / "model.safetensors").stat()
    a_tick_later(model.parent)
    file.write_bytes(EDITED)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def leave_the_hubs_note(model):
    note = model / ".cache/huggingface/download/model.safetensors.metadata"
    note.parent.mkdir(parents=True)
    note.write_text(f"{'c' * 40}\n{hashlib.sha256(WEIGHTS).hexdigest()}\n{time.time()}\n")


@pytest.fixture
def start(sidecar, model, monkeypatch):
    """Starts the layer as an engine would that has loaded the model."""
    monkeypatch.setattr(digests, "_REMEMBERED_BYTES", 1000)
    monkeypatch.setattr(digests, "_TICK_SECONDS", 0)

    def start(while_loading=lambda model: None, kind="an engine"):
        settings, began = Settings(sidecar.socket, timeout=10), time.time()
        in_memory = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
        while_loading(model)
        client = stack.enter_context(EngineClient("model", settings))
        fields = {"engine": kind, "weights": in_memory}
        namespace = Namespace(client, keys.Identity("", None, "float16", None, 16, extra=fields))
        files = LoadedFiles(
            Load(str(model), None, began), settings, partial(has_equal, client, lambda: namespace)
        )
        member = Member(kind, {}, Layout((), ("00",), 16, 64))
        writers = Writers(client)
        Family(client, lambda: namespace, writers, lambda: member, files).wait()
        client.stats()
        return SimpleNamespace(content=(found := files()) and found.content, writers=writers.all)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_a_mount_that_changes_the_ctime_has_nothing_read_again_and_hides_no_edit(
    start, model, reads, is_downloaded
):
    if is_downloaded:
        leave_the_hubs_note(model)
    first = start().content
    reads.clear()
    remount(model)
    assert (start().content, start(while_loading=remount).content, reads) == (first, first, []) and first
    edit_in_secret(model)
    assert start(while_loading=remount).content is None
    assert start().content == content(model) != first


def test_an_engine_that_a_mount_has_disturbed_joins_its_family_once_an_equal_has(start):
    start(kind="another kind")
    disturbed = start(while_loading=remount)
    assert (disturbed.content, disturbed.writers) == (None, [])
    start()
    assert eventually(lambda: disturbed.writers)[0].name.startswith("another kind")


def test_a_blob_that_links_on_to_xets_is_known_by_its_own_name_until_it_is_edited(model, tmp_path, reads):
    expected, digest = loaded(model), hashlib.sha256(WEIGHTS).hexdigest()
    (shared := tmp_path / "blobs/ab").mkdir(parents=True)
    (blobs := tmp_path / "repository/blobs").mkdir(parents=True)
    (model / "model.safetensors").rename(shared / ("ab" * 32))
    (blobs / digest).symlink_to(f"../../blobs/ab/{'ab' * 32}")
    (model / "model.safetensors").symlink_to(f"../repository/blobs/{digest}")
    reads.clear()
    remount(model)
    assert (loaded(model), reads) == (expected, [])
    a_tick_later(tmp_path)
    (model / "model.safetensors").write_bytes(EDITED)
    assert loaded(model) not in (expected, None)


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("format", "chosen", "others"),
    [
        ("auto", ["model.safetensors"], ["training_args.bin", "pytorch_model.bin", "original.pth"]),
        ("auto", ["pytorch_model.bin"], ["training_args.bin", "optimizer.pt", "rng_state.pth"]),
        ("auto", ["consolidated.safetensors"], ["model.safetensors"]),
        ("hf", [INDEX, "a.safetensors", "tensors/b.safetensors"], ["consolidated.safetensors"]),
        ("pt", ["model.pt"], ["model.safetensors"]),
    ],
)
def test_the_files_that_the_loader_chose_count_and_no_others(tmp_path, reads, format, chosen, others):
    (model := tmp_path / "model").joinpath("tensors").mkdir(parents=True)
    weights = [name for name in chosen if name != INDEX]
    for name in ["config.json", *weights]:
        (model / name).write_bytes(WEIGHTS)
    if INDEX in chosen:
        (model / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(weights))}))
    seen = [loaded(model, format)]
    for name in others:
        (model / name).write_bytes(WEIGHTS)
    assert loaded(model, format) == seen[0] and not set(others) & set(reads)
    for name in ["config.json", *weights]:
        (model / name).write_bytes(EDITED)
        seen.append(loaded(model, format))
    assert None not in seen and len(set(seen)) == len(seen)


def test_older_keys_still_cover_the_files_that_no_loader_reads(model):
    (model / "training_args.bin").write_bytes(b"arguments")
    settings = Settings(str(model.parent / "socket"))
    files = LoadedFiles(Load(str(model), None, time.time()), settings, lambda content: False)
    older = older_files.of_loaded_model(files(), settings)
    assert older == older_files.of_model(str(model), None, settings)
    # Release 0.1.0 gave these.
    assert [fingerprint[:16] for fingerprint in older] == ["2eb6bdf15559ba15", "ab40eaf13d3da0b6"]
