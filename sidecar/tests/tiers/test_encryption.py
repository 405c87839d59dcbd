"""What `--tier-key-file` hides, whom it keeps out, and how keys are rotated."""

import signal
import subprocess

import pytest

from kvsidecar import keys as derivation
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.settings import Settings
from rigs import stores
from rigs.chunks import KIB, fresh, of_tenant, payload, store, verified
from rigs.harness import BINARY, eventually
from rigs.stores import object_name
from rigs.tiered import key_file, start_with, tier

SIZE = 20 * KIB


@pytest.fixture
def keyed(tmp_path):
    """The settings of a sidecar that has these keys."""
    return lambda *names: {"tier_key_file": key_file(tmp_path, *names)} if names else {}


@pytest.fixture
def peer(valkey, keyed, make_sidecar):
    return lambda *names, **settings: start_with(make_sidecar(**keyed(*names), **settings), valkey.url())


def stored(sidecar, **options):
    keys = fresh(3)
    with sidecar.client() as client:
        assert store(client, keys, SIZE, **options) == 3 and client.flush()
    return keys


def hits(sidecar, *chains, **options):
    with sidecar.client() as client:
        return [verified(client, keys, SIZE, **options) for keys in chains]


def clear(sidecar, *arguments):
    command = [BINARY, "clear", "--socket", sidecar.socket, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_store_has_no_byte_of_kv_and_no_name_and_a_new_pod_still_warms(peer, valkey):
    def all_that_is_stored(*names):
        valkey.client.flushall()
        sidecar, keys = peer(*names, warm="the-group"), fresh(3)
        with EngineClient("the-model", Settings(sidecar.socket, timeout=10)) as engine:
            Namespace(engine, derivation.Identity("", None, "the-dtype", None, 16))
            with sidecar.client(model="the-model") as client:
                assert store(client, keys, SIZE, tenant="the-tenant") == 3 and client.flush()
            sidecar.run("clear", "--tenant", "another", "--everywhere")
            assert sidecar.stop(signal.SIGTERM) == 0
        dump = b"".join(name + valkey.client.get(name) for name in valkey.client.keys("*"))
        secrets = [b"the-group", b"the-model", b"the-dtype", b"the-tenant", payload(keys[0], 16)]
        listed_key = of_tenant("the-tenant", keys)[0]
        return [secret in dump for secret in secrets] + [dump.count(listed_key) > 1]

    assert all_that_is_stored() == [True] * 6
    assert all_that_is_stored("a") == [False] * 6
    stranger, new = peer("b", warm="the-group"), peer("a", warm="the-group")
    eventually(lambda: new.stats()["warmed_chunks"] == 3)
    assert stranger.stats()["chunks"] == 0 and tier(new)["encrypted"]


def test_the_first_key_writes_all_read_and_one_that_lacks_a_key_removes_nothing(pod, rig, keyed):
    chains = [stored(pod(**keyed(*names))) for names in [(), ("old",), ("new", "old")]]
    objects = [rig.read(key) for keys in chains for key in keys]
    for names, expected in {(): [3, 0, 0], ("old",): [0, 3, 0], ("new", "old"): [0, 3, 3]}.items():
        # The first lookup of a pod reads a header, and those after a hit read whole objects.
        for order in (1, -1):
            sidecar = pod(**keyed(*names))
            assert hits(sidecar, *chains[::order]) == expected[::order]
            assert tier(sidecar)["corrupt_chunks"] == 0 and tier(sidecar)["unreadable_chunks"] > 0
            assert "--tier-key-file" in sidecar.log()
    assert [rig.read(key) for keys in chains for key in keys] == objects


def test_an_erasure_reaches_every_key_and_outlasts_a_rotation(peer, valkey):
    old = peer("old")
    erased, kept = stored(old, tenant="a"), stored(old, tenant="b")
    rotating = peer("new", "old")
    of_new = stored(rotating, tenant="a")
    survivors = {key: valkey.read(key) for key in of_tenant("a", erased + of_new)}
    rotating.run("clear", "--tenant", "a", "--everywhere")
    assert not any(map(valkey.read, survivors))
    assert hits(old, erased, tenant="a") + hits(peer("old"), kept, tenant="b") == [0, 3]

    # One that only reads the erasures hands them on to its further key.
    for sidecar in old, rotating:
        sidecar.stop()
    peer("newest", "new").stop()
    for key, data in survivors.items():
        valkey.write(key, data)
    newest = peer("newest")
    later = stored(newest, tenant="a")
    assert hits(peer("newest", "new", "old"), erased, of_new, later, tenant="a") == [0, 0, 3]


def test_an_erasure_that_is_not_encrypted_or_has_another_key_is_not_obeyed(peer, valkey):
    for names in (), ("forger",):
        peer(*names).run("clear", "--everywhere")
    (forged,) = valkey.client.keys("kvsidecar/encrypted-1/*")
    plain = valkey.client.get("kvsidecar/notes-2/erasures")
    peer("a").run("clear", "--tenant", "nobody", "--everywhere")
    (own,) = set(valkey.client.keys("kvsidecar/encrypted-1/*")) - {forged}
    keys = stored(peer("a"))
    for note in plain, valkey.client.get(forged):
        valkey.client.set(own, note)
        assert hits(peer("a"), keys) == [3]


@pytest.mark.parametrize("kind", ["valkey", "disk"])
def test_a_clear_deletes_plain_objects_too_and_fails_for_those_that_it_cannot_read(
    keyed, make_sidecar, tmp_path, kind
):
    with stores.make(kind, tmp_path / "store") as rig:
        chains = []
        for names in (), ("other",), ("own",):
            sidecar = start_with(make_sidecar(**keyed(*names)), rig.url())
            chains.append(of_tenant("a", stored(sidecar, tenant="a")))
            if names != ("own",):
                sidecar.stop()
        result = clear(sidecar, "--tenant", "a", "--everywhere")
        assert result.returncode == 1 and "3 objects need a key that is not in" in result.stderr
        assert [bool(rig.read(keys[0])) for keys in chains] == [False, True, False]


def test_the_age_limit_needs_no_key(keyed, make_sidecar, tmp_path, valkey):
    with stores.make("disk", tmp_path / "disk") as disk:
        writer = start_with(make_sidecar(**keyed("a"), max_age="1h"), disk.url(), valkey.url())
        keys = stored(writer)
        writer.stop()
        assert 3000 < valkey.client.ttl(object_name(keys[0])) <= 3600
        start_with(make_sidecar(max_age="1s"), disk.url())
        eventually(lambda: disk.files() == [])
        reader = start_with(make_sidecar(**keyed("a"), max_age="1s"), valkey.url())
        with reader.client() as client:
            assert client.lookup(keys) == 0 and client.stats()["misses"]["expired"] == 1


def test_a_bad_key_file_stops_serve_and_doctor_and_no_key_is_shown(make_sidecar, tmp_path):
    digits = "5ec2e7" * 10
    (tmp_path / "keys").write_text(f"{digits}0000\n{digits}\n")
    for given, reason in [(tmp_path / "keys", "line 2: it has 60 digits"), (digits + "0000", "not a key")]:
        sidecar = make_sidecar(tier_key_file=given)
        for command in sidecar.command(), [BINARY, "doctor", *sidecar.command()[2:]]:
            result = subprocess.run(command, capture_output=True, text=True, timeout=30)
            output = result.stdout + result.stderr
            assert result.returncode == 1 and reason in output and digits[:12] not in output
        assert not sidecar.pool.exists()
