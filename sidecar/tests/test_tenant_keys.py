"""Tenants that give the same keys have chunks of their own.

A `PlainKeysClient` stores a tenant's chunks as release 0.1 did.
"""

import pytest

from kvsidecar import Group
from rigs.chunks import chain, of_tenant
from rigs.harness import PlainKeysClient
from tenant_checks import SIZE, contents, hits, hits_of_each, put
from wire import ask, connect

KEYS, STATES = chain("kv", 8), chain("states", 8)


@pytest.fixture(params=["today", "release 0.1"])
def writer(request, sidecar, client):
    with sidecar.client(PlainKeysClient) as plain:
        yield client if request.param == "today" else plain


def test_only_its_tenant_reads_or_removes_a_chunk(writer, client):
    put(writer, KEYS, "a")
    assert (client.remove(KEYS), client.remove(KEYS, tenant="b")) == (0, 0)
    assert hits_of_each(client, KEYS) == [8, 0, 0]
    assert client.remove(KEYS[5:], tenant="a") == 3
    assert hits_of_each(client, KEYS) == [5, 0, 0]


def test_each_tenant_stores_its_own_bytes_under_the_same_keys(sidecar, writer, client):
    put(writer, KEYS, "a")
    put(client, KEYS[:6], None)
    put(client, KEYS[:4], "b")
    assert hits_of_each(client, KEYS) == [8, 4, 6]
    sidecar.restart()
    assert hits_of_each(client, KEYS) == [8, 4, 6]
    assert client.stats()["chunks"] == 18 and "damaged" not in sidecar.log()


def test_a_tenant_finds_nothing_of_what_names_no_tenant(client):
    put(client, KEYS, None)
    assert client.remove(KEYS, tenant="a") == 0
    assert hits_of_each(client, KEYS) == [0, 0, 8]


def test_a_client_with_no_shim_finds_nothing_of_a_tenants(sidecar, writer):
    put(writer, KEYS, "a")
    with connect(sidecar) as peer:
        request = {"type": "LookupRequestMsg", "lookup_id": "r", "hashes": KEYS, "offsets": [1] * 8}
        assert ask(peer, request)["num_hit_tokens"] == 0
        assert ask(peer, {"type": "Lookup", "keys": KEYS, "tenant": "a"})["count"] == 8


def test_a_tenant_extends_its_chain_and_stores_nothing_twice(writer, client):
    put(writer, KEYS[:4], "a")
    put(client, KEYS[4:6], "a", parent=KEYS[3])
    put(client, KEYS, "a")
    assert (hits(client, KEYS, "a"), client.stats()["chunks"]) == (8, 8)


def test_parts_and_states_stay_with_their_tenant(sidecar, writer, client):
    for part in range(2):
        put(writer, KEYS, "a", part=part, parts=2)
    put(writer, STATES[5:6], "a", anchors=KEYS[5:6])
    for _ in range(2):
        matches = [client.match(KEYS, [Group(STATES, last=1)], tenant=tenant) for tenant in (None, "b", "a")]
        assert matches == [(0, 0, []), (0, 0, []), (6, 8, [])]
        sidecar.restart()
    assert client.remove(KEYS[5:6], tenant="a") == 1 and client.lookup(STATES[5:6], tenant="a") == 0


@pytest.mark.parametrize("other", ["b", None])
def test_a_tenant_at_its_quota_still_stores_when_another_extends_the_same_keys(
    sidecar, writer, client, other
):
    sidecar.restart(quota=f"a={4 * SIZE}B")
    put(writer, KEYS[:4], "a")
    put(client, KEYS[4:], other, parent=KEYS[3])
    put(client, STATES[:4], "a")
    assert hits(client, STATES, "a") == 4


def test_committed_spans_belong_to_the_tenant_that_reserved_them(client):
    put(client, KEYS[:1], None)
    spans = client.reserve([SIZE] * 2, tenant="a")
    for span, content in zip(spans, contents(KEYS, "a"), strict=False):
        memoryview(span)[:] = content
    with pytest.raises(ValueError, match="for the same tenant"):
        client.commit(KEYS[:2], [spans[0], *client.reserve([SIZE], tenant="b")])
    assert client.commit(KEYS[:2], spans) == 2
    assert hits_of_each(client, KEYS) == [2, 0, 1]


def test_keys_that_name_their_tenant_are_used_as_given_even_after_a_restart(sidecar):
    with sidecar.client(PlainKeysClient) as client:
        _, position = client._connection.departures(None)
        put(client, KEYS, "a")
        assert client.remove(KEYS[7:]) == 1
        assert client._connection.departures(position)[0] == KEYS[7]
        sidecar.restart()
        buffers = [bytearray(SIZE) for _ in KEYS]
        assert buffers[: client.get_into(KEYS, buffers)] == contents(KEYS[:7], "a")
        assert (client.lookup(KEYS, tenant="b"), client.lookup(of_tenant("a", KEYS))) == (7, 0)
        assert {row["name"]: row["chunks"] for row in client.stats()["tenants"]}["a"] == 7
