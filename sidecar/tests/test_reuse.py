"""Reuse statistics, the recorded files, and the live curve."""

import json
import signal
import subprocess
import time

from observed import AWKWARD, recorded
from rigs.chunks import KIB, chain, store
from rigs.harness import BINARY


def counts(sidecar):
    reuse = recorded(sidecar)["reuse"]
    return reuse["total_chunks"], reuse["unique_chunks"], reuse["duplicate_chunks"]


def lines(directory):
    paths = sorted(directory.glob("lookups-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def test_counting_can_be_started_stopped_and_reset(make_sidecar):
    sidecar = make_sidecar(reuse="off").start()
    with sidecar.client() as client:
        client.lookup(chain("a", 5))
        assert "true" in sidecar.run("reuse", "start")
        client.lookup(chain("a", 3))
        client.lookup(chain("a", 5))
        sidecar.run("reuse", "stop")
        client.lookup(chain("b", 5))
        assert counts(sidecar) == (8, 5, 3)
        assert sidecar.stats()["reuse"]["reuse_rate"] == 3 / 8
        sidecar.run("reuse", "start")
        client.lookup(chain("a", 4))
        sidecar.run("reuse", "reset")
        client.lookup(chain("a", 2))
        assert counts(sidecar) == (2, 2, 0)


def test_a_lookup_that_is_repeated_under_its_pin_counts_once(sidecar, client):
    for length in (3, 3, 4):
        client.lookup(chain("a", length), pin="request")
    assert counts(sidecar) == (3, 3, 0)
    client.lookup(chain("b", 4), pin="request")
    assert counts(sidecar) == (7, 7, 0)
    client.unpin("request")
    client.lookup(chain("b", 4), pin="request")
    with sidecar.client() as other:
        other.lookup(chain("b", 4), pin="request")
    assert counts(sidecar) == (15, 7, 8)


def test_the_curve_and_a_replay_of_the_recording_agree_with_the_pool(make_sidecar, tmp_path):
    sidecar = make_sidecar(
        size="256KiB", page_size="4KiB", eviction="lru", reuse_dir=tmp_path / "new"
    ).start()
    requests = [chain(number % 6, 8) for number in range(24)] + [chain(0, 8)] * 6
    began = time.time()
    with sidecar.client(model=AWKWARD) as client:
        client.lookup(requests[0])
        assert recorded(sidecar)["curve"] == []
        store(client, requests[0], 7 * KIB)
        for keys in requests[1:]:
            client.lookup(keys)
            store(client, keys, 7 * KIB)
        stats = recorded(sidecar)
        curve = {point["size_bytes"]: point["hit_rate"] for point in stats["curve"]}
        assert abs(curve[256 * KIB] - stats["hit_chunks"] / stats["asked_chunks"]) < 1e-9
        assert abs(curve[512 * KIB] - 24 / 30) < 1e-9 and stats["reuse"]["reuse_rate"] == 24 / 30
        client.lookup(requests[0])
    assert sidecar.stop(signal.SIGTERM) == 0

    written = lines(tmp_path / "new")
    assert [line["hash_ids"] for line in written] == [
        [key.hex() for key in keys] for keys in [*requests, requests[0]]
    ]
    assert [line["chunk_bytes"] for line in written] == [None] + [8 * KIB] * 30
    assert all(
        line["model"] == AWKWARD and began - 1 < line["timestamp"] / 1000 < time.time() for line in written
    )
    replayed = subprocess.run(
        [BINARY, "replay", tmp_path / "new"], check=True, capture_output=True, text=True
    )
    assert f"{25 / 31:.4f}" in replayed.stdout


def test_a_restarted_sidecar_learns_the_size_of_chunks_from_its_hits(sidecar):
    with sidecar.client() as client:
        store(client, chain("a", 2), KIB)
        sidecar.restart()
        assert client.lookup(chain("a", 2)) == 2
        assert recorded(sidecar)["curve"]


def test_files_rotate_under_their_cap_across_restarts_and_spare_other_files(make_sidecar, tmp_path):
    (tmp_path / "mine.jsonl").write_text("x" * 100_000)
    sidecar = make_sidecar(reuse_dir=tmp_path, reuse_dir_size="64KiB")
    for run in range(2):
        with sidecar.start().client() as client:
            for number in range(150):
                client.lookup(chain(f"{run}/{number}", 10))
            client.lookup(chain("too long for the cap", 1000))
            reuse = recorded(sidecar)["reuse"]
        assert (reuse["written_lookups"], reuse["unwritten_lookups"]) == (150, 1)
        sidecar.stop()
        assert 48 * KIB < sum(path.stat().st_size for path in tmp_path.glob("lookups-*")) <= 64 * KIB
        firsts = [line["hash_ids"][0] for line in lines(tmp_path)]
        assert firsts == [chain(f"{run}/{number}", 1)[0].hex() for number in range(150)][-len(firsts) :]
    assert (tmp_path / "mine.jsonl").stat().st_size == 100_000


def test_recording_goes_on_when_its_directory_is_back(make_sidecar, tmp_path):
    directory = tmp_path / "lookups"
    sidecar = make_sidecar(reuse_dir=directory).start()
    with sidecar.client() as client:
        client.lookup(chain("a", 1))
        recorded(sidecar)
        directory.rename(tmp_path / "moved")
        directory.write_text("in the way")
        client.lookup(chain("b", 1))
        assert recorded(sidecar)["reuse"]["unwritten_lookups"] == 1 and "cannot record" in sidecar.log()
        refused = subprocess.run(
            make_sidecar(reuse_dir=directory).command(), capture_output=True, text=True, timeout=60
        )
        assert refused.returncode == 1 and "--reuse-dir" in refused.stderr
        directory.unlink()
        client.lookup(chain("c", 1))
        recorded(sidecar)
    assert [line["hash_ids"] for line in lines(directory)] == [[chain("c", 1)[0].hex()]]


def test_recorded_keys_are_closed_to_other_users_whatever_the_umask(make_sidecar, tmp_path):
    directory = tmp_path / "lookups"
    sidecar = make_sidecar(reuse_dir=directory).start(["sh", "-c", 'umask 0; exec "$@"', "sh"])
    with sidecar.client() as client:
        client.lookup(chain("a", 1))
        recorded(sidecar)
    (file,) = directory.iterdir()
    assert (directory.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o770, 0o660)
