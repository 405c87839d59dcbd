"""A lookup of a prompt that several writers have stored in turns, each in chunks of its own size."""

import contextlib

import pytest

from kvsidecar import Group
from kvsidecar.engines._layer.client import EngineClient, Leg, Track
from kvsidecar.engines._layer.foreign import cover
from kvsidecar.engines._layer.settings import Settings
from rigs.chunks import KIB, chain, store, turn_over, verified
from rigs.harness import eventually
from rigs.tiered import holds_nothing, start_with

# Each has 1,024 tokens.
OWN, SMALL, FIRST_RANK, SECOND_RANK = chain("own", 8), chain("small", 16), chain(0, 4), chain(1, 4)
TRACKS = [Track(OWN, (), 0, 128), Track(SMALL, (), 0, 64), Track(FIRST_RANK, [Group(SECOND_RANK)], 0, 256)]
LEGS = [Leg(1, range(192)), Leg(0, range(128, 384)), Leg(2, range(256, 768)), Leg(1, range(768, 960))]
STORED = [SMALL[:3], OWN[1:3], FIRST_RANK[1:], SECOND_RANK[1:3], SMALL[12:15]]


def connect(sidecar):
    return contextlib.closing(EngineClient("model", Settings(sidecar.socket, timeout=10), strict=True))


def store_in_turns(client):
    for keys in STORED:
        assert store(client, keys, KIB) == len(keys)


def test_any_writer_goes_on_where_another_ends_and_all_of_it_is_one_pinned_lookup(sidecar):
    with connect(sidecar) as client:
        store_in_turns(client)
        assert client.relay(TRACKS, pin="request").legs == LEGS
        stats = client.stats()
        (traffic,) = stats["traffic"]
        assert (stats["lookups"], traffic["asked_chunks"], traffic["hit_chunks"]) == (1, 8, 7)
        turn_over(client, "others", 128 << 20)
        assert [verified(client, keys, KIB) for keys in STORED] == [3, 2, 2, 2, 3]
        client.unpin("request")
        assert holds_nothing(sidecar)


def test_an_engines_own_chunks_go_first_and_then_the_writer_that_has_most(sidecar):
    with connect(sidecar) as client:
        for keys in (OWN[:1], SMALL[:6], FIRST_RANK[:2], SECOND_RANK[:2]):
            store(client, keys, KIB)
        assert client.relay(TRACKS).legs == [Leg(0, range(128)), Leg(2, range(512))]


def test_a_relay_may_begin_within_a_prompt_and_never_crosses_a_gap(sidecar):
    with connect(sidecar) as client:
        store_in_turns(client)
        within = [Track(SMALL[6:], (), 384, 64), Track(FIRST_RANK[1:], [Group(SECOND_RANK[1:])], 256, 256)]
        assert client.relay(within).legs == [Leg(1, range(256, 768)), Leg(0, range(768, 960))]
        assert client.relay([Track(OWN, (), 0, 128), Track(SMALL[12:], (), 768, 64)]).legs == []


def test_a_tier_gives_each_turn_to_one_lookup(make_sidecar, tmp_path):
    url = f"file://{tmp_path}?size=64MiB"
    first = start_with(make_sidecar(), url)
    with connect(first) as client:
        store_in_turns(client)
        assert client.flush()
    first.stop()

    second = start_with(make_sidecar(), url)
    with connect(second) as client:
        assert client.relay(TRACKS, recompute_seconds=600).legs == LEGS
        (traffic,) = client.stats()["traffic"]
        assert traffic["lookups"] == 1 and [source["hit_chunks"] for source in traffic["sources"]] == [0, 7]
        assert [verified(client, keys, KIB) for keys in STORED] == [3, 2, 3, 2, 3]
        eventually(lambda: holds_nothing(second))


@pytest.mark.parametrize(
    ("track", "message"),
    [(Track(OWN, (), 0, 0), "at least 1"), (Track(OWN, [Group(OWN, last=1)], 0, 128), "cannot have a last")],
)
def test_misuse_raises(sidecar, track, message):
    with connect(sidecar) as client, pytest.raises(ValueError, match=message):
        client.relay([track])


def test_a_relay_passes_over_a_gap_in_what_the_caller_holds_and_says_where_that_begins(sidecar):
    with connect(sidecar) as client:
        store(client, OWN[:1], KIB)
        store(client, SMALL[8:12], KIB)
        tracks = [Track(OWN, (), 0, 128), Track(SMALL, (), 0, 64)]
        assert client.relay(tracks) == ([Leg(0, range(128))], 1, [])
        course = client.relay(tracks, held=4)
        assert course == ([Leg(0, range(128)), Leg(1, range(512, 768))], 1, [])
        assert cover(course.legs, range(0, 1024, 128), held=4) == [0, 0, 0, 0, 1, 1]
