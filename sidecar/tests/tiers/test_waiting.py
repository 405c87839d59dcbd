"""Lookups that wait for a tier. The link to a real Valkey holds their requests until a test lets go."""

import msgspec
import pytest

from rigs.chunks import KIB, chain, store, verified
from rigs.harness import eventually
from rigs.link import Link
from rigs.tiered import holds_nothing, start_with, tier
from wire import ask, connect

KEYS = chain("a", 4)


@pytest.fixture
def link(valkey):
    with Link(valkey.port) as link:
        yield link


@pytest.fixture
def sidecar(valkey, link, make_sidecar):
    """Its pool has the first chunk. The tier has all, but no request for them reaches it."""
    with start_with(make_sidecar(), valkey.url()).client() as client:
        store(client, KEYS, KIB)
        assert client.flush()
    url = valkey.url().replace(f":{valkey.port}", f":{link.port}")
    sidecar = start_with(make_sidecar(), url, tier_deadline="60s")
    with sidecar.client() as client:
        assert client.lookup(KEYS[:1]) == 1
    link.hold(KEYS)
    return sidecar


def look_up(peer, lookup_id):
    message = {"type": "LookupRequestMsg", "lookup_id": lookup_id, "hashes": KEYS, "offsets": [10] * 4}
    peer.send(msgspec.msgpack.encode(message))


def test_a_cleanup_that_overtakes_its_lookup_leaves_no_pin(sidecar, link):
    with connect(sidecar) as peer:
        look_up(peer, "aborted")
        look_up(peer, "kept")
        eventually(lambda: link.held_requests)
        peer.send(msgspec.msgpack.encode({"type": "LookupCleanupMsg", "lookup_id": "aborted"}))
        assert ask(peer, {"type": "Stats"})["stats"]["waiting_lookups"] == 2
        link.release()
        assert [msgspec.msgpack.decode(peer.recv())["num_hit_tokens"] for _ in range(2)] == [40, 40]
    assert sidecar.stats()["pins"] == 1


def test_a_clear_covers_the_chunks_that_are_on_their_way(sidecar, link):
    with connect(sidecar) as peer, connect(sidecar) as clearer:
        look_up(peer, "r1")
        eventually(lambda: link.held_requests)
        assert ask(clearer, {"type": "Clear", "wait_ms": 0})["count"] == 1
        link.release()
        assert msgspec.msgpack.decode(peer.recv())["num_hit_tokens"] == 0
    eventually(lambda: holds_nothing(sidecar))
    assert (sidecar.stats()["chunks"], tier(sidecar)["errors"]) == (0, 0)


def test_a_lookup_that_stops_waiting_has_what_the_pool_has_and_the_fetch_goes_on(sidecar, link):
    with connect(sidecar) as peer:
        assert ask(peer, {"type": "Lookup", "keys": KEYS, "wait_ms": 10})["count"] == 1
    eventually(lambda: link.held_requests)
    assert sidecar.stats()["chunks"] == 1
    link.release()
    eventually(lambda: sidecar.stats()["chunks"] == 4)
    link.hold(KEYS)
    with sidecar.client() as client:
        assert verified(client, KEYS, KIB) == 4


@pytest.mark.parametrize("call", ["lookup", "remove"])
def test_a_client_takes_a_slow_tier_for_no_outage(sidecar, link, call):
    """It is strict and the tier never answers, so it would raise if the sidecar waited for the tier."""
    with sidecar.client(timeout=6.0) as client:
        assert getattr(client, call)(KEYS) == 1
        assert link.held_requests and tier(sidecar)["up"], "the wait did not end because the tier was down"
        assert client.clear() == (call == "lookup")
