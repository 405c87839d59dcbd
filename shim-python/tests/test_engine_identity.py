"""How the engine layer tells weights apart, and what a reset does to the keys."""

import hashlib
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import Future

import pytest

from kvsidecar import keys
from kvsidecar.engines._layer import background, digests, weights
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Identities, Namespace, Resets, by_content
from kvsidecar.engines._layer.settings import Settings
from rigs.chunks import KIB, chain, store, verified
from rigs.harness import eventually

IDENTITY = keys.Identity("model", "abc", "float16", [[8, 16, 128]], 16)
KNOWN = background.done(Identities(IDENTITY))
WEIGHTS = bytes(range(256)) * 100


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
    return weights.of_model(str(model), None, Settings(str(model.parent / "socket"))).result().content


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
    may_read, read = threading.Event(), digests.read
    monkeypatch.setattr(digests, "read", lambda file: may_read.wait(60) and read(file))
    fingerprints = weights.of_model(str(model), None, Settings())
    assert not fingerprints.done()
    (model / "model.safetensors").write_bytes(WEIGHTS * 2)
    may_read.set()
    with pytest.raises(RuntimeError, match="changed while they were read"):
        fingerprints.result()


def test_there_are_no_keys_until_the_weights_are_identified_and_then_no_name_is_in_them(sidecar):
    with EngineClient("one", Settings(sidecar.socket, timeout=0.3)) as client:
        namespace = Namespace(client, pending := Future())
        assert namespace.root() is None
        pending.set_result(by_content(IDENTITY, "the weights"))
        renamed = by_content(keys.Identity("other", "def", "float16", [[8, 16, 128]], 16), "the weights")
        assert eventually(namespace.root) == keys.derive(renamed.current.root(), 0)
        assert namespace.older_root() == keys.derive(IDENTITY.root(), 0)
        client.count_audit(is_mismatch=True)
        assert namespace.older_root() is None


def test_a_peek_leaves_no_trace_and_a_copy_takes_the_leading_chunks(sidecar):
    older, newer = chain("older", 6), chain("newer", 6)
    with EngineClient("one", Settings(sidecar.socket, timeout=10)) as client:
        store(client, older[:4], KIB)
        assert (client.peek(older).chunks, client.stats()["lookups"]) == (4, 0)
        assert client.copy_chain(older, newer, 1) == 3
        copies = [bytearray(KIB) for _ in range(2)]
        assert client.get_into([older[3]], copies[:1]) == client.get_into([newer[3]], copies[1:]) == 1
        assert copies[0] == copies[1] and verified(client, older, KIB) == 4
        assert (client.peek(newer).chunks, client.peek(newer[1:]).chunks) == (0, 3)


@pytest.mark.parametrize("read_whole", [1 << 30, 0])
def test_new_weights_under_the_same_path_have_another_fingerprint(tmp_path, monkeypatch, read_whole):
    monkeypatch.setattr(weights, "_WHOLE_BYTES", read_whole)
    (tmp_path / "config.json").write_text("{}")
    assert weights.of_adapter(str(tmp_path)) is None
    (tmp_path / "model.safetensors").write_bytes(bytes(100_000))
    before = weights.of_adapter(str(tmp_path))
    (tmp_path / "notes.txt").write_text("no weights")
    assert weights.of_adapter(str(tmp_path)) == before
    (tmp_path / "model.safetensors").write_bytes(bytes(99_999) + b"\1")
    assert weights.of_adapter(str(tmp_path)) != before


def test_a_model_known_only_by_name_gets_a_warning(caplog):
    assert weights.of_model("nobody/nothing", "v2", Settings()).result() == (None, "v2")
    assert "only its name" in caplog.text


@pytest.mark.parametrize("sidecar_is_up", [True, False])
def test_after_a_reset_nothing_older_is_seen_even_after_restarts_and_that_shows(
    sidecar, sidecar_is_up, caplog
):
    def new_engines_root(model="m" * 1000):
        with EngineClient(model, Settings(sidecar.socket), strict=True) as client:
            return Namespace(client, KNOWN).root()

    with EngineClient("m" * 1000, Settings(sidecar.socket, timeout=0.5)) as client:
        engine = Namespace(client, KNOWN)
        before = eventually(engine.root)
        assert before == new_engines_root()
        if not sidecar_is_up:
            sidecar.stop()
        engine.reset()
        assert engine.root() != before
        if not sidecar_is_up:
            sidecar.start()
        after = eventually(lambda: (root := new_engines_root()) != before and root)
    assert after != engine.root(), (
        "a new engine has the weights on disk, not those that were changed in place"
    )
    sidecar.restart()
    assert (new_engines_root(), new_engines_root("another model")) == (after, before)
    (name,) = sidecar.stats()["isolated_models"]
    assert "shares nothing with other pods" in sidecar.log()
    assert "shares no more" in caplog.text and "kvsidecar clear --model" in caplog.text
    sidecar.run("clear", "--model", name)
    assert (new_engines_root(), sidecar.stats()["isolated_models"]) == (before, [])


@pytest.fixture
def client(sidecar):
    with EngineClient("model", Settings(sidecar.socket, timeout=10)) as client:
        yield client


def test_ranks_cache_nothing_while_the_weights_change_and_agree_on_new_keys_afterwards(client):
    launches = [Resets("ours"), Resets("ours"), Resets("another engine")]
    ranks = [Namespace(client, KNOWN, resets=resets) for resets in launches]
    (before,) = {rank.root() for rank in ranks}
    for resets in launches:
        resets.begin()
    assert [rank.root() for rank in ranks] == [None] * 3
    for resets in launches:
        resets.end()
    first, second, stranger = (rank.root() for rank in ranks)
    assert first == second and len({None, before, first, stranger}) == 4


def test_clear_takes_a_served_name_unless_several_models_have_it(sidecar, capfd):
    for model, served_name in [("v1", "llama"), ("v2", "llama"), ("other", "smol")]:
        with EngineClient(model, Settings(sidecar.socket), strict=True) as client:
            client.served_name = served_name
            key = keys.derive(Namespace(client, KNOWN).root(), model)
            assert client.put([key], [b"kv"]) == client.lookup([key]) == 1
    with pytest.raises(subprocess.CalledProcessError):
        sidecar.run("clear", "--model", "llama")
    assert 'name one of ["v1", "v2"]' in capfd.readouterr().err
    assert sidecar.run("clear", "--model", "smol") == "removed 1 chunks\n"
    assert [model["name"] for model in sidecar.stats()["models"]] == ["v1", "v2"]
