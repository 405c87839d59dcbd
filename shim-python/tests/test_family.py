"""How kinds of engine find each other, and what the sidecar then shows and erases. No engine is installed."""

import contextlib
import subprocess
from types import SimpleNamespace

import pytest

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.family import Family, Member, check_setting
from kvsidecar.engines._layer.files import Fingerprints
from kvsidecar.engines._layer.layouts import Field, Kind, Layout
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines._layer.writers import Writers
from rigs.chunks import KIB, chain, store, verified
from rigs.harness import BINARY, eventually
from rigs.tiered import start_with


@pytest.fixture
def start():
    """Starts the layer as an engine of this name would, with its model in a folder of its own."""

    def start(
        sidecar,
        name,
        files="the files",
        scale=1.0,
        tenant=None,
        is_exact=False,
        path=None,
        find_files=None,
        **traits,
    ):
        client = EngineClient(f"/models/{path or name}", Settings(sidecar.socket, timeout=10, tenant=tenant))
        stack.callback(client.close)
        fields = {"engine": name, "weights": f"as {name} holds them", "share": "proved"}
        namespace = Namespace(client, keys.Identity("", None, "float16", None, 16, extra=fields))
        field = Field(0, "keys", "float8_e4m3fn", scale, 1, 16, 1, 64, 0, (1024, 64, 0, 1))
        member = Member(name, traits, Layout((Kind((field,), 1, KIB, -16, 0),), ("00",), 16, 64))
        writers, loaded = Writers(client), files and Fingerprints(files, None)

        def describe():
            check_setting(Settings(), is_deterministic=is_exact)
            return member

        family = Family(client, lambda: namespace, writers, describe, find_files or (lambda: loaded))
        family.wait()
        family.report()
        # The sidecar has heard all that the client has to say by the time it answers this.
        client.stats()
        return SimpleNamespace(client=client, writers=writers, family=family)

    with contextlib.ExitStack() as stack:
        yield start


def readable(engine):
    return sorted(writer.name.split()[0] for writer, _ in engine.writers.of_request(None))


def doctor(*flags):
    return subprocess.run([BINARY, "doctor", *flags], stdout=subprocess.PIPE, text=True, timeout=60).stdout


def test_engines_find_those_with_the_same_files_and_tenant_and_trust_none_yet(sidecar, start):
    first, second = start(sidecar, "first"), start(sidecar, "second")
    assert readable(start(sidecar, "third", files="other files")) == []
    assert readable(start(sidecar, "fourth", tenant="a")) == []
    assert readable(second) == ["first"] and eventually(lambda: readable(first)) == ["second"]
    assert [writer.is_right for writer in second.writers.all] == [None]
    assert sidecar.stats()["unshared"] == []


def test_an_engine_describes_itself_again_after_a_clear(sidecar, start):
    first = start(sidecar, "first")
    sidecar.run("clear")
    eventually(lambda: first.family.refresh() or sidecar.stats()["chunks"])
    assert readable(start(sidecar, "second")) == ["first"]


def test_a_description_is_renewed_in_a_tier_that_lacks_it(make_sidecar, tmp_path, start, monkeypatch):
    sidecar, url = make_sidecar().start(), f"file://{tmp_path}?size=64MiB"
    first = start(sidecar, "first")
    sidecar.stop()
    start_with(sidecar, url)
    monkeypatch.setattr("kvsidecar.engines._layer.family._RENEW_SECONDS", 0)
    eventually(lambda: first.family.refresh() or sidecar.stats()["tiers"][0]["written_chunks"])
    first.client.close()
    with sidecar.client() as client:
        assert client.flush()
    sidecar.stop()
    assert readable(start(start_with(make_sidecar(), url), "second")) == ["first"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"scale": 2.0}, "the scale of the keys of layer 0 is 2.0 here, and 1.0 there"),
        ({"rope_theta": 5}, "they differ in rope_theta"),
        ({"files": None}, "second shares only with its equals, since its weights are not sure to be those"),
    ],
)
def test_top_the_log_and_doctor_say_who_does_not_share_and_why(sidecar, start, change, reason):
    start(sidecar, "first")
    assert readable(start(sidecar, "second", **change)) == []
    for text in (sidecar.run("top"), sidecar.log(), doctor(*sidecar.command()[2:])):
        assert reason in " ".join(text.split()) and "/models/second" in text


def test_a_reason_not_to_share_ends_with_its_cause(sidecar, start):
    start(sidecar, "first")
    found = []
    second = start(sidecar, "second", find_files=lambda: found and found[0])
    assert len(sidecar.stats()["unshared"]) == 1
    found.append(Fingerprints("the files", None))
    eventually(lambda: readable(second) == ["first"] and sidecar.stats()["unshared"] == [])


def test_a_failed_proof_is_final_and_names_both_engines(sidecar, start):
    start(sidecar, "first")
    second = start(sidecar, "second")
    (writer,) = second.writers.all
    writer.conclude("a head differs")
    writer.conclude(None)
    assert readable(second) == []
    (unshared,) = eventually(lambda: sidecar.stats()["unshared"])
    assert unshared["model"] == "/models/second"
    words = [word for word in unshared["reason"].split() if not word.startswith("[")]
    assert " ".join(words) == "second does not read the chunks of first since a head differs"


def test_a_chunk_is_filed_under_what_its_engine_has_just_said(sidecar):
    names = [f"/models/{number}" for number in range(40)]
    for name in names:
        with EngineClient(name, Settings(sidecar.socket, timeout=10)) as client:
            client.stats()
            namespace = Namespace(
                client, keys.Identity("", None, "float16", None, 16, extra={"weights": name})
            )
            namespace.add_field("files", "the same")
            assert store(client, chain(name, 1), KIB) == 1
    sidecar.run("clear", "--model", names[0])
    assert sidecar.stats()["chunks"] == 0


@pytest.mark.parametrize("has_restarted", [False, True])
def test_to_clear_a_model_erases_what_any_engine_has_stored_from_its_files(sidecar, start, has_restarted):
    options = {"first": {}, "later": {}, "refused": {"rope_theta": 5}, "exact": {"is_exact": True}}
    options["stranger"] = {"files": "other files"}
    for name, changes in options.items():
        engine = start(sidecar, name, **changes)
        store(engine.client, chain(name, 2), KIB)
        engine.client.close()
    if has_restarted:
        sidecar.stop()
        sidecar.start()
    sidecar.run("clear", "--model", "/models/first")
    with sidecar.client() as client:
        assert [verified(client, chain(name, 2), KIB) for name in options] == [0, 0, 0, 0, 2]


def test_engines_with_the_same_files_that_are_no_family_have_their_fields_named(sidecar, start):
    start(sidecar, "first", is_exact=True, path="same")
    start(sidecar, "second", is_exact=True, path="same")
    assert [mismatch["field"] for mismatch in sidecar.stats()["mismatches"]] == ["engine", "weights"]
