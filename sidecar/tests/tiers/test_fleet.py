"""What sidecars learn from each other through a tier: what to fill a new pool with, and who differs."""

import signal
import subprocess

import pytest

import kvsidecar
from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from rigs import stores
from rigs.chunks import KIB, chain, store, verified
from rigs.harness import BINARY, eventually
from rigs.tiered import holds_nothing, start_with

SHARED = ["valkey", "s3", "mooncake"]
CHAINS = [chain(str(name), 16) for name in range(10)]


@pytest.fixture
def pod(make_sidecar):
    """Its pool has room for 128 chunks."""
    return lambda tier, warm="on": start_with(
        make_sidecar(size="8MiB", page_size="64KiB"), tier.url(), warm=warm
    )


def fill(sidecar, chains=CHAINS):
    with sidecar.client() as client:
        for one in chains:
            assert store(client, one, 60 * KIB) == len(one) and client.flush()


def wait_until_warm(sidecar):
    eventually(lambda: (stats := sidecar.stats())["warmed_chunks"] and not stats["warming_chunks"])
    eventually(lambda: holds_nothing(sidecar))
    return sidecar.stats()


def engine(sidecar, name, weights="the weights", dtype="float16"):
    client = EngineClient(name, Settings(sidecar.socket, timeout=10))
    identity = keys.Identity("", None, dtype, None, 16, extra={"weights": weights})
    client.root = Namespace(client, identity).root()
    return client


@pytest.mark.parametrize("kind", SHARED)
def test_a_new_pool_has_all_of_a_stopped_one_before_any_lookup(pod, tmp_path, kind):
    with stores.make(kind, tmp_path) as tier:
        old = pod(tier)
        fill(old)
        assert old.stats()["chunks"] == 128 and old.stop(signal.SIGTERM) == 0
        new = pod(tier)
        stats = wait_until_warm(new)
        assert [stats[name] for name in ("chunks", "warmed_chunks", "lookups", "evictions")] == [
            128,
            128,
            0,
            0,
        ]
        new.restart(tier="")
        with new.client() as client:
            assert [verified(client, one, 60 * KIB) for one in CHAINS] == [0, 0] + [16] * 8


def test_parts_states_and_models_come_back_as_they_were_from_the_list_of_a_pod_that_was_killed(pod, valkey):
    old, states = pod(valkey), chain("states", 4)
    with old.client(model="ranks") as client:
        for part in range(2):
            store(client, CHAINS[0], 10 * KIB, part=part, parts=2)
        assert client.put(states[-1:], [b"state"], anchors=CHAINS[0][3:4]) == 1 and client.flush()
    # A new engine has the list written at once.
    with engine(old, "ranks"):
        eventually(lambda: valkey.client.keys("kvsidecar/notes-1/default/*-card"))
    old.stop()
    new = pod(valkey)
    assert wait_until_warm(new)["models"] == [{"name": "ranks", "chunks": 17}]
    with new.restart(tier="").client() as client:
        assert verified(client, CHAINS[0], 10 * KIB, part=1) == 16
        assert client.match(CHAINS[0][:4], [kvsidecar.Group(states, last=1)]).chunks == 4
        assert client.remove(CHAINS[0][3:4]) == 1 and client.lookup(states[-1:]) == 0


def test_a_pod_warms_from_its_own_group_alone_and_passes_over_a_damaged_list(pod, valkey):
    for group, chains in [("a", CHAINS[:1]), ("b", CHAINS[1:3]), ("off", CHAINS[3:6])]:
        fill(old := pod(valkey, group), chains)
        old.stop(signal.SIGTERM)
    notes = valkey.client
    assert {name.split(b"/")[2] for name in notes.keys("kvsidecar/notes-1/*")} == {b"a", b"b"}
    notes.setrange(*notes.keys("kvsidecar/notes-1/a/*-outline"), 100, b"damage")
    others = [pod(valkey, group) for group in ("a", "on", "off")]
    assert wait_until_warm(pod(valkey, "b"))["chunks"] == 32
    assert [other.stats()["chunks"] for other in others] == [0, 0, 0]


@pytest.mark.parametrize("kind", SHARED)
def test_the_log_and_doctor_name_the_field_in_which_pods_with_the_same_weights_differ(pod, tmp_path, kind):
    with stores.make(kind, tmp_path) as tier:
        first = pod(tier)
        with engine(first, "/models/a"), engine(first, "another model", "other weights", "int8"):
            fill(first, CHAINS[:1])
            first.stop(signal.SIGTERM)
        second = pod(tier)
        with engine(second, "/mnt/b", dtype="bfloat16"):
            (mismatch,) = eventually(lambda: second.stats()["mismatches"])
            second.stop(signal.SIGTERM)
        assert (mismatch["field"], mismatch["earlier"], mismatch["later"]) == (
            "dtype",
            '"float16"',
            '"bfloat16"',
        )
        (line,) = [line for line in second.log().splitlines() if "another pod's engine differs" in line]
        assert 'field="dtype"' in line and mismatch["tier"] in line
        report = subprocess.check_output([BINARY, "doctor", *second.command()[2:]], text=True)
        assert report.count("share no chunks") == 1 and "as dtype is" in report


def test_one_sidecar_serves_the_engines_of_several_models_and_replicas_share(sidecar):
    def own_chain(client):
        return keys.chain(client.root, list(range(64)), 16)

    with (
        engine(sidecar, "/a") as first,
        engine(sidecar, "/copy") as replica,
        engine(sidecar, "b", "b") as other,
    ):
        assert store(first, own_chain(first), 10 * KIB) == 4
        assert [verified(one, own_chain(one), 10 * KIB) for one in (replica, other)] == [4, 0]
        assert store(other, own_chain(other), 300 * KIB) == 4
        sidecar.run("clear", "--model", "/a")
        assert [replica.lookup(own_chain(replica)), verified(other, own_chain(other), 300 * KIB)] == [0, 4]


def test_a_new_pod_gives_up_what_its_engine_cannot_read_and_warms_with_what_it_can(pod, valkey):
    for weights, chains in [("as now", CHAINS[:2]), ("as before the upgrade", CHAINS[2:])]:
        old = pod(valkey)
        # An engine stops before its sidecar does.
        with engine(old, "model", weights):
            eventually(lambda old=old: not old.stats()["warming_chunks"] and not old.stats()["chunks"])
            fill(old, chains)
        eventually(lambda old=old: old.stats()["clients"] == 0)
        assert old.stop(signal.SIGTERM) == 0
    new = pod(valkey)
    assert wait_until_warm(new)["chunks"] == 128
    with engine(new, "model", "as now") as client:
        eventually(lambda: new.stats()["chunks"] == 32 and not new.stats()["warming_chunks"])
        assert [verified(client, one, 60 * KIB) for one in CHAINS[:2]] == [16, 16]
    assert new.stats()["traffic"][0]["sources"][1]["hit_chunks"] == 0


def test_an_idle_sidecar_writes_no_list(pod, valkey):
    def lists():
        return {name: valkey.client.get(name) for name in valkey.client.keys("kvsidecar/notes-1/*")}

    idle, busy = pod(valkey, "idle"), pod(valkey, "busy")
    fill(idle, CHAINS[:1])
    with engine(idle, "model"):
        eventually(lambda: len(lists()) == 2)
        before = lists()
        # Its minute ends after the other's.
        with engine(busy, "model"):
            eventually(lambda: len(lists()) == 4)
            fill(busy, CHAINS[1:2])
            then = lists()
            eventually(lambda: sum(lists()[name] != note for name, note in then.items()) >= 2, 90)
        assert lists().items() >= before.items()
