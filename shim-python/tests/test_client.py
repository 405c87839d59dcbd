import array
import ctypes
import itertools
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvsidecar
from rigs.chunks import KIB, MIB, chain, payload, store, turn_over, verified
from rigs.harness import ROOT, eventually


@pytest.mark.parametrize("size", [1, 63, 4096, 4097, 300_001, 9 * MIB + 7])
def test_what_one_client_puts_another_gets(sidecar, client, size):
    keys = chain("a", 5)
    assert store(client, keys, size) == 5
    with sidecar.client() as other:
        assert other.lookup(keys) == 5
        assert verified(other, keys, size) == 5


def test_only_the_leading_run_counts(client):
    keys = chain("a", 6)
    store(client, keys, KIB)
    assert client.remove([keys[3], bytes(32)]) == 1
    assert client.lookup(keys) == 3
    assert verified(client, keys, KIB) == 3
    assert store(client, keys, KIB) == 6


def test_a_chunk_that_is_there_is_not_copied_again(client):
    keys = chain("a", 4)
    store(client, keys[:3], KIB)
    assert client.put(keys, [bytes(KIB)] * 3 + [payload(keys[3], KIB)]) == 4
    assert verified(client, keys, KIB) == 4
    assert client.stats()["written_bytes"] == 4 * KIB


def test_a_key_given_twice_in_a_batch_is_stored_once(client):
    (key,) = chain("a", 1)
    assert store(client, [key, key, key], KIB) == 3
    assert client.stats()["used_bytes"] == 4 * KIB


def test_empty_batches_are_answered(client):
    assert (client.put([], []), client.lookup([]), client.get_into([], []), client.view([])) == (0, 0, 0, [])
    assert client.flush()


def test_pieces_are_gathered_and_scattered(client):
    keys, data = chain("a", 1), payload(b"x", 12 * MIB)
    client.put(keys, [[data[:5], [memoryview(data)[5:70_001], b""], (bytearray(data[70_001:]),)]])
    pieces = [bytearray(size) for size in (1, 4095, 9 * MIB + 3, 3 * MIB - 4099)]
    assert client.get_into(keys, [pieces]) == 1
    assert b"".join(pieces) == data


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data,
        lambda data: data.transpose(2, 0, 1),
        lambda data: data[:, 3:9],
        lambda data: data[::-1, ::2, 1],
        lambda data: np.broadcast_to(data[0], (3, 10, 12)),
    ],
)
def test_a_strided_array_is_stored_in_its_logical_order(client, make):
    source, keys = make(np.arange(8 * 10 * 12, dtype=np.float32).reshape(8, 10, 12)), chain("a", 1)
    client.put(keys, [source])
    flat, strided = bytearray(source.nbytes), np.zeros(source.shape, np.float32, order="F")
    assert client.get_into(keys * 2, [flat, strided]) == 2
    assert flat == source.tobytes()
    assert np.array_equal(strided, source)


def test_any_exporter_of_buffers_will_do(client):
    keys, out = chain("a", 1), (ctypes.c_int * 3)()
    client.put(keys, [array.array("i", [1, 2, 3])])
    assert client.get_into(keys, [out]) == 1
    assert list(out) == [1, 2, 3]


def test_a_chunk_in_parts_hits_once_it_has_them_all(client):
    keys = chain("a", 3)
    assert client.put(keys, [b"first"] * 3, part=0, parts=2) == 3
    assert client.lookup(keys) == 0
    assert client.put(keys[:2], [b"second"] * 2, part=1, parts=2) == 2
    assert client.lookup(keys) == 2
    for part, expected in enumerate([b"first", b"second"]):
        buffers = [bytearray(len(expected)) for _ in keys]
        assert client.get_into(keys, buffers, part=part) == 2
        assert buffers[:2] == [expected] * 2


