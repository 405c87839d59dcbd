"""The parts of an engine's identity that need no torch: options, code, keys and tenants."""

import dataclasses
import hashlib
import importlib
import struct
import subprocess
import sys
import threading

import pytest

from kvsidecar import keys
from kvsidecar.engines._layer import code, options
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace, TokenChain, chunk_keys
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import by_content, of_versions
from rigs.harness import eventually

IDENTITY = keys.Identity("model", "abc", "float16", [[8, 16, 128]], 16)


@pytest.fixture
def client(sidecar):
    with EngineClient("model", Settings(sidecar.socket, timeout=10)) as client:
        yield client


def test_the_keys_of_each_version_never_change(client):
    writers = Writers(client, lambda: of_versions({1: IDENTITY, 2: by_content(IDENTITY, "the weights")}))
    roots = [root for _, root in eventually(lambda: writers.of_request(None))]
    roots += [root for _, root in writers.of_request("a")]
    assert [root.hex()[:16] for root in roots] == ["82e8d53fb46183f8", "91324adaceb2781e", "ddc265dbdbd3c163"]
    namespace = Namespace(client, IDENTITY)
    current = [*chunk_keys(namespace.root(), range(200), 96), namespace.root("a")]
    assert [key.hex()[:16] for key in current] == ["66325ecaafa28eef", "541d3808ec966a68", "c92088cc0bf5edd2"]


def test_an_older_writer_is_dropped_at_its_first_mismatch_and_never_read_for_two_tenants(sidecar):
    with EngineClient("model", Settings(sidecar.socket, tenant="team")) as client:
        writers = Writers(client, lambda: of_versions({2: IDENTITY}))
        ((writer, _),) = eventually(lambda: writers.of_request("team"))
        assert (writer.is_right, writers.of_request("ann")) == (None, [])
        writer.conclude(None)
        assert writer.is_right
        writer.conclude("a layer differs")
        writer.conclude(None)
        assert writers.of_request(None) == []


def test_the_chain_over_the_tokens_is_the_same_for_any_size_of_chunk():
    tokens, first = list(range(1000, 1200)), hashlib.sha256(struct.pack("<64I", *range(1000, 1064))).digest()
    second = hashlib.sha256(first + struct.pack("<64I", *tokens[64:128])).digest()
    chain = TokenChain()
    assert [chain.digest(tokens, end) for end in (128, 64)] == [second, first]
    assert chunk_keys(b"", tokens, 32)[1::2] == chunk_keys(b"", tokens, 64)
    assert len(set(chunk_keys(b"", tokens, 1))) == len(tokens)


@dataclasses.dataclass
class Config:
    port: int = 8000
    value: object = None


def described(value, **more):
    return options.of_config(Config(value=value, **more), options.Harmless("*port"))


def test_values_that_differ_are_told_apart_and_what_cannot_be_read_equals_nothing(caplog):
    def scaled(factor):
        return lambda x: x * factor

    values = [None, 0, False, "0", [0], {"a": 0}, {0}, Config(), Config(value=1), scaled(1), scaled(2), int]
    encoded = [keys.encode(described(value)) for value in values]
    assert len(set(encoded)) == len(values) - 1, "only a list and a set of the same items are alike"
    assert encoded == [keys.encode(described(value, port=1)) for value in values]
    assert described(scaled(1)) == described(scaled(1)) and described(Config(port=1)) == described(Config())
    unreadable = threading.Lock()
    assert described(unreadable) != described(unreadable)
    assert "its option value has a lock" in caplog.text


def test_an_option_that_names_a_file_stands_for_its_contents(tmp_path):
    for name, text in [("a", "scales"), ("copy", "scales"), ("b", "others")]:
        (tmp_path / name).write_text(text)
    assert described(str(tmp_path / "a")) == described(tmp_path / "copy") != described(str(tmp_path / "b"))


def test_an_engines_variables_count_but_not_those_that_kubernetes_sets_for_a_service(monkeypatch):
    names = "NEW LOG_LEVEL SERVICE_HOST A_SERVICE_PORT_HTTP PORT PORT_8000_TCP_ADDR EXPORT"
    for name in names.split():
        monkeypatch.setenv(f"ENGINE_{name}", "1")
    counted = options.of_variables(("ENGINE_",), options.Harmless("ENGINE_LOG_*"))
    assert counted == {"ENGINE_NEW": "1", "ENGINE_EXPORT": "1"}


def test_code_is_known_by_its_files_and_their_helpers_wherever_they_lie(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def identify(package, factor):
        (tmp_path / package).mkdir()
        (tmp_path / package / "model.py").write_text("from .helpers import scale\nclass Model: ...\n")
        (tmp_path / package / "helpers.py").write_text(f"def scale(x):\n    return {factor} * x\n")
        importlib.invalidate_caches()
        return code.of_objects([importlib.import_module(f"{package}.model").Model()])

    assert identify("first", 1) == identify("second", 1) != identify("third", 2)
    (tmp_path / "third/helpers.py").unlink()
    with pytest.raises(Unseen, match=r"third\.helpers"):
        code.of_objects([sys.modules["third.model"].Model()])


def test_clear_takes_a_served_name_unless_several_models_have_it(sidecar, capfd):
    for model, served_name in [("v1", "llama"), ("v2", "llama"), ("other", "smol")]:
        with EngineClient(model, Settings(sidecar.socket), strict=True) as client:
            client.served_name = served_name
            key = keys.derive(Namespace(client, IDENTITY).root(), model)
            assert client.put([key], [b"kv"]) == client.lookup([key]) == 1
    with pytest.raises(subprocess.CalledProcessError):
        sidecar.run("clear", "--model", "llama")
    assert 'name one of ["v1", "v2"]' in capfd.readouterr().err
    assert sidecar.run("clear", "--model", "smol") == "removed 1 chunks\n"
    assert [model["name"] for model in sidecar.stats()["models"]] == ["v1", "v2"]
