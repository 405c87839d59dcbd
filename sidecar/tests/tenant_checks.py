"""Chunks whose bytes say whose they are, and every way to read them."""

from kvsidecar import Group
from rigs.chunks import KIB, payload

SIZE = 8 * KIB


def contents(keys, tenant):
    return [payload(key + repr(tenant).encode(), SIZE) for key in keys]


def put(client, keys, tenant, **options):
    assert client.put(keys, contents(keys, tenant), tenant=tenant, **options) == len(keys)


def hits(client, keys, tenant):
    """How many leading chunks a tenant finds. Each kind of read must agree, and give that tenant's bytes."""
    count = client.lookup(keys, tenant=tenant)
    expected = contents(keys[:count], tenant)
    assert client.match(keys, [Group(keys, last=1)], tenant=tenant)[:2] == (count, count)
    got, submitted, viewed = ([bytearray(SIZE) for _ in keys] for _ in range(3))
    assert got[: client.get_into(keys, got, tenant=tenant)] == expected
    assert submitted[: client.submit_get(keys, submitted, tenant=tenant).wait()] == expected
    spans = client.view(keys, tenant=tenant)
    client.read(spans, viewed[: len(spans)])
    assert viewed[: len(spans)] == expected
    return count


def hits_of_each(client, keys):
    """Those of a, of b, and of no tenant. The others ask first."""
    return [hits(client, keys, tenant) for tenant in (None, "b", "a")][::-1]
