"""How many round trips in series a lookup makes to a real Valkey that is far away."""

import concurrent.futures

import pytest

from kvsidecar import Group
from rigs.chunks import KIB, fresh, of_tenant, store, verified
from rigs.harness import PlainKeysClient, Sidecar
from rigs.tiered import link_to, start_with

SIZE = 4 * KIB


@pytest.fixture
def writer(valkey):
    with (
        start_with(Sidecar(page_size=SIZE), valkey.url()) as sidecar,
        sidecar.client(PlainKeysClient) as client,
    ):
        yield client


@pytest.fixture
def far(valkey, writer, make_sidecar):
    """A link, and a client whose sidecar has opened its connections over it and knows the chunks' size."""
    link, url = link_to(valkey, round_trip=0.12)
    with link, start_with(make_sidecar(page_size=SIZE), url).client() as client:
        first = fresh(1)
        assert store(writer, first, SIZE) == 1 and writer.flush()
        assert client.lookup(first) == 1
        # A new connection costs a round trip, and the sidecar's own checks of the tier use some too.
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(client._match_any, [[(fresh(1), []) for _ in range(8)] for _ in range(8)]))
        yield link, client


def match(far, chains, **options):
    """The chunks that each chain has matched, and the round trips."""
    link, client = far
    link.count_round_trips(key.hex().encode() for keys, _ in chains for key in keys)
    return [match.chunks for match in client._match_any(chains, **options)], link.round_trips


def fewest(attempt):
    """The result of a few attempts that took the fewest round trips. All must have the same hits.

    A connection that is new, or has been idle for a second, delays its request past another's reply.
    """
    results = [attempt() for _ in range(4)]
    assert all(hits == results[0][0] for hits, _ in results)
    return min(results)


def stored(writer, count, **options):
    keys = fresh(count)
    assert store(writer, keys, SIZE, **options) == count and writer.flush()
    return keys


def test_further_chains_add_no_round_trip_to_a_miss_or_to_a_hit(writer, far):
    def hit_under_older_keys():
        older = stored(writer, 40)
        result = match(far, [(fresh(40), []), (older, []), (stored(writer, 10), [])])
        assert verified(far[1], older, SIZE) == 40
        return result

    assert fewest(lambda: match(far, [(fresh(40), [])])) == ([0], 1)
    assert fewest(lambda: match(far, [(fresh(40), []) for _ in range(7)])) == ([0] * 7, 1)
    assert fewest(lambda: match(far, [(stored(writer, 40), [])])) == ([40], 2)
    assert fewest(hit_under_older_keys) == ([0, 40, 10], 2)


def test_chains_with_groups_are_searched_side_by_side(writer, far):
    def hybrid(is_stored):
        keys, states = fresh(6), fresh(6)
        if is_stored:
            assert store(writer, keys, SIZE) == 6
            assert store(writer, states[3:4], SIZE, anchors=keys[3:4]) == 1 and writer.flush()
        return keys, [Group(states, last=1)]

    # The first teaches the sidecar the size of a state.
    assert match(far, [hybrid(True)])[0] == [4]
    assert fewest(lambda: match(far, [hybrid(True)])) == ([4], 3)
    assert fewest(lambda: match(far, [hybrid(False), hybrid(True), hybrid(True)])) == ([0, 4, 4], 3)


def test_no_tier_is_asked_if_the_pool_has_all_of_the_first_chain(far):
    own = fresh(8)
    assert store(far[1], own, SIZE) == 8 and far[1].flush()
    assert match(far, [(own, []), (fresh(8), []), (fresh(3), [])]) == ([8, 0, 0], 0)


def test_a_tenants_chunks_under_their_plain_keys_cost_no_further_round_trip(writer, far):
    link, client = far

    def look_up(keys):
        link.count_round_trips(key.hex().encode() for key in keys + of_tenant("a", keys))
        hits = client.lookup(keys, tenant="a")
        return hits, link.round_trips

    def look_up_twice():
        keys = stored(writer, 8, tenant="a")
        first = look_up(keys)
        assert client.flush() and look_up(keys) == (8, 0)
        return first

    assert fewest(lambda: look_up(fresh(8))) == (0, 1)
    assert fewest(look_up_twice) == (8, 1)
