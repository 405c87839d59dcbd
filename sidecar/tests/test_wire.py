import contextlib
import fcntl
import random
import resource
import socket
import struct
import subprocess
import sys

import msgspec
import pytest
import zmq

from kvsidecar import keys
from rigs.chunks import KIB, chain, store, verified
from rigs.harness import ROOT, eventually
from wire import ask, connect


class LookupRequestMsg(msgspec.Struct, tag=True):
    lookup_id: str
    hashes: list
    offsets: list[int]
    request_configs: dict | None = None


class LookupResponseMsg(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    lookup_id: str
    num_hit_tokens: int


class LookupCleanupMsg(msgspec.Struct, tag=True):
    lookup_id: str


@pytest.fixture
def peer(sidecar):
    with connect(sidecar) as peer:
        yield peer


def hit_tokens(peer, request):
    peer.send(msgspec.msgpack.encode(request))
    reply = peer.recv()
    response = msgspec.msgpack.decode(reply, type=LookupResponseMsg)
    assert (response.lookup_id, msgspec.msgpack.encode(response)) == (request.lookup_id, reply)
    return response.num_hit_tokens


def clean_up(peer, lookup_id):
    """Returns the statistics. Cleanup has no reply, so they are the next message."""
    peer.send(msgspec.msgpack.encode(LookupCleanupMsg(lookup_id)))
    return ask(peer, {"type": "Stats"})["stats"]


def test_a_lookup_from_msgspec_counts_tokens_and_pins_until_its_cleanup(client, peer):
    hashes = chain("a", 4)
    store(client, hashes[:3], KIB)
    assert hit_tokens(peer, LookupRequestMsg("r1", hashes, [256, 256, 7, 9])) == 519
    assert clean_up(peer, "another")["pinned_chunks"] == 3
    assert clean_up(peer, "r1")["pinned_chunks"] == 0


def test_repeated_lookups_and_cleanups_in_any_order_leave_no_pin(client, peer):
    hashes = chain("a", 2)
    store(client, hashes, KIB)
    client.lookup(hashes[:1], pin="r1")
    clean_up(peer, "r1")
    for _ in range(10):
        assert hit_tokens(peer, LookupRequestMsg("r1", hashes, [1, 1])) == 2
    for _ in range(2):
        stats = clean_up(peer, "r1")
        assert (stats["pins"], stats["pinned_chunks"]) == (1, 1), "only the other client's pin is left"


def test_integer_hashes_of_any_sign_are_scoped_by_identity_and_tags(sidecar, client, peer):
    identity, hashes, tags = b"i" * 32, [1, -1, 2**63, 2**64 - 1, -(2**63)], {"lmcache.tag.user": "a"}
    assert len(set(keys.scoped(identity, hashes, tags))) == 5
    store(client, keys.scoped(identity, hashes, tags), KIB)

    def lookup(configs):
        return hit_tokens(peer, LookupRequestMsg("r", hashes, [10] * 5, configs))

    assert lookup(tags) == 0, "it has not attached"
    layout = ask(peer, {"type": "Hello", "version": 1})["layout"]
    with sidecar.control.open("rb") as control:
        for number, (who, expected) in enumerate([(b"o" * 32, 0), (identity, 50)], start=1):
            attach = {"type": "Attach", "version": 1, "client": number, "layout": layout, "identity": who}
            assert "not locked" in ask(peer, attach)["message"]
            fcntl.fcntl(control, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, number, 1, 0))
            assert ask(peer, attach)["type"] == "Attached"
            assert lookup(tags) == expected
        assert lookup(tags | {"lmcache.skip_save": True}) == 50
        assert lookup(None) == lookup({"lmcache.tag.user": "b"}) == 0


def test_unknown_fields_are_ignored_and_a_req_socket_works(sidecar):
    with connect(sidecar, zmq.REQ) as peer:
        reply = ask(peer, {"later": [{"x": 1.5}], "keys": [], "type": "Lookup", "seq": 2**64 - 1})
    assert reply == {"type": "Count", "count": 0, "seq": 2**64 - 1}


def test_the_sidecar_names_its_own_version_and_refuses_a_later_one(peer):
    assert [ask(peer, {"type": "Hello", "version": version})["version"] for version in (1, 99)] == [2, 2]
    assert ask(peer, {"type": "Attach", "version": 99, "client": 1, "layout": 0})["code"] == "version"


