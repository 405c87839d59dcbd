"""What every tier must do, against its real server."""

import concurrent.futures
import functools
import signal
import uuid

import pytest

from kvsidecar import keys as derivation
from rigs import stores
from rigs.chunks import KIB, MIB, fresh, turn_over
from rigs.harness import eventually
from rigs.stores.contents import floats, store, verified
from rigs.tiered import REMOTES, holds_nothing, start_with, tier, with_options

SIZE = 100 * KIB + 7


@pytest.fixture(scope="module", params=["disk", *REMOTES])
def rig(request, coding, tmp_path_factory):
    """Each coding has a store of its own, since a clear fails where it meets objects that it cannot read."""
    with stores.make(request.param, tmp_path_factory.mktemp(request.param)) as rig:
        yield rig


@pytest.fixture
def pod(pod, coding):
    options, settings = coding
    return functools.partial(pod, options, **settings)


def stored(sidecar, keys, size=SIZE, **options):
    with sidecar.client(**options) as client:
        assert store(client, keys, size) == len(keys)
        assert client.flush(), sidecar.log()
    return keys


def test_what_one_sidecar_stores_another_serves(pod):
    first = pod()
    chains = {
        size: stored(first, fresh(count), size) for size, count in [(1, 3), (4 * KIB, 600), (9 * MIB + 1, 3)]
    }
    named = stored(first, fresh(5), model='org/a "modèl"\n')
    assert tier(first)["written_chunks"] == 611
    eventually(lambda: holds_nothing(first))

    second = pod()
    with second.client() as client:
        for size, keys in chains.items():
            assert client.lookup([*keys, *fresh(2)]) == len(keys), second.log()
            assert verified(client, keys, size) == len(keys)
        assert verified(client, named, SIZE) == 5, "a read needs no lookup first"
        assert client.lookup(fresh(3)) == 0
    assert {"name": 'org/a "modèl"\n', "chunks": 5} in second.stats()["models"]
    counts = tier(second)
    assert (counts["read_chunks"], counts["written_chunks"], counts["corrupt_chunks"]) == (611, 0, 0)
    eventually(lambda: holds_nothing(second))


def test_a_chunk_travels_with_all_its_parts_into_scattered_pages(pod):
    keys, sizes = fresh(3), [SIZE, 5, 64 * KIB]
    with pod().client() as client:
        for part, size in enumerate(sizes):
            count = 2 if part == 2 else 3
            assert store(client, keys[:count], size, part=part, parts=3) == count
        assert client.flush()

    with pod(size="2MiB").client() as client:
        spans = client.reserve([4 * KIB] * 512)
        del spans[::2]
        eventually(lambda: client.stats()["free_bytes"] == MIB)
        assert client.lookup(keys) == 2, "the last chunk lacks a rank"
        assert [verified(client, keys, size, part=part) for part, size in enumerate(sizes)] == [2, 2, 2]


def test_chunks_of_80_mib_come_back(pod):
    keys = stored(pod(size="256MiB", page_size="256KiB"), fresh(3), 80 * MIB)
    sidecar = pod(size="256MiB", page_size="256KiB")
    with sidecar.client() as client:
        assert verified(client, keys, 80 * MIB) == 3, sidecar.log()
        assert client.remove(keys) == 3
    assert tier(sidecar)["errors"] == 0


def test_many_askers_fetch_each_chunk_once(pod):
    keys = stored(pod(), fresh(32), MIB)
    sidecar = pod()
    with sidecar.client() as client, concurrent.futures.ThreadPoolExecutor(8) as threads:
        lengths = [32, 32, 8, 32, 20, 32, 1, 32]
        assert list(threads.map(lambda length: verified(client, keys[:length], MIB), lengths)) == lengths
    assert tier(sidecar)["read_chunks"] == 32


