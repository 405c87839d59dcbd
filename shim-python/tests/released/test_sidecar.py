"""Today's sidecar opens what each released one stored. A shim of another release misses, and says why."""

import contextlib
import mmap
import signal
import subprocess
import sys
import textwrap

import pytest

from kvsidecar import Unavailable
from released.build import RELEASED, with_shim
from rigs import harness, stores
from rigs.chunks import KIB, chain, verified
from rigs.harness import eventually
from rigs.stores import contents as packing
from rigs.tiered import REMOTES, key_file, start_with, with_options
from tenant_checks import contents, hits_of_each, put

KEYS = chain("a", 20)
FIRST_RECORD = 4772 * KIB
FORMAT_1, FORMAT_2 = RELEASED
PRELUDE = """
import sys
import kvsidecar
from rigs.chunks import KIB, chain, store, verified
KEYS = chain("a", 20)
client = kvsidecar.Client(sys.argv[1], strict=True, timeout=20, model="m")
"""


@pytest.fixture
def released(make_sidecar, monkeypatch):
    """Runs a commit's sidecar for the length of a block. When it starts again, it is today's."""

    @contextlib.contextmanager
    def run(commit, *tiers, end=signal.SIGKILL, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(harness, "BINARY", str(RELEASED[commit] / "kvsidecar"))
            sidecar = make_sidecar(page_size="4KiB", **settings)
            yield start_with(sidecar, *tiers) if tiers else sidecar.start()
            sidecar.stop(end)

    return run


def command(sidecar, program):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(program), sidecar.socket]


def run_shim(commit, sidecar, program):
    subprocess.run(command(sidecar, program), env=with_shim(commit), check=True, timeout=120)