def nested(depth):
    return b"\x82\xa4type\xa5Stats\xa1x" + b"\x91" * depth + b"\xc0"


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (b"", "malformed", "one msgpack map"),
        (["Stats"], "malformed", "one msgpack map"),
        ({"keys": []}, "malformed", "`type`"),
        (b"\x81\xa4type\xa5Stats\x00", "malformed", "1 bytes follow"),
        (b"\x81\xa4keys\xc6\xff\xff\xff\xff", "malformed", "ends early"),
        ({"type": "Nonsense"}, "unknown_type", '"Nonsense"'),
        ({"type": "Lookup"}, "bad_field", "missing field `keys`"),
        ({"type": "Lookup", "keys": [bytes(32), b"abc"]}, "bad_field", "keys[1]: a key has 32 bytes, not 3"),
        (LookupRequestMsg("r", [1, 2], [1]), "bad_field", "hashes has 2 items but offsets has 1"),
        (LookupRequestMsg("r", [1], [-1]), "bad_field", "offsets[0]"),
        (
            LookupRequestMsg("r", [], [], {"lmcache.tag.x": 1}),
            "bad_field",
            '"lmcache.tag.x" must be a string',
        ),
        ({"type": "Reserve", "client": 5, "first_hold": 0, "sizes": [0]}, "bad_field", "empty"),
        (
            {"type": "Reserve", "client": 5, "first_hold": 0, "sizes": [1], "first_item": 2},
            "bad_field",
            "only 1",
        ),
        (
            {"type": "Reserve", "client": 5, "first_hold": 0, "sizes": [1], "slice_bytes": 0},
            "bad_field",
            "least 1",
        ),
        ({"type": "Reserve", "client": 5, "first_hold": 0, "sizes": [1]}, "not_attached", "client 5"),
        (LookupRequestMsg("r" * 1025, [], []), "limit", "lookup_id: 1025 bytes are past the limit of 1024"),
        (LookupRequestMsg("r", [1] * 65_537, []), "limit", "hashes: 65537 items are past the batch limit"),
        (b"\x81\xa4keys\xdd\xff\xff\xff\xff", "limit", "batch limit"),
        ({"type": "Stats", "x": [[0] * 60_000] * 100}, "limit", "262144 values"),
        (nested(1_000_000), "limit", "nesting limit of 16"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_an_error_that_names_its_cause(peer, message, code, cause):
    reply = ask(peer, message)
    assert (reply["type"], reply["code"]) == ("Error", code)
    assert cause in reply["message"]
    assert ask(peer, {"type": "Stats"})["stats"]["bad_requests"] == 1


def test_a_batch_at_the_limit_is_served(make_sidecar):
    hashes = chain("a", 65_536)
    with make_sidecar(size="256MiB", page_size="4KiB").start().client() as client:
        assert client.put(hashes, hashes) == client.lookup(hashes) == 65_536


def test_garbage_harms_no_other_client(sidecar, client, peer):
    hashes, rng = chain("a", 3), random.Random(0)
    store(client, hashes, KIB)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01NULL"
    for turn in range(150):
        with socket.socket(socket.AF_UNIX) as raw:
            raw.connect(sidecar.socket)
            raw.sendall([b"", greeting, b"\x01\x00\xff"][turn % 3] + rng.randbytes(rng.randrange(3000)))
    peer.send_multipart([b"x"] * 1000)
    assert "one frame" in msgspec.msgpack.decode(peer.recv())["message"]
    with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events:
        peer.send(bytes(17 << 20))
        assert events.poll(10_000)
    assert verified(client, hashes, KIB) == 3
    assert sidecar.stats()["epoch"] == 1
    assert len(sidecar.log().splitlines()) < 30


def test_connections_past_the_limit_on_open_files_wait_and_harm_no_other_client(make_sidecar, tmp_path):
    sidecar = make_sidecar(tier=f"file://{tmp_path}?size=64MiB").start(["prlimit", "--nofile=256"])
    with sidecar.client() as client, contextlib.ExitStack() as crowd:
        eventually(lambda: client.stats()["tiers"][0]["up"])
        for _ in range(300):
            raw = crowd.enter_context(socket.socket(socket.AF_UNIX))
            raw.settimeout(10)
            raw.connect(sidecar.socket)
            greeting = raw.recv(1)
        assert greeting == b"" and "too many files are open" in sidecar.log()
        assert store(client, chain("a", 3), KIB) == 3 and client.flush()
        assert client.stats()["tiers"][0]["written_chunks"] == 3

        with connect(sidecar) as late:
            late.send(msgspec.msgpack.encode({"type": "Stats"}))
            crowd.close()
            assert msgspec.msgpack.decode(late.recv())["stats"]["epoch"] == 1


def test_a_sidecar_with_no_descriptor_left_takes_a_connection_once_it_has_one(sidecar, peer):
    ask(peer, {"type": "Stats"})
    _, hard = limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, (3, hard))
    with connect(sidecar) as late:
        eventually(lambda: "too many files are open" in sidecar.log())
        resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, limits)
        assert ask(late, {"type": "Stats"})["stats"]["epoch"] == 1


def test_a_client_that_never_reads_its_replies_holds_nobody_up(sidecar, client, peer):
    hashes, requests = chain("a", 1), 20_000
    store(client, hashes, KIB)
    for _ in range(requests):
        peer.send(msgspec.msgpack.encode({"type": "Lookup", "keys": []}))
    eventually(lambda: client.stats()["lookups"] == requests)
    assert verified(client, hashes, KIB) == 1


def test_the_plain_example_stores_and_reads_a_chunk(sidecar, client):
    command = [sys.executable, ROOT / "examples/plain_client.py", sidecar.socket]
    for _ in range(2):
        assert "read back b'keys and values" in subprocess.check_output(command, text=True)
    assert client.stats()["chunks"] == 1


def test_departures_are_the_keys_that_left_and_did_not_come_back(sidecar, client, peer):
    hashes = chain("a", 3)
    store(client, hashes, KIB)
    first = ask(peer, {"type": "Departures"})
    assert first["keys"] is None
    client.remove(hashes)
    store(client, hashes[:1], KIB)
    second = ask(peer, {"type": "Departures", "after": first["position"]})
    assert second["keys"] == hashes[1:]
    assert ask(peer, {"type": "Departures", "after": second["position"]})["keys"] == []
    sidecar.restart()
    with connect(sidecar) as peer:
        assert ask(peer, {"type": "Departures", "after": second["position"]})["keys"] is None
