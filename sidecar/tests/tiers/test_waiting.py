"""Lookups that wait for a tier. A real Valkey is frozen, so that they wait until it is found down."""

import signal

import msgspec
import pytest

from rigs.chunks import KIB, chain, store, verified
from rigs.harness import eventually
from rigs.tiered import holds_nothing, start_with
from wire import ask, connect

KEYS = chain("a", 4)


@pytest.fixture
def sidecar(valkey, make_sidecar):
    """Its pool has the first chunk, and the frozen tier has all."""
    with start_with(make_sidecar(), valkey.url()).client() as client:
        store(client, KEYS, KIB)
        assert client.flush()
    sidecar = start_with(make_sidecar(), valkey.url(), tier_deadline="60s")
    with sidecar.client() as client:
        assert client.lookup(KEYS[:1]) == 1
    valkey.send(signal.SIGSTOP)
    return sidecar


def look_up(peer, lookup_id):
    message = {"type": "LookupRequestMsg", "lookup_id": lookup_id, "hashes": KEYS, "offsets": [10] * 4}
    peer.send(msgspec.msgpack.encode(message))


def test_a_cleanup_that_overtakes_its_lookup_leaves_no_pin(sidecar, valkey):
    with connect(sidecar) as peer:
        look_up(peer, "aborted")
        look_up(peer, "kept")
        peer.send(msgspec.msgpack.encode({"type": "LookupCleanupMsg", "lookup_id": "aborted"}))
        assert ask(peer, {"type": "Stats"})["stats"]["waiting_lookups"] == 2
        valkey.send(signal.SIGCONT)
        assert [msgspec.msgpack.decode(peer.recv())["num_hit_tokens"] for _ in range(2)] == [40, 40]
    assert sidecar.stats()["pins"] == 1


def test_a_clear_covers_the_chunks_that_are_on_their_way(sidecar, valkey):
    with connect(sidecar) as peer:
        look_up(peer, "r1")
        peer.send(msgspec.msgpack.encode({"type": "Clear"}))
        assert ask(peer, {"type": "Stats"})["type"] in ("Report", "Count")
        valkey.send(signal.SIGCONT)
        replies = [msgspec.msgpack.decode(peer.recv()) for _ in range(2)]
    assert [reply["num_hit_tokens"] for reply in replies if "num_hit_tokens" in reply] == [0]
    eventually(lambda: holds_nothing(sidecar))
    assert sidecar.stats()["chunks"] == 0


def test_a_lookup_that_stops_waiting_has_what_the_pool_has_and_the_fetch_goes_on(sidecar, valkey):
    with connect(sidecar) as peer:
        assert ask(peer, {"type": "Lookup", "keys": KEYS, "wait_ms": 10})["count"] == 1
    valkey.send(signal.SIGCONT)
    eventually(lambda: sidecar.stats()["chunks"] == 4)
    with sidecar.client() as client:
        assert verified(client, KEYS, KIB) == 4


@pytest.mark.parametrize("call", ["lookup", "remove"])
def test_a_client_takes_a_slow_tier_for_no_outage(sidecar, call):
    """It is strict, so it would raise if the sidecar waited for the tier until the timeout."""
    with sidecar.client(timeout=1.9) as client:
        assert getattr(client, call)(KEYS) == 1
        assert client.clear() == (call == "lookup")
