"""Matches with groups, through the Python client."""

import pytest

from kvsidecar import Group, Match
from rigs.chunks import KIB, chain, store, turn_over, verified
from rigs.harness import eventually
from rigs.tiered import holds_nothing, start_with, tier

KEYS, STATES, WINDOW = (chain(name, 8) for name in ("kv", "states", "window"))
GROUPS = [Group(STATES, last=1), Group(WINDOW, last=3)]


def store_end(client, prefix):
    for group in GROUPS:
        start = group.needed(prefix).start
        assert store(client, group.keys[start:prefix], KIB, anchors=KEYS[start:prefix]) == prefix - start


def test_a_match_is_the_longest_prefix_whose_end_is_there_and_is_pinned_with_it(client):
    store(client, KEYS[:7], KIB)
    for prefix in (2, 6):
        store_end(client, prefix)
    assert client.match(KEYS, GROUPS, pin="request") == Match(chunks=6, leading=7, shorter=[2])
    assert client.stats()["misses"]["state_missing"] == 1
    turn_over(client, "others", 128 << 20)
    assert client.match(KEYS, GROUPS) == (6, 6, [])
    assert verified(client, WINDOW[3:6], KIB) == 3


def test_a_group_with_a_period_needs_only_the_chunks_of_the_last_one(client):
    store(client, KEYS, KIB)
    store(client, WINDOW[3:5], KIB, anchors=KEYS[3:5])
    assert client.match(KEYS, [Group(WINDOW, period=3)]) == (6, 8, [3, 4, 5])
    assert client.match(KEYS, [Group(WINDOW)]) == (0, 8, [])


def test_a_tier_gives_one_end_and_no_more_of_the_chain_than_goes_with_it(make_sidecar, tmp_path):
    url = f"file://{tmp_path}?size=64MiB"
    first = start_with(make_sidecar(), url)
    with first.client() as client:
        store(client, KEYS, KIB)
        for prefix in (2, 6):
            store_end(client, prefix)
        assert client.flush()
    first.stop()

    second = start_with(make_sidecar(), url)
    with second.client() as client:
        assert client.match(KEYS, GROUPS)[:2] == (6, 8)
        assert tier(second)["read_chunks"] == 6 + 1 + 3
        assert client.remove(KEYS[5:6]) == 1
        assert client.lookup(STATES[5:6]) == 0, "it has left the pool and the tier with its anchor"
        assert client.match(KEYS, GROUPS)[:2] == (2, 5)
    eventually(lambda: holds_nothing(second))


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([Group(STATES[:7])], "keys has 8 items but group 0 has 7"),
        ([Group(STATES, last=0)], "last must be at least 1"),
        ([Group(STATES, period=0)], "period must be at least 1"),
        ([Group(STATES)] * 65, "65 are past the limit of 64"),
    ],
)
def test_a_bad_group_is_refused_with_its_cause(client, groups, cause):
    with pytest.raises(ValueError, match=cause):
        client.match(KEYS, groups)


def test_anchors_must_be_one_for_each_key_and_come_without_a_parent(client):
    with pytest.raises(ValueError, match="one anchor for each of the 2 keys"):
        store(client, STATES[:2], KIB, anchors=[])
    with pytest.raises(ValueError, match="parent"):
        store(client, STATES[:1], KIB, anchors=KEYS[:1], parent=KEYS[0])


def test_each_of_several_chains_is_matched_and_pinned(client):
    own, older, absent = chain("own", 8), chain("older", 5), chain("absent", 12)
    store(client, own[:2], KIB)
    store(client, older, KIB)
    store(client, KEYS[:7], KIB)
    store_end(client, 6)
    chains = [(own, []), (older, []), (KEYS, GROUPS), (absent, []), ([], [])]
    expected = [(2, 2, [1]), (5, 5, [1, 2, 3, 4]), (6, 7, []), (0, 0, []), (0, 0, [])]
    assert client._match_any(chains, pin="request") == expected
    turn_over(client, "others", 128 << 20)
    assert [match.chunks for match in client._match_any(chains)] == [2, 5, 6, 0, 0]
    client.unpin("request")
    assert client.stats()["pinned_chunks"] == 0


def test_several_chains_count_as_one_lookup_and_a_peek_as_none(client):
    def counts():
        stats = client.stats()
        misses = {reason: count for reason, count in stats["misses"].items() if count}
        return stats["lookups"], stats["asked_chunks"], stats["hit_chunks"], misses, stats["pins"]

    own, older, absent = chain("own", 8), chain("older", 12), chain("absent", 8)
    store(client, older, KIB)
    assert client._match_any([(own, []), (older, [])], pin="request", peek=True)[1].chunks == 12
    assert counts() == (0, 0, 0, {}, 0)
    client._match_any([(own, []), (absent, []), (older, [])])
    assert counts() == (1, 8, 8, {}, 0)
    client._match_any([(own, []), (absent, []), (older[:3], [])])
    assert counts() == (2, 16, 11, {"never_seen": 1}, 0)


def test_an_absent_chain_teaches_eviction_nothing(sidecar, client):
    def requests():
        """Eviction's clock, which is a word of the control file's header."""
        return int.from_bytes(sidecar.control.read_bytes()[80:88], "little")

    before = requests()
    client._match_any([(chain(name, 8), []) for name in range(8)])
    assert requests() == before + 1


def test_with_no_sidecar_each_chain_has_matched_nothing(sidecar):
    sidecar.stop()
    with sidecar.client(strict=False, timeout=0.1) as client:
        assert client._match_any([(KEYS, GROUPS), (KEYS, [])]) == [(0, 0, [])] * 2
        assert not client._connection.is_connected()
        sidecar.start()
        eventually(client._connection.is_connected)


@pytest.mark.parametrize(("count", "cause"), [(0, "at least one"), (9, "9 are past the limit of 8")])
def test_too_few_or_too_many_chains_are_refused(client, count, cause):
    with pytest.raises(ValueError, match=cause):
        client._match_any([(KEYS, [])] * count)