def test_a_view_keeps_its_bytes_through_eviction_and_clear(client):
    keys = chain("a", 1)
    store(client, keys, MIB)
    view = memoryview(client.view(keys)[0])
    assert view.readonly
    client.clear()
    turn_over(client, "other", 128 * MIB)
    assert view == payload(keys[0], MIB)
    assert client.stats()["held_bytes"] == MIB
    del view
    eventually(lambda: client.stats()["held_bytes"] == 0)


def test_a_view_outlives_its_client(sidecar, client):
    keys = chain("a", 1)
    with sidecar.client() as reader:
        store(reader, keys, MIB)
        (span,) = reader.view(keys)
    turn_over(client, "other", 128 * MIB)
    assert bytes(span) == payload(keys[0], MIB)
    del span
    eventually(lambda: client.stats()["clients"] == 1)


def test_a_range_of_a_view_can_be_read_alone(client):
    keys, out = chain("a", 2), [bytearray(5000), bytearray(10)]
    store(client, keys, 20_000)
    spans = client.view(keys)
    client.read(spans, out, offset=15_000)
    assert out == [payload(keys[0], 20_000)[15_000:], payload(keys[1], 20_000)[15_000:15_010]]
    with pytest.raises(ValueError, match="would end at byte 20001"):
        client.read(spans, out, offset=15_001)


def test_reserved_memory_is_committed_without_a_copy_or_freed_when_dropped(client):
    keys = chain("a", 1)
    kept, dropped = client.reserve([5000, MIB])
    memoryview(kept)[:] = payload(keys[0], 5000)
    assert client.lookup(keys) == 0
    assert client.commit(keys, [kept]) == client.commit(keys, [kept]) == 1
    assert verified(client, keys, 5000) == 1
    del kept, dropped
    eventually(lambda: client.stats()["used_bytes"] == 8 * KIB and client.stats()["views"] == 0)


KEY = bytes(32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda client: client.lookup([b"short"]), ValueError, "32 bytes, not 5"),
        (lambda client: client.lookup(["a" * 32]), TypeError, "not str"),
        (lambda client: client.lookup(KEY), TypeError, "must be a list"),
        (lambda client: client.lookup([KEY] * 65_537), ValueError, "batch limit of 65536"),
        (lambda client: client.lookup([KEY], pin="x" * 1025), ValueError, "limit of 1024"),
        (lambda client: client.put([KEY], []), ValueError, "0 buffers for 1 chunks"),
        (lambda client: client.put([KEY], [b""]), ValueError, "buffer 0 is empty"),
        (lambda client: client.put([KEY], [7]), TypeError, "not 'int'"),
        (lambda client: client.put([KEY], [np.array([None])]), TypeError, "not pointers"),
        (lambda client: client.put([KEY], [b"x"], parent=b"x"), ValueError, "32 bytes, not 1"),
        (lambda client: client.put([KEY], [b"x"], part=2, parts=2), ValueError, "not one of 2 parts"),
        (lambda client: client.get_into([KEY], [b"x"]), TypeError, "read-only bytes"),
    ],
)
def test_misuse_raises_even_with_no_sidecar(tmp_path, call, error, message):
    with kvsidecar.Client(tmp_path / "absent") as client, pytest.raises(error, match=message):
        call(client)


def test_a_buffer_of_the_wrong_size_raises_before_anything_is_copied(sidecar):
    keys, buffers = chain("a", 2), [bytearray(100), bytearray(99)]
    with sidecar.client(strict=False) as client:
        store(client, keys, 100)
        with pytest.raises(ValueError, match="buffer 1 has 99 bytes, but its chunk has 100"):
            client.get_into(keys, buffers)
    assert buffers[0] == bytes(100)
    with pytest.raises(ValueError, match="closed"):
        client.lookup(keys)


def test_the_socket_is_a_path_a_url_or_the_environments(sidecar, client, monkeypatch):
    store(client, chain("a", 1), KIB)
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    monkeypatch.chdir(sidecar.directory)
    for socket in [None, f"ipc://{sidecar.socket}", "socket", sidecar.directory / "socket"]:
        with kvsidecar.Client(socket, strict=True, timeout=10) as other:
            assert verified(other, chain("a", 1), KIB) == 1
    with pytest.raises(ValueError, match="ipc://"):
        kvsidecar.Client("tcp://127.0.0.1:1")


