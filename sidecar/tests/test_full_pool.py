import pytest

from rigs.chunks import KIB, MIB, chain, store, turn_over, verified
from rigs.harness import eventually
from wire import ask, connect


def test_a_pinned_hit_outlasts_heavy_writes(sidecar, client):
    pinned, unpinned = chain("pinned", 8), chain("unpinned", 8)
    for keys in (pinned, unpinned):
        store(client, keys, MIB)
    assert client.lookup(pinned, pin="request") == 8
    with sidecar.client() as writer:
        turn_over(writer, "writes", 200 * MIB)
    assert (verified(client, pinned, MIB), verified(client, unpinned, MIB)) == (8, 0)
    client.unpin("request")
    turn_over(client, "more", 64 * MIB)
    assert client.lookup(pinned) == 0


def test_a_pin_that_is_never_released_expires(make_sidecar):
    with make_sidecar(pin_ttl="100ms").start().client() as client:
        store(client, chain("a", 1), KIB)
        assert client.lookup(chain("a", 1), pin="forgotten") == 1
        eventually(lambda: client.stats()["pins"] == 0)


def test_with_everything_pinned_a_put_stores_less_and_returns(client):
    keys = chain("pinned", 62)
    store(client, keys, MIB)
    client.lookup(keys, pin="all")
    assert store(client, chain("new", 5), MIB) == 2
    assert verified(client, chain("new", 5), MIB) == 2
    assert verified(client, keys, MIB) == 62
    assert client.stats()["refused_chunks"] == 3


def test_a_chunk_larger_than_the_pool_is_not_stored_and_evicts_nothing(client):
    small, (first, huge) = chain("small", 10), chain("huge", 2)
    store(client, small, MIB)
    assert client.put([first, huge], [b"x", bytes(64 * MIB + 1)]) == 1
    assert client.reserve([65 * MIB]) == []
    assert (verified(client, small, MIB), client.stats()["evictions"]) == (10, 0)


def test_a_chunk_that_cannot_fit_beside_a_viewed_chain_evicts_nothing(client):
    viewed, others = chain("viewed", 32), chain("others", 28)
    store(client, viewed, MIB)
    store(client, others, MIB)
    views = client.view(viewed[-1:])
    assert (len(views), store(client, chain("large", 1), 40 * MIB)) == (1, 0)
    assert (verified(client, others, MIB), client.stats()["evictions"]) == (28, 0)


@pytest.mark.parametrize("size", [1024 * MIB + 1, 2**64 - 1])
def test_a_span_past_the_limit_is_refused_with_the_reason(sidecar, client, size):
    with pytest.raises(ValueError, match="past the limit of 1073741824 for one contiguous span"):
        client.reserve([KIB, size])
    with connect(sidecar) as peer:
        request = {"type": "Reserve", "client": 1, "first_hold": 0, "sizes": [size], "contiguous": True}
        assert ask(peer, request)["code"] == "limit"


def test_large_chunks_are_stored_in_a_pool_full_of_small_ones(client):
    small = chain("small", 16_384)
    for start in range(0, len(small), 2):
        store(client, small[start : start + 2], 4 * KIB)
    assert client.stats()["free_bytes"] == 0
    for start in range(0, len(small), 4):
        client.lookup(small[start : start + 2])

    large = chain("large", 3)
    assert store(client, large, 10 * MIB) == verified(client, large, 10 * MIB) == 3
    assert not client.view(large)[0].contiguous
    assert client.stats()["chunks"] == 3 + 34 * 256, "no more was evicted than had to be"


@pytest.mark.parametrize("batch", [100, 7, 1])
def test_a_chain_longer_than_the_pool_keeps_its_head(client, batch):
    keys = chain("long", 100)
    turn_over(client, "older", 64 * MIB)
    for start in range(0, 100, batch):
        store(client, keys[start : start + batch], MIB, parent=keys[start - 1] if start else None)
    assert verified(client, keys, MIB) == 64
    assert store(client, keys, MIB) == 64


def test_a_prompt_longer_than_the_pool_keeps_its_head_from_eight_ranks_too(client):
    keys = chain("long", 40)
    for rank in range(8):
        assert store(client, keys, 256 * KIB, part=rank, parts=8) == 32
    assert client.lookup(keys) == verified(client, keys, 256 * KIB, part=7) == 32


@pytest.mark.parametrize(("eviction", "least", "most"), [("learned", 200, 256), ("lru", 0, 0)])
def test_a_loop_longer_than_the_pool_is_hit_only_by_the_learned_policy_even_after_a_kill(
    make_sidecar, eviction, least, most
):
    sidecar = make_sidecar(size="1MiB", page_size="4KiB", eviction=eviction).start()

    def loop():
        hits = 0
        with sidecar.client() as client:
            for keys in (chain(document, 8) for document in range(50)):
                hits += client.lookup(keys)
                store(client, keys, KIB)
        return hits

    for _ in range(4):
        loop()
    sidecar.restart()
    assert least <= loop() <= most
