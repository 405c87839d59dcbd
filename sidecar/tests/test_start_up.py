import json
import os
import random
import signal
import socket
import stat
import struct
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from rigs.actors import PAUSED_WRITER, actor
from rigs.chunks import KIB, MIB, chain, payload, store, turn_over, verified
from rigs.harness import BINARY, eventually, free_port

KEYS = chain("a", 20)


def refusal(command, **environment):
    result = subprocess.run(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True, timeout=30
    )
    assert result.returncode == 1, result.stderr
    return result.stderr


def served(sidecar, keys=KEYS):
    with sidecar.client() as client:
        return verified(client, keys, MIB)


@pytest.fixture
def filled(sidecar):
    """Its chunks are at the far end of the pool."""
    with sidecar.client() as client:
        spans = client.reserve([44 * MIB])
        assert store(client, KEYS, MIB) == 20
        del spans
        eventually(lambda: client.stats()["held_bytes"] == 0)
    return sidecar


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_the_next_one_is_warm(filled, number):
    assert filled.stop(number) == 0
    assert sorted(os.listdir(filled.directory)) == ["pool", "pool.control", "pool.scopes"]
    assert served(filled.start()) == 20


def test_a_crash_loop_through_resizes_leaks_no_file_and_loses_no_chunk(filled):
    rng = random.Random(0)
    for _ in range(40):
        filled.stop()
        filled.launch(size=rng.choice(["32MiB", "64MiB", "96MiB"]))
        time.sleep(rng.uniform(0, 0.06))
    assert served(filled.restart()) == 20
    assert sorted(os.listdir(filled.directory)) == ["pool", "pool.control", "pool.scopes", "socket"]


def test_a_second_sidecar_is_refused_and_the_first_serves_on(filled):
    assert "another sidecar is serving this pool" in refusal(
        filled.command(socket=filled.directory / "other")
    )
    assert "another sidecar is listening" in refusal(filled.command(pool=filled.directory / "other"))
    assert served(filled) == 20
    assert sorted(os.listdir(filled.directory)) == ["pool", "pool.control", "pool.scopes", "socket"]


@pytest.mark.parametrize(("flag", "cause"), [("socket", "not a socket"), ("pool", "not a pool")])
def test_somebodys_file_is_left_alone(make_sidecar, tmp_path, flag, cause):
    (precious := tmp_path / "thesis").write_text("years of work")
    assert cause in refusal(make_sidecar().command(**{flag: precious}))
    assert (os.listdir(tmp_path), precious.read_text()) == (["thesis"], "years of work")


def test_a_named_segment_outlives_the_sidecar_and_is_shared_with_the_group_only(make_sidecar):
    sidecar = make_sidecar()
    files = [Path(f"{sidecar.directory}-named{suffix}") for suffix in ("", ".control", ".scopes")]
    try:
        with sidecar.start(
            ["sh", "-c", 'umask 077; exec "$0" "$@"'], pool=f"shm:{files[0].name}"
        ).client() as client:
            store(client, KEYS, MIB)
        assert {stat.S_IMODE(os.stat(path).st_mode) for path in [*files, sidecar.socket]} == {0o660}
        sidecar.stop(signal.SIGTERM)
        assert served(sidecar.start()) == 20
    finally:
        for path in files:
            path.unlink(missing_ok=True)


def test_a_size_past_the_volume_is_refused_and_nothing_is_lost(filled):
    filled.stop()
    message = refusal(filled.command(size="4TiB"))
    assert all(part in message for part in ["4.0 TiB", "free", "shm_size", "sizeLimit"])
    assert served(filled.start()) == 20


def test_a_larger_size_keeps_chunks_reservations_and_clients(filled, client):
    with actor(filled.socket, PAUSED_WRITER) as writer:
        assert writer.hear() == "reserved"
        writer.send(signal.SIGSTOP)
        filled.restart(size="128MiB")
        assert store(client, chain("more", 100), MIB) == verified(client, chain("more", 100), MIB) == 100
        assert (verified(client, KEYS, MIB), client.stats()["held_bytes"]) == (20, 8 * MIB)
        writer.send(signal.SIGCONT)
        writer.go_on()
        assert writer.hear() == "1", "the span that was reserved in the smaller pool is stored"
        assert verified(client, chain("slow", 1), 8 * MIB) == 1


def test_spans_from_before_and_after_an_enlargement_are_committed_as_one_chain(sidecar, client):
    keys = chain("a", 2)
    spans = client.reserve([MIB])
    sidecar.restart(size="128MiB")
    spans += client.reserve([MIB])
    for key, span in zip(keys, spans, strict=True):
        memoryview(span)[:] = payload(key, MIB)
    assert client.commit(keys, spans) == verified(client, keys, MIB) == 2


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"size": "20MiB"}, 20),
        ({"size": "12MiB"}, 12),
        ({"page_size": "1MiB"}, 20),
        ({"page_size": "2MiB"}, 20),
    ],
    ids=str,
)
def test_another_size_or_page_size_keeps_what_fits_and_says_what_it_dropped(filled, client, change, kept):
    filled.restart(**change)
    assert verified(client, KEYS, MIB) == kept
    assert f"dropped_parts={20 - kept}" in filled.log()
    turn_over(client, "more", 128 * MIB)


