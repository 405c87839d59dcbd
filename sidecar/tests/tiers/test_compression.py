"""What `?compress=` stores, and where the default compresses. The conformance suite has the rest."""

import pytest

from remotes import assert_refused
from rigs import chunks, stores
from rigs.chunks import KIB, MIB, fresh
from rigs.stores.contents import floats, real_kv, store, verified
from rigs.tiered import link_to, start_with, tier, with_options

ON, OFF = {"compress": "on"}, {"compress": "off"}


@pytest.fixture(scope="module")
def kv():
    return real_kv(prompts=1, chunk_tokens=128)


# `scripts/test` selects the tests that need no engine by the word "disk".
@pytest.mark.parametrize("kind", ["valkey", "s3", pytest.param("disk", id="file")])
def test_real_kv_is_at_least_1_4_times_smaller_in_the_store(kv, make_sidecar, tmp_path, kind):
    keys, buffers = fresh(len(kv)), [bytearray(len(chunk)) for chunk in kv]
    with stores.make(kind, tmp_path) as rig:
        writer = start_with(make_sidecar(), with_options(rig.url(), **ON))
        with writer.client() as client:
            assert client.put(keys, kv) == len(kv) and client.flush()
        writer.stop()
        assert sum(len(rig.read(key)) for key in keys) <= sum(map(len, kv)) / 1.4
        with start_with(make_sidecar(), rig.url()).client() as client:
            assert client.get_into(keys, buffers) == len(kv) and buffers == kv


def test_one_chain_may_have_objects_of_both_formats_and_what_does_not_pack_stays_as_it_is(pod, rig):
    keys, noise = fresh(6), fresh(1)
    for options, own in [(OFF, keys[::2]), (ON, keys[1::2])]:
        with pod(options).client() as client:
            assert store(client, own, 300 * KIB) == 3 and chunks.store(client, noise, MIB) == 1
            assert client.flush()
    assert [floats(key, 300 * KIB) in rig.read(key) for key in keys] == [True, False] * 3
    assert all(len(rig.read(key)) < 220 * KIB for key in keys[1::2])
    assert rig.read(noise[0])[4096:] == chunks.payload(noise[0], MIB)
    with pod(OFF).client() as client:
        assert verified(client, keys, 300 * KIB) == 6


def test_by_default_writes_are_compressed_once_the_first_has_shown_that_the_link_is_slow(
    valkey, make_sidecar
):
    link, url = link_to(valkey, bandwidth=30e6)
    keys = fresh(6)
    with link:
        sidecar = start_with(make_sidecar(), url)
        with sidecar.client() as client:
            assert chunks.store(client, fresh(1), 2 * MIB) == 1 and client.flush()
            assert link.bytes_down < MIB, "what does not pack is not read back"
            assert store(client, keys, 2 * MIB) == 6 and client.flush()
        assert tier(sidecar)["compressing"]
    assert sorted(len(valkey.read(key)) < 1.5 * MIB for key in keys) == [False] + [True] * 5


def test_chunks_that_are_larger_than_the_staging_memory_take_turns(pod):
    keys = fresh(8)
    with pod(ON | {"staging": "1MiB"}).client() as client:
        assert store(client, keys, 3 * MIB) == 8 and client.flush()
    with pod().client() as client:
        assert verified(client, keys, 3 * MIB) == 8


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("compress=zstd", "it is on, off or auto"),
        ("compres=on", 'the nearest valid one is "compress"'),
        ("staging=256", "from 1MiB"),
    ],
)
def test_a_bad_option_is_refused(make_sidecar, option, reason):
    assert_refused(make_sidecar, f"valkey://127.0.0.1:1?{option}", reason)