def test_what_the_pool_evicted_comes_back_and_a_long_chain_keeps_its_head(pod):
    keys = stored(pod(), fresh(24), MIB)
    with pod(size="16MiB").client() as client:
        assert verified(client, keys, MIB) == 16
        eventually(lambda: client.stats()["views"] == 0)
        everything = client.reserve([16 * MIB])
        assert (len(everything), client.lookup(keys)) == (1, 0), "there is no room to fetch into"
        del everything
        eventually(lambda: client.stats()["reservations"] == 0)
        turn_over(client, uuid.uuid4(), 4 * MIB)
        assert client.flush()
        assert verified(client, keys[:12], MIB) == 12


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_damaged_object_is_a_miss_and_is_counted_and_removed(pod, rig, coding):
    damages = {
        "cut in its payload": lambda data, other: data[: -8 * KIB],
        "cut in its header": lambda data, other: data[:100],
        "too long": lambda data, other: data + bytes(8 * KIB),
        "longer than its chunk": lambda data, other: data + bytes(SIZE),
        "a bit of its payload": lambda data, other: flip(data, 50 * KIB),
        "a bit of its header": lambda data, other: flip(data, 17),
        "under another's name": lambda data, other: other,
    }
    sidecar = pod()
    chains = {name: stored(sidecar, fresh(3)) for name in damages}
    for name, keys in chains.items():
        assert (floats(keys[1], SIZE) in rig.read(keys[1])) == (coding[0]["compress"] == "off")
        rig.write(keys[1], damages[name](rig.read(keys[1]), rig.read(keys[2])))

    sidecar = pod()
    with sidecar.client() as client:
        for count, (name, keys) in enumerate(chains.items(), 1):
            assert verified(client, keys, SIZE) == 1, name
            assert tier(sidecar)["corrupt_chunks"] == count, name
            eventually(lambda key=keys[1]: rig.read(key) is None)
    eventually(lambda: holds_nothing(sidecar))


def test_a_clear_hides_older_objects_at_once_and_after_a_restart(pod):
    sidecar = pod()
    ours, theirs = stored(sidecar, fresh(3), model="ours"), stored(sidecar, fresh(3), model="theirs")
    sidecar = pod()
    # The command fails for a name that the sidecar has never met.
    with sidecar.client(model="ours") as client:
        assert client.lookup(fresh(1)) == 0
    sidecar.run("clear", "--model", "ours", "--local")
    with sidecar.client() as client:
        assert (client.lookup(ours), client.lookup(theirs)) == (0, 3)
        sidecar.run("clear", "--local")
        sidecar.stop()
        start_with(sidecar, sidecar.settings["tier"])
        assert (client.lookup(ours), client.lookup(theirs)) == (0, 0)
        stored(sidecar, ours, model="ours")
        everything = client.reserve([64 * MIB])
        assert (len(everything), client.stats()["chunks"]) == (1, 0)
        del everything
        eventually(lambda: client.stats()["reservations"] == 0)
        assert verified(client, ours, SIZE) == 3, "what is put after a clear replaces the older object"


def test_another_salt_is_a_miss_in_another_pod(pod):
    root = derivation.Identity(str(uuid.uuid4()), "1", "float16", None, chunk_tokens=4).root()
    a, b = (derivation.chain(derivation.derive(root, salt), range(8), 4) for salt in "ab")
    stored(pod(), a)
    with pod().client() as client:
        assert (client.lookup(b), client.lookup(a)) == (0, 2)


def test_a_tier_that_is_added_to_a_full_pool_gets_what_is_used(pod):
    sidecar, (looked_up, read, put_again, unused) = pod(), (fresh(4) for _ in range(4))
    url = sidecar.settings["tier"]
    sidecar.restart(tier="")
    for keys in looked_up, read, put_again, unused:
        stored(sidecar, keys)
    sidecar.stop()
    with start_with(sidecar, url).client() as client:
        assert client.lookup(looked_up) == verified(client, read, SIZE) == store(client, put_again, SIZE) == 4
        assert client.flush() and tier(sidecar)["written_chunks"] == 12
    with pod().client() as client:
        assert [verified(client, keys, SIZE) for keys in (looked_up, read, put_again, unused)] == [4, 4, 4, 0]


def test_remove_reaches_the_tier(pod, rig):
    sidecar = pod()
    keys = stored(sidecar, fresh(3))
    with sidecar.client() as client:
        assert client.remove(keys[1:]) == 2
        eventually(lambda: rig.read(keys[1]) is None and rig.read(keys[2]) is None)
        assert client.lookup(keys) == 1


def test_a_read_only_tier_hits_and_is_never_changed(pod, rig, coding, make_sidecar):
    writer = pod()
    keys, new = stored(writer, fresh(3)), fresh(2)
    rig.write(keys[2], b"damaged")
    assert writer.stop(signal.SIGTERM) == 0
    sidecar = start_with(make_sidecar(**coding[1]), with_options(rig.url(), mode="read"))
    with sidecar.client() as client:
        assert verified(client, keys, SIZE) == 2
        stored(sidecar, new)
        assert client.remove(keys) == client.clear() == 2
    assert sidecar.stop(signal.SIGTERM) == 0
    assert [bool(rig.read(key)) for key in keys + new] == [True, True, True, False, False]


def test_sigterm_drains_the_queue(pod):
    keys = fresh(48)
    with pod().client() as client:
        assert store(client, keys, MIB) == 48
    with pod().client() as client:
        assert verified(client, keys, MIB) == 48
