import os
import signal
import struct
import subprocess

import pytest

from rigs import stores
from rigs.chunks import KIB, MIB, chain, store, turn_over, verified
from rigs.harness import eventually
from rigs.tiered import start_with, tier


@pytest.fixture
def disk(tmp_path):
    with stores.make("disk", tmp_path / "a dïr") as disk:
        yield disk


def used(disk):
    return sum(path.stat().st_size for path in disk.files())


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_a_file_of_format_1_is_read(disk, make_sidecar):
    """It is built from docs/internals/formats.md. If this fails, users' files no longer open."""
    key, parts = bytes(range(32)), [b"rank 0", b"rank 1" * 1000]
    header = b"KVSIDECO" + struct.pack("<IIQII32s480s", 1, crc32c(b"".join(parts)), 1, 2, 1, key, b"m")
    header = (header + struct.pack("<QQ", *map(len, parts))).ljust(4092, b"\0")
    path = disk.directory / "1/00" / f"{key.hex()}.kv"
    path.parent.mkdir(parents=True)
    padded = parts[0].ljust(4096, b"\0") + parts[1].ljust(8192, b"\0")
    path.write_bytes(header + struct.pack("<I", crc32c(header)) + padded)
    with start_with(make_sidecar(), disk.url()).client() as client:
        assert [bytes(client.view([key], part=part)[0]) for part in range(2)] == parts
        assert client.stats()["models"][0]["name"] == "m"


def test_a_chunk_of_more_parts_than_a_header_holds_is_dropped(disk, make_sidecar):
    with start_with(make_sidecar(page_size="4KiB"), disk.url()).client() as client:
        for parts, is_written in [(440, True), (441, False)]:
            for part in range(parts):
                store(client, chain(parts, 1), 1, part=part, parts=parts)
            assert client.flush() == is_written
    assert len(disk.files()) == 1


def test_files_are_found_after_a_crash_and_only_drafts_are_swept(disk, make_sidecar):
    first, keys = start_with(make_sidecar(), disk.url()), chain("a", 8)
    with first.client() as client:
        store(client, keys, MIB)
        assert client.flush()
    first.stop()
    draft, stranger = disk.path(keys[0]).with_suffix(".7.draft"), disk.path(keys[0]).with_name("notes.kv")
    draft.write_bytes(b"half")
    stranger.write_bytes(b"not ours")

    second = start_with(make_sidecar(), disk.url())
    with second.client() as client:
        assert verified(client, keys, MIB) == 8
        client.clear()
    eventually(lambda: disk.files() == [stranger])


def test_the_cap_holds_and_keeps_the_head_that_new_chunks_depend_on(disk, make_sidecar):
    first, prompt = start_with(make_sidecar(), disk.url("16MiB")), chain("prompt", 2)
    with first.client() as client:
        for turn in range(30):
            store(client, prompt + chain(turn, 2), MIB)
            assert client.flush()
            assert used(disk) <= 16 * MIB
    assert tier(first)["written_chunks"] == 62
    first.stop()

    second = start_with(make_sidecar(), disk.url("5MiB"))
    assert used(disk) <= 5 * MIB
    with second.client() as client:
        assert verified(client, prompt + chain(29, 2), MIB) == 4
        assert client.lookup(prompt + chain(0, 2)) == 2


def test_a_chain_longer_than_the_cap_keeps_its_head(disk, make_sidecar):
    first, keys = start_with(make_sidecar(), disk.url("8MiB")), chain("long", 1200)
    with first.client() as client:
        for end in (400, 800, 1200):
            store(client, keys[:end], 12 * KIB)
            assert client.flush()
    first.stop()
    with start_with(make_sidecar(), disk.url("8MiB")).client() as client:
        assert 256 <= verified(client, keys, 12 * KIB) <= 512


def test_a_head_that_the_tier_lost_is_written_again_with_its_next_child(disk, make_sidecar):
    first, keys = start_with(make_sidecar(), disk.url("8MiB")), chain("a", 4)
    with first.client() as client:
        store(client, keys[:3], MIB)
        assert client.flush()
        turn_over(client, "other", 16 * MIB)
        assert client.flush() and disk.read(keys[0]) is None
        store(client, keys, MIB)
        eventually(lambda: all(disk.path(key).exists() for key in keys))


