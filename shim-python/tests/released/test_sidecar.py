"""Today's sidecar serves the released shim, and opens what the released sidecar stored."""

import mmap
import os
import signal
import subprocess
import sys

import pytest

from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.settings import Settings
from released.build import RELEASED
from rigs import harness, stores
from rigs.chunks import KIB, chain, store, verified
from rigs.tiered import REMOTES, start_with

KEYS = chain("a", 20)
FIRST_RECORD = 4772 * KIB


@pytest.fixture
def released_sidecar(make_sidecar, monkeypatch):
    """Makes a sidecar that is the released one until the test calls `monkeypatch.undo`."""
    monkeypatch.setattr(harness, "BINARY", str(RELEASED / "kvsidecar"))
    return make_sidecar(page_size="4KiB")


@pytest.mark.parametrize(
    "suite", ["client", "commands", "dead_and_paused_clients", "misses", "outages", "reuse", "wire"]
)
def test_the_released_shim_passes_its_own_tests_against_todays_sidecar(suite):
    environment = os.environ | {"PYTHONPATH": str(RELEASED / "shim-python")}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"shim-python/tests/test_{suite}.py"]
    # The first depends on timing. The second wants the shim to know every field that today's `stats` prints.
    command += ["-k", "not other_threads_run and not stats_are_what_the_command_prints"]
    subprocess.run(command, env=environment, cwd=RELEASED, check=True)


def test_a_released_pool_is_taken_over_whole_with_its_clients(released_sidecar, monkeypatch):
    with released_sidecar.start().client() as client:
        for part in range(2):
            assert store(client, KEYS, 10 * KIB, part=part, parts=2) == len(KEYS)
        (span,) = client.reserve([KIB])
        monkeypatch.undo()
        released_sidecar.restart()
        assert verified(client, KEYS, 10 * KIB, part=1) == len(KEYS)
        assert client.commit(chain("b", 1), [span]) == 1
    assert "damaged" not in released_sidecar.log()


def test_a_kill_while_a_released_pool_is_migrated_loses_nothing(released_sidecar, monkeypatch):
    keys = chain("many", 16_000)
    with released_sidecar.start().client() as client:
        assert store(client, keys, 64) == len(keys)
    released_sidecar.stop()
    monkeypatch.undo()
    original = released_sidecar.control.read_bytes()
    with released_sidecar.control.open("r+b") as file, mmap.mmap(file.fileno(), 0) as control:
        # The migration goes through the records in order, and gives each a birth in its last word.
        for record in (0, 5000, 15_999):
            control[:] = original
            birth = slice(end := FIRST_RECORD + 104 * record + 96, end + 8)
            process = released_sidecar.launch()
            while control[birth] == original[birth]:
                assert process.poll() is None
            released_sidecar.restart()
            with released_sidecar.client() as client:
                assert verified(client, keys, 64) == len(keys)
            released_sidecar.stop()
    assert "damaged" not in released_sidecar.log()


@pytest.mark.parametrize("kind", ["disk", *REMOTES])
def test_released_objects_are_read_from_each_tier(
    released_sidecar, make_sidecar, monkeypatch, tmp_path, kind
):
    with stores.make(kind, tmp_path) as tier:
        with start_with(released_sidecar, tier.url()).client() as client:
            assert store(client, KEYS, 100 * KIB) == len(KEYS) and client.flush()
        released_sidecar.stop(signal.SIGTERM)
        monkeypatch.undo()
        with start_with(make_sidecar(), tier.url()).client() as client:
            assert verified(client, KEYS, 100 * KIB) == len(KEYS)


def test_todays_shim_works_with_the_released_sidecar(released_sidecar):
    with EngineClient("model", Settings(released_sidecar.start().socket, timeout=10), strict=True) as client:
        client.count_loaded(128)
        assert (
            store(client, KEYS, KIB) == verified(client, KEYS, KIB) == client.stats()["chunks"] == len(KEYS)
        )
