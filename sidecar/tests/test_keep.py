"""Prefixes that are held under names, in one sidecar."""

import json
import subprocess

import pytest

from kvsidecar import Group
from rigs.chunks import MIB, chain, store, verified
from rigs.harness import BINARY, eventually
from rigs.reloading import Configured

POOL = 64 * MIB
HANDBOOK = chain("handbook", 8)


def flood(client, name="flood", pools=3):
    """With requests that come back, which eviction would otherwise prefer."""
    for number in range(pools * POOL // (8 * MIB)):
        keys = chain(f"{name}/{number}", 8)
        store(client, keys, MIB)
        client.lookup(keys)
        client.lookup(keys)


def fails(sidecar, *arguments):
    run = subprocess.run([BINARY, *arguments, "--socket", sidecar.socket], capture_output=True, text=True)
    assert run.returncode == 1
    return run.stderr


def test_a_kept_prefix_outlasts_floods_and_a_kill_until_it_is_released(sidecar, client):
    store(client, HANDBOOK, MIB)
    store(client, chain("other", 8), MIB)
    assert client.keep(HANDBOOK, "handbook") == 8
    flood(client)
    assert (verified(client, HANDBOOK, MIB), client.lookup(chain("other", 8))) == (8, 0)

    sidecar.restart()
    assert not client.reserve([POOL - 7 * MIB])
    flood(client, "second")
    assert verified(client, HANDBOOK, MIB) == 8
    assert "8 of 8" in sidecar.run("kept") and "8.0 MiB are kept, of at most 32.0 MiB" in sidecar.run("kept")

    sidecar.run("release", "handbook")
    sidecar.restart()
    assert verified(client, HANDBOOK, MIB) == 8
    assert client.reserve([POOL]) and sidecar.kept() == {}


def test_chunks_that_are_put_after_the_keep_are_held_and_never_declined(sidecar, client):
    flood(client)
    assert client.keep(HANDBOOK, "handbook") == 0
    assert (sidecar.kept(), client.stats()["kept_missing_chunks"]) == ({"handbook": (0, 8)}, 8)
    for part in range(2):
        assert store(client, HANDBOOK, MIB // 2, part=part, parts=2, optional=True) == 8
    flood(client, "second")
    assert (sidecar.kept(), verified(client, HANDBOOK, MIB // 2, part=1)) == ({"handbook": (8, 8)}, 8)


def test_a_name_takes_many_prefixes_and_a_chunk_stays_while_any_name_has_it(sidecar, client):
    branch = HANDBOOK[:4] + chain("branch", 2)
    for keys, name in [(HANDBOOK, "both"), (branch, "both"), (branch, "both"), (branch, "branch")]:
        store(client, keys, MIB)
        client.keep(keys, name)
    assert sidecar.kept() == {"both": (10, 10), "branch": (6, 6)}
    assert client.stats()["kept_bytes"] == 10 * MIB
    assert client.release("both") and not client.release("both")
    flood(client)
    assert (verified(client, branch, MIB), client.lookup(HANDBOOK)) == (6, 4)


def test_the_end_of_a_prefix_with_states_is_held_too(client):
    states = chain("states", 8)
    store(client, HANDBOOK, MIB)
    store(client, states, MIB, anchors=HANDBOOK)
    assert client.keep(HANDBOOK, "handbook", groups=[Group(states, last=1)]) == 8
    flood(client)
    assert client.match(HANDBOOK, [Group(states, last=1)]) == (8, 8, [])


@pytest.mark.parametrize("order", ["put first", "keep first", "only its last key"])
def test_no_keep_holds_more_than_the_cap(sidecar, client, order):
    keys = chain("large", 48)
    if order == "keep first":
        client.keep(keys, "large")
    store(client, keys, MIB)
    client.keep(keys[-1:] if order == "only its last key" else keys, "large")
    store(client, HANDBOOK, MIB)
    assert client.keep(HANDBOOK, "handbook") == 0
    assert client.stats()["refused_keeps"] > 0 and "handbook" not in sidecar.kept()
    assert len(client.reserve([MIB] * 64)) == 32
    assert verified(client, keys, MIB) == 32


def test_kept_bytes_count_against_their_tenant_who_can_release_no_other(make_sidecar, tmp_path):
    live = Configured(make_sidecar(), tmp_path / "settings.toml", quota=["a=12MiB"]).start()
    with live.sidecar.client() as client:
        for tenant in "ab":
            store(client, HANDBOOK, MIB, tenant=tenant)
            assert client.keep(HANDBOOK, "handbook", tenant=tenant) == 8
        assert store(client, chain("more", 8), MIB, tenant="a") == 4
        assert not client.release("handbook") and client.release("handbook", tenant="b")
        (row,) = json.loads(live.sidecar.run("kept", "--json"))
        assert (row["tenant"], row["held_bytes"]) == ("a", 8 * MIB)

        live.reload(quota=["a=5MiB"])
        assert verified(client, HANDBOOK, MIB, tenant="a") == 5
        assert client.stats()["kept_bytes"] == 5 * MIB


def test_a_pool_that_shrinks_drops_the_others_first(make_sidecar, tmp_path):
    live = Configured(make_sidecar(), tmp_path / "settings.toml", size="64MiB").start()
    with live.sidecar.client() as client:
        store(client, HANDBOOK, MIB)
        client.keep(HANDBOOK, "handbook")
        flood(client)
        live.reload(size="16MiB")
        assert verified(client, HANDBOOK, MIB) == 8


def test_a_name_ends_at_its_time_which_no_later_keep_shortens(sidecar, client):
    store(client, HANDBOOK, MIB)
    for name, times in {"brief": [0.5], "lengthened": [0.5, 600], "lasting": [None, 0.5]}.items():
        for seconds in times:
            client.keep(HANDBOOK, name, seconds)
    sidecar.restart()
    eventually(lambda: sidecar.kept().keys() == {"lengthened", "lasting"})
    left = {row["name"]: row["seconds_left"] for row in json.loads(sidecar.run("kept", "--json"))}
    assert left["lasting"] is None and 570 < left["lengthened"] < 640


def test_the_age_limit_wins_and_what_is_computed_again_is_held_again(make_sidecar):
    sidecar = make_sidecar(max_age="1s").start()
    with sidecar.client() as client:
        store(client, HANDBOOK, MIB)
        client.keep(HANDBOOK, "handbook")
        eventually(lambda: client.lookup(HANDBOOK) == client.stats()["kept_bytes"] == 0)
        store(client, HANDBOOK, MIB)
        assert client.stats()["kept_bytes"] == 8 * MIB


def test_an_erasure_wins_and_leaves_no_name_beside_the_pool(sidecar, client):
    for tenant in ("gone", "stays"):
        store(client, HANDBOOK, MIB, tenant=tenant)
        client.keep(HANDBOOK, f"{tenant}-handbook", tenant=tenant)
    sidecar.run("clear", "--tenant", "gone")
    assert sidecar.kept() == {"stays-handbook": (8, 8)}
    assert client.lookup(HANDBOOK, tenant="gone") == 0
    assert b"gone" not in sidecar.pool.with_suffix(".kept").read_bytes()


def test_clear_kept_erases_one_name_and_nothing_else(sidecar, client):
    for name in ("handbook", "other"):
        store(client, chain(name, 8), MIB)
        client.keep(chain(name, 8), name)
    assert sidecar.run("clear", "--kept", "handbook") == "removed 8 chunks\n"
    assert (client.lookup(HANDBOOK), sidecar.kept()) == (0, {"other": (8, 8)})
    for command in (["release"], ["clear", "--kept"]):
        assert 'nothing is kept as "handbok"' in fails(sidecar, *command, "handbok")
    assert '["other"]' in fails(sidecar, "release", "handbok")


def test_a_damaged_record_costs_the_names_and_no_chunk(sidecar, client):
    store(client, HANDBOOK, MIB)
    client.keep(HANDBOOK, "handbook")
    sidecar.stop()
    record = sidecar.pool.with_suffix(".kept")
    record.write_bytes(record.read_bytes()[:-1])
    sidecar.start()
    assert (sidecar.kept(), verified(client, HANDBOOK, MIB)) == ({}, 8)
    assert "it is damaged" in sidecar.log()


@pytest.mark.parametrize(
    ("name", "seconds", "cause"),
    [
        ("", None, "the name is empty"),
        ("a" * 257, None, "past the limit of 256"),
        ("a\x1b[2J", None, "a control character"),
        ("a", 0, "above 0"),
        ("a", float("nan"), "above 0"),
        ("a", 1e30, "at most"),
    ],
)
def test_a_bad_name_or_time_raises(client, name, seconds, cause):
    with pytest.raises(ValueError, match=cause):
        client.keep(HANDBOOK, name, seconds)


@pytest.mark.parametrize(("size", "limit"), [("25%", 16 * MIB), ("8MiB", 8 * MIB), ("0", 0)])
def test_the_cap_is_a_size_or_a_share(make_sidecar, size, limit):
    assert make_sidecar(keep_size=size).start().stats()["kept_limit_bytes"] == limit


@pytest.mark.parametrize(
    ("size", "cause"), [("50", "a % sign"), ("101%", "0% to 100%"), ("1GiB", "more than")]
)
def test_a_bad_cap_is_refused(make_sidecar, size, cause):
    with pytest.raises(RuntimeError, match=cause):
        make_sidecar(keep_size=size).start()