@pytest.mark.parametrize("commit", RELEASED)
def test_a_released_pool_is_taken_over_whole_with_its_clients(released, commit):
    program = """
        for part in range(2):
            assert store(client, KEYS, 10 * KIB, part=part, parts=2) == len(KEYS)
        (span,) = client.reserve([4])
        memoryview(span)[:] = b"held"
        print(flush=True)
        sys.stdin.read()
        assert client.commit(chain("b", 1), [span]) == 1
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        with released(commit) as sidecar:
            shim = stack.enter_context(
                subprocess.Popen(command(sidecar, program), env=with_shim(commit), **pipes)
            )
            assert shim.stdout.readline()
        sidecar.start()
    assert shim.returncode == 0
    with sidecar.client(model="m") as client:
        assert verified(client, KEYS, 10 * KIB, part=1) == len(KEYS)
        assert bytes(*client.view(chain("b", 1))) == b"held"
    assert "damaged" not in sidecar.log()


@pytest.mark.parametrize("commit", RELEASED)
def test_a_model_that_had_a_nonce_is_served(released, commit):
    with released(commit) as sidecar:
        run_shim(commit, sidecar, "store(client, KEYS, KIB); assert client._connection.reset(2**63 - 1)")
    with sidecar.start().client(model="m") as client:
        assert (verified(client, KEYS, KIB), client.stats()["stopped_models"]) == (len(KEYS), [])


def test_a_kill_while_a_pool_of_format_1_is_migrated_loses_nothing(released):
    keys = chain("many", 16_000)
    with released(FORMAT_1) as sidecar:
        run_shim(FORMAT_1, sidecar, 'assert store(client, chain("many", 16_000), 64) == 16_000')
    original = sidecar.control.read_bytes()
    with sidecar.control.open("r+b") as file, mmap.mmap(file.fileno(), 0) as control:
        # The migration goes through the records in order, and gives each a birth in its last word.
        for record in (0, 5000, 15_999):
            control[:] = original
            sidecar.control.with_suffix(".scopes").unlink(missing_ok=True)
            birth = slice(end := FIRST_RECORD + 104 * record + 96, end + 8)
            process = sidecar.launch()
            while control[birth] == original[birth]:
                assert process.poll() is None
            sidecar.restart()
            with sidecar.client() as client:
                assert verified(client, keys, 64) == len(keys)
            sidecar.stop()
    assert "damaged" not in sidecar.log()


@pytest.mark.parametrize("commit", RELEASED)
def test_a_kill_while_a_pools_names_move_to_their_own_file_loses_nothing(released, commit):
    program = """
        for model in range(300):
            with kvsidecar.Client(sys.argv[1], strict=True, timeout=20, model=str(model)) as client:
                assert store(client, chain(model, 1), 64) == 1
    """
    with released(commit) as sidecar:
        run_shim(commit, sidecar, program)
    original, scopes = sidecar.control.read_bytes(), sidecar.control.with_suffix(".scopes")
    with sidecar.control.open("r+b") as file, mmap.mmap(file.fileno(), 0) as control:
        # The file is made, it gets more names than it has room for at first, and the header gets its version.
        for has_got_there in (
            scopes.exists,
            lambda: scopes.exists() and scopes.stat().st_blocks * 512 > 256 * KIB,
            lambda: control[8] == 3,
        ):
            control[:] = original
            scopes.unlink(missing_ok=True)
            process = sidecar.launch()
            while not has_got_there():
                assert process.poll() is None
            with sidecar.restart().client() as client:
                assert all(verified(client, chain(model, 1), 64) for model in range(300))
                assert {it["name"] for it in client.stats()["models"]} == set(map(str, range(300)))
            sidecar.stop()
    assert "damaged" not in sidecar.log()


@pytest.mark.parametrize("commit", RELEASED)
@pytest.mark.parametrize("kind", ["disk", *REMOTES])
def test_released_objects_are_read_from_each_tier(released, make_sidecar, tmp_path, commit, kind):
    with stores.make(kind, tmp_path) as tier:
        with released(commit, tier.url(), end=signal.SIGTERM) as sidecar:
            run_shim(commit, sidecar, "assert store(client, KEYS, 100 * KIB) == len(KEYS) and client.flush()")
        with start_with(make_sidecar(), tier.url()).client() as client:
            assert verified(client, KEYS, 100 * KIB) == len(KEYS)


@pytest.mark.parametrize("kind", ["disk", *REMOTES])
def test_a_released_sidecar_passes_over_compressed_and_encrypted_objects(
    released, make_sidecar, tmp_path, kind
):
    codings = {"compressed": {}, "encrypted": {"tier_key_file": key_file(tmp_path, "a")}}
    # Its own chunks give it a size to expect, so it also reads objects whole before their headers.
    program = """
        assert store(client, KEYS, 100 * KIB) == len(KEYS) and client.flush()
        for name in "compressed", "encrypted":
            assert client.lookup(chain(name, 4)) == 0 and client.lookup(KEYS + chain(name, 4)) == len(KEYS)
        (counts,) = client.stats()["tiers"]
        assert (counts["corrupt_chunks"], counts["errors"], client.stats()["evictions"]) == (0, 0, 0)
    """
    with stores.make(kind, tmp_path) as tier:
        for name, settings in codings.items():
            sidecar = start_with(make_sidecar(**settings), with_options(tier.url(), compress="on"))
            with sidecar.client(model="m") as client:
                assert packing.store(client, chain(name, 4), 100 * KIB) == 4 and client.flush()
            sidecar.stop(signal.SIGTERM)
        for commit in RELEASED:
            with released(commit, tier.url(), end=signal.SIGTERM) as sidecar:
                run_shim(commit, sidecar, program)
        for name, settings in codings.items():
            sidecar = start_with(make_sidecar(**settings), tier.url())
            with sidecar.client() as client:
                assert packing.verified(client, chain(name, 4), 100 * KIB) == 4
            sidecar.stop(signal.SIGTERM)


@pytest.mark.parametrize("place", ["pool", "tier"])
def test_what_a_tenant_stored_hits_for_it_alone(released, make_sidecar, tmp_path, place):
    (tmp_path / "chunks").write_bytes(b"".join(contents(KEYS, "a")))
    program = f"""
        with open({str(tmp_path / "chunks")!r}, "rb") as file:
            assert client.put(KEYS, [file.read(8 * KIB) for _ in KEYS], tenant="a") == 20 and client.flush()
    """
    with stores.make("valkey", tmp_path) as tier:
        with released(FORMAT_2, tier.url()) as sidecar:
            run_shim(FORMAT_2, sidecar, program)
        sidecar = sidecar.start(tier="") if place == "pool" else start_with(make_sidecar(), tier.url())
        with sidecar.client() as client:
            assert hits_of_each(client, KEYS) == [20, 0, 0]
            put(client, KEYS[:5], "b")
            put(client, KEYS[:10], None)
            assert hits_of_each(client, KEYS) == [20, 5, 10]


def test_released_notes_warm_a_new_pool_and_keep_their_erasure(released, make_sidecar, tmp_path):
    erased = chain("erased", 1)
    with stores.make("valkey", tmp_path) as tier:
        with released(FORMAT_2, tier.url(), end=signal.SIGTERM, warm="on") as sidecar:
            run_shim(FORMAT_2, sidecar, 'assert store(client, chain("erased", 1), KIB) and client.flush()')
            survivor = tier.read(erased[0])
            sidecar.run("clear", "--model", "m", "--everywhere")
            run_shim(FORMAT_2, sidecar, "assert store(client, KEYS, KIB) == len(KEYS) and client.flush()")
        tier.write(erased[0], survivor)
        new = start_with(make_sidecar(warm="on"), tier.url())
        eventually(lambda: new.stats()["warmed_chunks"] == len(KEYS))
        with new.client() as client:
            assert (verified(client, KEYS, KIB), client.lookup(erased)) == (len(KEYS), 0)
            assert client.stats()["misses"]["cleared"] == 1


@pytest.mark.parametrize("commit", RELEASED)
def test_todays_shim_says_why_it_cannot_use_a_released_sidecar(released, commit):
    with released(commit) as sidecar, pytest.raises(Unavailable, match="it is of another release"):
        sidecar.client()


@pytest.mark.parametrize("commit", RELEASED)
def test_a_released_shim_misses_with_todays_sidecar_and_logs_why(sidecar, commit):
    program = PRELUDE.replace("strict=True", "strict=False") + "assert store(client, KEYS, KIB) == 0"
    shim = [sys.executable, "-c", program, sidecar.socket]
    result = subprocess.run(shim, env=with_shim(commit), check=True, capture_output=True, text=True)
    assert "no cache until the sidecar" in result.stderr and "missing field `nonce`" in result.stderr


@pytest.mark.parametrize("commit", RELEASED)
def test_the_released_plain_client_works(sidecar, commit):
    example = [sys.executable, RELEASED[commit] / "examples/plain_client.py", sidecar.socket]
    assert "read back b'keys and values" in subprocess.check_output(example, text=True)
