"""Tenants that give the same keys have objects of their own in each tier."""

import pytest

from kvsidecar import Client, Group
from rigs.chunks import fresh, of_tenant
from rigs.harness import PlainKeysClient, eventually
from rigs.tiered import holds_nothing, tier
from tenant_checks import hits, hits_of_each, put

both_writers = pytest.mark.parametrize("writer", [Client, PlainKeysClient], ids=["today", "release 0.1"])


@both_writers
def test_each_tenant_reads_its_own_bytes_from_a_tier(pod, writer):
    keys = fresh(8)
    with pod().client(writer) as client:
        put(client, keys, "a")
        assert client.flush()
    with pod().client() as client:
        assert hits_of_each(client, keys) == [8, 0, 0]
        put(client, keys[:4], "b")
        put(client, keys[:6], None)
        assert client.flush()
    sidecar = pod()
    with sidecar.client() as client:
        assert hits_of_each(client, keys) == [8, 4, 6]
    eventually(lambda: holds_nothing(sidecar))


@both_writers
def test_only_its_tenant_removes_an_object(pod, rig, writer):
    of_a, of_none = fresh(4), fresh(4)
    with pod().client(writer) as client:
        put(client, of_a, "a")
        put(client, of_none, None)
        assert client.flush()
    with pod().client() as client:
        client.remove(of_a + of_none, tenant="b")
        client.remove(of_a + of_none[3:])
        client.remove(of_a[2:] + of_none, tenant="a")
    with pod().client() as client:
        assert (hits(client, of_a, "a"), hits(client, of_none, None)) == (2, 3)
    assert not any(map(rig.read, of_a[2:] + of_tenant("a", of_a[2:])))


def test_states_under_their_plain_keys_are_matched_and_count_as_hits_in_the_tier(pod):
    keys, states = fresh(6), fresh(6)
    with pod().client(PlainKeysClient) as client:
        put(client, keys, "a")
        put(client, states[3:4], "a", anchors=keys[3:4])
        assert client.flush()
    for _ in range(2):
        with pod().client() as client:
            assert client.match(keys, [Group(states, last=1)], tenant="a").chunks == 4
            stats = client.stats()
            assert [source["hit_chunks"] for source in stats["traffic"][0]["sources"]] == [0, 4]
            assert stats["lookups"] == 1 and hits(client, states[3:4], "a") == 1 and client.flush()


def test_a_tenants_lookup_does_not_fetch_all_that_another_has_under_the_same_keys(pod):
    keys = fresh(4000)
    with pod().client() as client:
        put(client, keys, None)
        assert client.flush(300)
    sidecar = pod()
    with sidecar.client() as client:
        assert client.lookup(keys, tenant="a") == 0
    eventually(lambda: holds_nothing(sidecar))
    assert tier(sidecar)["read_chunks"] < len(keys) / 2