def test_threads_share_a_client_while_the_pool_turns_over(client):
    def work(thread):
        hits = 0
        for turn in range(60):
            keys = chain(f"{thread % 4}/{turn % 20}", 8)
            store(client, keys, 200 * KIB)
            hits += verified(client, keys, 200 * KIB)
        return hits

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    eventually(lambda: client.stats()["held_bytes"] == 0)
    assert client.stats()["evictions"] > 0


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_large_copies_at_the_same_time_are_each_right_however_they_are_cut(sidecar, threads):
    def cut(data, generator):
        ends = sorted(generator.integers(0, len(data), generator.choice([0, 5, 3000])))
        return [memoryview(data)[start:end] for start, end in itertools.pairwise([0, *ends, len(data)])]

    def work(seed):
        generator, keys = np.random.default_rng(seed), chain(f"{seed}", 1)
        data = generator.bytes(int(generator.integers(2 * MIB, 8 * MIB)))
        target = bytearray(len(data))
        assert client.put(keys, [cut(data, generator)]) == 1
        assert client.get_into(keys, [cut(target, generator)]) == 1
        client.remove(keys)
        return target == data

    with sidecar.client(copy_threads=threads) as client, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(16)))


COPY_THREADS = """
import os, pathlib, signal, sys, time, kvsidecar

def copies_with_two_helpers():
    keys, data, target = [os.urandom(32)], os.urandom(4 << 20), bytearray(4 << 20)
    for _ in range(3):
        assert client.put(keys, [data]) == client.get_into(keys, [target]) == 1 and target == data
    while (names := [it.read_text() for it in tasks.glob("*/comm")]).count("kvsidecar-copy\\n") < 2:
        time.sleep(0.01)
    return names.count("kvsidecar-copy\\n") == 2

client = kvsidecar.Client(sys.argv[1], strict=True, timeout=10, copy_threads=3)
tasks = pathlib.Path("/proc/self/task")
assert copies_with_two_helpers()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(0 if copies_with_two_helpers() else 1)
assert os.wait()[1] == 0
"""


def test_copy_threads_are_reused_and_a_forked_child_starts_its_own(sidecar):
    subprocess.run([sys.executable, "-c", COPY_THREADS, sidecar.socket], check=True, timeout=30)


def test_other_threads_run_while_a_call_is_in_progress(sidecar, client):
    """The call can end only if another thread gets the GIL, and wakes the sidecar."""
    sidecar.send(signal.SIGSTOP)
    calling = threading.Event()
    waker = threading.Thread(target=lambda: calling.wait() and sidecar.send(signal.SIGCONT))
    interval = sys.getswitchinterval()
    waker.start()
    sys.setswitchinterval(60)
    try:
        keys = chain("a", 1)
        calling.set()
        assert client.put(keys, [b"data"]) == 1
    finally:
        sys.setswitchinterval(interval)
        waker.join()


def test_stats_are_what_the_command_prints(sidecar, client):
    store(client, chain("a", 3), 5000)
    stats = client.stats()
    assert stats == json.loads(sidecar.run("stats", "--json"))
    assert (stats["capacity_bytes"], stats["used_bytes"], stats["chunks"]) == (64 * MIB, 24 * KIB, 3)
    assert ["used_bytes", "24.0", "KiB"] in [line.split() for line in sidecar.run("stats").splitlines()]


def test_the_manuals_first_example_runs(sidecar, monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    names = {}
    exec((ROOT / "docs/python.md").read_text().split("```")[1].removeprefix("python"), names)
    assert names["buffers"] == [b"first", b"second"]


def test_the_package_imports_neither_torch_nor_numpy():
    code = "import sys, kvsidecar.keys, kvsidecar.layout; sys.exit(len({'torch', 'numpy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