def test_a_pool_is_not_shrunk_under_a_paused_client(filled):
    with actor(filled.socket, PAUSED_WRITER) as writer:
        assert writer.hear() == "reserved"
        writer.send(signal.SIGSTOP)
        for waits in (1, 2):
            filled.stop(signal.SIGTERM)
            assert filled.process.returncode == 0
            filled.launch(size="32MiB")
            eventually(lambda waits=waits: filled.log().count("waiting for attached clients") == waits)
        assert filled.pool.stat().st_size == 64 * MIB
    assert served(filled) == 20
    assert filled.pool.stat().st_size == 32 * MIB


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_a_bit_of_a_key(sidecar):
    overwrite(sidecar.control, sidecar.control.read_bytes().index(KEYS[15]), bytes([KEYS[15][0] ^ 1]))


def scopes_file(sidecar):
    return sidecar.control.with_suffix(".scopes")


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (flip_a_bit_of_a_key, 15),
        (lambda sidecar: overwrite(sidecar.control, 0, bytes(4096)), 20),
        (lambda sidecar: overwrite(sidecar.control, MIB, bytes(MIB)), 20),
        (lambda sidecar: os.truncate(sidecar.control, sidecar.control.stat().st_size - 104 * 256 * 5), 15),
        (lambda sidecar: os.truncate(sidecar.pool, 54 * MIB), 10),
        (lambda sidecar: sidecar.pool.unlink(), 0),
        (lambda sidecar: overwrite(sidecar.control, 0, random.Random(0).randbytes(7 * MIB)), 0),
        (lambda sidecar: scopes_file(sidecar).unlink(), 0),
    ],
    ids=["record", "header", "holds", "short control", "short data", "no data", "noise", "no scopes"],
)
def test_a_damaged_pool_keeps_what_it_safely_can_and_says_so(filled, client, damage, kept):
    filled.stop()
    damage(filled)
    filled.start()
    assert verified(client, KEYS, MIB) == kept
    assert filled.restart().log().count("the pool is damaged") == 1
    assert store(client, chain("all", 64), MIB) == 64


def test_an_erasure_that_can_no_longer_be_read_erases_everything(filled):
    filled.run("clear", "--tenant", "a")
    filled.stop()
    overwrite(scopes_file(filled), 8, b"damaged!")
    assert served(filled.start()) == 0
    with filled.client() as client:
        assert store(client, KEYS, MIB) == 20
    assert served(filled.restart()) == 20


def test_a_pool_on_a_disk_is_not_trusted_after_the_machine_restarts(make_sidecar, tmp_path):
    if subprocess.check_output(["stat", "-fc", "%T", tmp_path]).strip() == b"tmpfs":
        tmp_path = Path("/var/tmp")
    sidecar = make_sidecar()
    sidecar.start(pool=make_sidecar(tmp_path).pool)
    with sidecar.client() as client:
        store(client, KEYS, MIB)
    assert served(sidecar.restart()) == 20
    sidecar.stop()
    overwrite(Path(f"{sidecar.settings['pool']}.control"), 56, b"lastboot")
    assert served(sidecar.start()) == 0


def test_a_newer_format_is_refused_and_left_as_it_is(filled):
    filled.stop()
    overwrite(filled.control, 8, struct.pack("<Ii", 4, ~4))
    before = filled.control.read_bytes()
    assert "has format 4" in refusal(filled.command())
    assert filled.control.read_bytes() == before


def test_a_flag_beats_the_environment_which_beats_the_file(make_sidecar, tmp_path, monkeypatch):
    config = tmp_path / "kvsidecar.toml"
    config.write_bytes(b'\xef\xbb\xbfsize = "1Gi"\r\npage_size = "8Ki"\r\nlog-format = "JSON"\r\n')
    injected = {"PORT": "tcp://10.0.0.1:9470", "SERVICE_HOST": "10.0.0.1", "HTTP_PORT": "tcp://10.0.0.1:80"}
    for name, value in (
        injected | {"CONFIG": config, "SIZE": "2Gi", "PAGE_SIZE": "16Ki", "PIN_TTL": ""}
    ).items():
        monkeypatch.setenv(f"KVSIDECAR_{name}", str(value))
    sidecar = make_sidecar(size="32Mi").start()
    assert (sidecar.stats()["size_bytes"], sidecar.stats()["page_bytes"]) == (32 * MIB, 16 * KIB)
    assert any(json.loads(line)["message"] == "serving" for line in sidecar.log().splitlines())


def test_a_bad_setting_is_refused_with_where_it_came_from(make_sidecar):
    sidecar = make_sidecar()
    assert 'KVSIDECAR_PAGE_SIZE is "big"' in refusal(sidecar.command(), KVSIDECAR_PAGE_SIZE="big")
    assert "cannot read the config file" in refusal(sidecar.command(config=sidecar.directory / "absent"))
    assert "past the limit" in refusal(sidecar.command(config="/dev/zero"))
    assert "Linux allows 107" in refusal(sidecar.command(socket="/tmp/" + "x" * 200))
    assert "/no/such" in refusal(sidecar.command(pool="/no/such/pool"))
    assert "no sidecar is listening" in refusal([BINARY, "stats", "--socket", sidecar.socket])
    assert os.listdir(sidecar.directory) == []


def test_health_is_served_on_the_given_address(make_sidecar):
    address = f"127.0.0.1:{free_port()}"
    make_sidecar(http=address).start().stats()
    assert urllib.request.urlopen(f"http://{address}/healthz").read() == b"ok\n"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--http" in refusal(make_sidecar(http=f"127.0.0.1:{taken.getsockname()[1]}").command())