def test_a_second_sidecar_waits_for_the_directory_and_writes_what_it_owed_before_a_crash(disk, make_sidecar):
    first, keys = start_with(make_sidecar(), disk.url()), chain("a", 8)
    second = make_sidecar(tier=disk.url()).start()
    eventually(lambda: "another sidecar" in (tier(second)["last_error"] or ""))
    with second.client() as client:
        assert store(client, keys, MIB) == verified(client, keys, MIB) == 8
        assert not client.flush(0.05)
        second.restart()
        assert tier(second)["queued_chunks"] == 8
        first.stop()
        assert client.flush()
    assert len(disk.files()) == 8


def test_the_drain_ends_with_its_grace_or_a_second_signal(disk, make_sidecar):
    start_with(make_sidecar(), disk.url())
    second = make_sidecar(tier=disk.url(), drain="100ms").start()
    with second.client() as client:
        store(client, chain("a", 1), MIB)
        assert second.stop(signal.SIGTERM) == 0
        assert "have not reached their tiers" in second.log()
        second.start(drain="1h").send(signal.SIGTERM)
        eventually(lambda: second.log().count("finishing the queued writes") == 2)
        assert verified(client, chain("a", 1), MIB) == 1
        assert second.stop(signal.SIGTERM) == 0


def test_a_chunk_over_the_cap_is_dropped_and_flush_says_so_once(disk, make_sidecar):
    sidecar = start_with(make_sidecar(), disk.url("1MiB"))
    with sidecar.client() as client:
        assert store(client, chain("large", 1), 2 * MIB) == 1
        assert not client.flush()
        assert store(client, chain("small", 1), KIB) == 1
        assert client.flush()
    assert (tier(sidecar)["dropped_chunks"], tier(sidecar)["up"]) == (1, True)
    assert "larger than its size cap" in tier(sidecar)["last_error"]


def test_a_stack_reads_each_chunk_from_the_first_tier_that_has_it_intact(disk, tmp_path, make_sidecar):
    keys = chain("a", 8)
    with stores.make("disk", tmp_path / "slow") as slow:
        first = start_with(make_sidecar(), disk.url(), slow.url())
        with first.client() as client:
            store(client, keys, MIB)
            assert client.flush()
        first.stop()
        original = disk.read(keys[7])
        disk.path(keys[7]).unlink()
        slow.path(keys[1]).unlink()
        disk.write(keys[6], disk.read(keys[6])[:-1] + b"?")

        second = start_with(make_sidecar(), disk.url(), slow.url())
        with second.client() as client:
            assert verified(client, keys, MIB) == 8
            assert client.flush()
        assert (tier(second, 0)["corrupt_chunks"], tier(second, 1)["written_chunks"]) == (1, 0)
        assert all(disk.read(key) for key in keys), "the faster tier gets what it lacked"
        assert disk.read(keys[7])[4096:] == original[4096:] and disk.read(keys[7]) == slow.read(keys[7])


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///cache", "size cap"),
        ("file://cache/kv?size=1GiB", "three slashes"),
        ("file:///cache?sise=1GiB", 'nearest valid one is "size"'),
        ("file:///cache?size=much", "a size is"),
        ("/cache", "not a URL"),
        ("ftp://127.0.0.1", "the schemes are"),
        ("file:///a?size=1Gi, file:///a?size=2Gi", "twice"),
        ("valkey://user:12/hunter2@127.0.0.1:1", "%2F"),
        ("valkey://:hunter2#@127.0.0.1:1", "%23"),
    ],
)
def test_a_bad_url_is_refused_before_a_pool_is_made(make_sidecar, url, cause):
    sidecar = make_sidecar(tier=url)
    result = subprocess.run(sidecar.command(), capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and cause in result.stderr and "hunter2" not in result.stderr
    assert not sidecar.pool.exists()


def test_tiers_come_from_repeated_flags_a_variable_or_a_list_in_the_file(tmp_path, make_sidecar):
    urls = [f"file://{tmp_path}/{name}?size=1 GiB" for name in ("a b", "c")]
    (tmp_path / "config.toml").write_text(f"tier = {urls!r}")
    for prefix, flags in [
        ((), [f"--tier={url}" for url in urls]),
        (("env", f"KVSIDECAR_TIER={','.join(urls)}"), []),
        ((), [f"--config={tmp_path}/config.toml"]),
    ]:
        sidecar = make_sidecar()
        sidecar.process = subprocess.Popen([*prefix, *sidecar.command(), *flags])
        eventually(sidecar.is_listening)
        assert [os.path.basename(tier["name"]) for tier in sidecar.stats()["tiers"]] == ["a%20b", "c"]
