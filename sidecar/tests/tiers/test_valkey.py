"""What is Valkey's own: logins, TLS, clusters, and servers that refuse or make no sense."""

import contextlib
import signal
import subprocess
import time
import uuid

import pytest

from remotes import (
    SIZE,
    assert_down,
    assert_refused,
    diagnosis,
    make_certificates,
    make_self_signed,
    round_trip,
    serving,
    stored,
)
from rigs.chunks import MIB, chain, store, verified
from rigs.harness import BINARY, eventually, free_port
from rigs.stores import object_name
from rigs.stores.valkey import Redis, Rig, cluster_node, form_cluster, start_twemproxy
from rigs.tiered import holds_nothing, key_file, start_with, tier

# The user that docs/valkey.md describes.
RIGHTS = "~kvsidecar/* +get +getrange +set +unlink +touch +ping +select +asking +cluster|slots +cluster|info"


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def guarded(tmp_path):
    flags = ["--requirepass", "hush@/1", "--user", "pod", "on", ">hush-2", *RIGHTS.split()]
    with Rig(tmp_path, flags, password="hush@/1") as rig:
        yield rig


def test_a_login_comes_from_the_url_a_file_or_a_variable(guarded, make_sidecar, tmp_path, monkeypatch):
    at = f"127.0.0.1:{guarded.port}"
    round_trip(make_sidecar, f"redis://:hush%40%2F1@{at}", f"valkey://pod:hush-2@{at}/0")
    (tmp_path / "user").write_text("pod\n")
    (tmp_path / "password").write_text("hush-2\n")
    monkeypatch.setenv("A_USER", "pod")
    monkeypatch.setenv("A_PASSWORD", "hush-2")
    keys = round_trip(
        make_sidecar,
        f"valkey://{at}/3?user_file={tmp_path}/user&password_file={tmp_path}/password",
        f"valkey://{at}/3?user_env=A_USER&password_env=A_PASSWORD",
    )
    assert guarded.read(keys[0]) is None
    assert guarded.client.info("keyspace")["db3"]["keys"] == len(keys)
    assert guarded.client.acl_log() == []


def test_a_wrong_login_is_explained_and_a_rotated_password_is_picked_up(guarded, make_sidecar, tmp_path):
    at = f"127.0.0.1:{guarded.port}"
    assert_down(make_sidecar, f"valkey://{at}", "it needs a password")
    assert_down(make_sidecar, f"valkey://hush-2@{at}", "it refused the user or the password")
    assert_down(make_sidecar, f"valkey://pod:hush-2@{at}/99", "cannot use database 99")
    (tmp_path / "password").write_text("hush-old")
    sidecar = assert_down(make_sidecar, f"valkey://pod@{at}?password_file={tmp_path}/password", "it refused")
    (tmp_path / "password").write_text("hush-2")
    eventually(lambda: tier(sidecar)["up"])


def test_a_server_that_wants_no_password_never_has_it_repeated(rig, make_sidecar, tmp_path):
    assert_down(make_sidecar, f"valkey://:hush@127.0.0.1:{rig.port}", "it has no password")
    # This one answers "unknown command", with the arguments.
    with Rig(tmp_path / "other", ["--rename-command", "AUTH", ""]) as other:
        assert_down(make_sidecar, f"valkey://:hush@127.0.0.1:{other.port}", "it refused")


def test_tls_checks_both_sides(make_sidecar, tmp_path, monkeypatch):
    ca, cert, key = make_certificates(tmp_path)
    rig = Rig(tmp_path, ssl=True, ssl_ca_certs=ca, ssl_certfile=cert, ssl_keyfile=key)
    rig.flags = ["--port", 0, "--tls-port", rig.port]
    rig.flags += ["--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key]
    at, identity = f"127.0.0.1:{rig.port}", f"cert_file={cert}&key_file={key}"
    with rig:
        url = f"valkeys://{at}?ca_file={ca}&{identity}"
        round_trip(make_sidecar, url, f"rediss://{at}?ca_file={ca}&{identity}&server_name=cache.test")
        assert_down(make_sidecar, f"{url}&server_name=other.test", "not valid for name")
        assert_down(make_sidecar, f"valkeys://{at}?{identity}", "UnknownIssuer")
        assert_down(make_sidecar, f"valkeys://{at}?ca_file={ca}", "give cert_file and key_file")
        assert_down(make_sidecar, f"valkey://{at}", "write valkeys://")
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        round_trip(make_sidecar, f"valkeys://{at}?{identity}")


@pytest.mark.parametrize("kind", ["authority", "version 1", "nameless", "advised"])
def test_a_self_signed_certificate_works_or_the_one_to_make_is_named(make_sidecar, tmp_path, kind):
    cert, key = make_self_signed(tmp_path, kind)
    rig, port = Rig(tmp_path), free_port()
    rig.flags = [
        "--tls-port",
        port,
        "--tls-auth-clients",
        "no",
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
    ]
    url = f"valkeys://127.0.0.1:{port}?ca_file={cert}"
    with rig:
        if kind == "advised":
            round_trip(make_sidecar, url)
        else:
            assert_down(make_sidecar, url, "-addext basicConstraints=critical,CA:FALSE")


def test_debians_redis_serves_chunks_of_80_mib_and_no_request_is_sent_twice(make_sidecar, tmp_path):
    keys = chain("large", 8)
    with Redis(tmp_path) as redis:
        assert "valkey_version" not in redis.client.info("server")
        round_trip(make_sidecar, redis.url())
        with start_with(make_sidecar(size="640MiB"), redis.url()).client() as client:
            assert store(client, keys, 80 * MIB) == 8 and client.flush(120)
        before = redis.client.info("commandstats")["cmdstat_get"]["calls"]
        sidecar = start_with(make_sidecar(size="640MiB"), redis.url(), tier_deadline="60s")
        with sidecar.client(timeout=120.0) as client:
            assert verified(client, keys, 80 * MIB) == 8
        assert redis.client.info("commandstats")["cmdstat_get"]["calls"] - before == 8
        assert tier(sidecar)["errors"] == 0


@pytest.mark.parametrize("server", [Rig, Redis])
@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_value_past_the_servers_limit_is_stored_in_pieces(make_sidecar, tmp_path, server, is_encrypted):
    settings = {"tier_key_file": key_file(tmp_path, "a")} if is_encrypted else {}
    settings |= {"size": "256MiB", "page_size": "4KiB", "warm": "on"}
    large, many = chain("large", 3), chain("many", 30_000)
    with server(tmp_path, ["--proto-max-bulk-len", "1mb"]) as rig:
        writer = start_with(make_sidecar(**settings), rig.url() + "?ttl=1h")
        with writer.client() as client:
            assert store(client, large, 5 * MIB + 1) == 3 and client.flush()
            # Their list is past the limit too.
            assert store(client, many, 1) == len(many) and client.flush(60)
        assert tier(writer)["errors"] == 0 and writer.stop(signal.SIGTERM) == 0
        assert 3000 < rig.client.ttl(object_name(large[0])) <= 3600

        reader = start_with(make_sidecar(**settings), rig.url())
        with reader.client() as client:
            assert verified(client, large, 5 * MIB + 1) == 3
            eventually(lambda: client.stats()["warmed_chunks"] >= len(many), 60)
            assert client.remove(large) == 3
        assert not rig.client.exists(*map(object_name, large))


def test_a_proxy_that_hangs_up_at_commands_that_it_lacks_is_used_as_one_server(rig, make_sidecar):
    url = f"valkey://127.0.0.1:{start_twemproxy(rig)}"
    keys = round_trip(make_sidecar, url)
    assert "it is a proxy" in diagnosis(make_sidecar, url)
    sidecar = start_with(make_sidecar(), url)
    with sidecar.client() as client:
        client.remove(keys[3:])
        assert rig.read(keys[3]) is None and rig.read(keys[2])
        clear = [BINARY, "clear", "--everywhere", "--socket", sidecar.socket]
        result = subprocess.run(clear, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1 and "a proxy that has no SCAN" in result.stderr
        assert client.lookup(keys) == 0 and tier(sidecar)["up"]


def test_doctor_names_the_limit_past_which_a_replica_copies_everything_again(rig, make_sidecar, tmp_path):
    assert diagnosis(make_sidecar, rig.url()).startswith("ok")
    with Rig(tmp_path / "replica", ["--replicaof", "127.0.0.1", rig.port]):
        eventually(lambda: rig.client.info("replication")["connected_slaves"])
        assert "client-output-buffer-limit to 'replica 4gb 0 0'" in diagnosis(make_sidecar, rig.url())
        rig.client.config_set("client-output-buffer-limit", "replica 4gb 0 0")
        assert diagnosis(make_sidecar, rig.url()).startswith("ok")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("CONFIG SET maxmemory-policy noeviction maxmemory 1", "allkeys-lru, or give ?ttl="),
        ("REPLICAOF", "read-only"),
    ],
)
def test_a_server_that_refuses_writes_is_still_read(rig, make_sidecar, command, reason):
    keys = stored(start_with(make_sidecar(), rig.url()))
    sidecar = start_with(make_sidecar(), rig.url())
    with serving(lambda reader, writer: None) as primary, sidecar.client() as client:
        rig.client.execute_command(*command.split(), *["127.0.0.1", primary] * (command == "REPLICAOF"))
        assert store(client, chain("refused", 3), MIB) == 3
        assert not client.flush()
        assert verified(client, keys, SIZE) == len(keys)
    assert (tier(sidecar)["up"], tier(sidecar)["dropped_chunks"]) == (True, 3)
    assert reason in tier(sidecar)["last_error"]
    assert "a tier is down" not in sidecar.log()


def test_doctor_says_when_the_server_will_not_evict(guarded, make_sidecar):
    url = f"valkey://:hush%40%2F1@127.0.0.1:{guarded.port}"
    assert diagnosis(make_sidecar, url).startswith("ok")
    guarded.client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 0)
    advice = diagnosis(make_sidecar, url)
    assert "maxmemory-policy is volatile-lru" in advice and "no maxmemory" in advice
    assert "refused the user or the password" in diagnosis(make_sidecar, url.replace("%40", ""))


def test_a_server_that_answers_but_cannot_store_is_named(rig, make_sidecar, tmp_path):
    port, settings = free_port(), tmp_path / "sentinel.conf"
    settings.write_text(f"bind 127.0.0.1\nport {port}\n")
    rig.spawn(["valkey-server", str(settings), "--sentinel"])
    assert_down(make_sidecar, f"valkey://127.0.0.1:{port}", "as a Sentinel does")
    assert "as a Sentinel does" in diagnosis(make_sidecar, f"valkey://127.0.0.1:{port}")
    assert_refused(make_sidecar, f"redis-sentinel://127.0.0.1:{port}/main", "Sentinel is not supported")
    rig.client.execute_command("ACL", "SETUSER", "default", "-set")
    assert "it refuses to store" in diagnosis(make_sidecar, rig.url())
    assert diagnosis(make_sidecar, rig.url() + "?mode=read").startswith("ok")


def test_a_ttl_is_set_and_is_renewed_for_the_head_of_a_chain_that_grows(rig, make_sidecar):
    rig.client.config_set("maxmemory-policy", "volatile-lru")
    url, keys = rig.url() + "?ttl=90min", chain("a", 3)
    assert diagnosis(make_sidecar, url).startswith("ok")
    assert "?ttl=" in diagnosis(make_sidecar, rig.url())
    sidecar = start_with(make_sidecar(), url)
    stored(sidecar, keys[:2])
    rig.client.expire(object_name(keys[0]), 100)
    stored(sidecar, keys)
    assert all(5000 < rig.client.ttl(object_name(key)) <= 5400 for key in keys)
    assert_refused(make_sidecar, rig.url() + "?ttl=0", "from 1s to a year")
    assert_refused(make_sidecar, rig.url() + "?mode=readonly", "write ?mode=read")


def test_a_long_chain_takes_about_as_many_commands_as_short_ones(rig, make_sidecar):
    def commands(length):
        keys, before = chain(length, 4096), rig.client.info("stats")["total_commands_processed"]
        with start_with(make_sidecar(page_size="4KiB"), rig.url()).client() as client:
            for start in range(0, len(keys), 16):
                parent = keys[start - 1] if start % length else None
                assert store(client, keys[start : start + 16], 100, parent=parent) == 16 and client.flush()
        return rig.client.info("stats")["total_commands_processed"] - before

    assert commands(4096) <= 1.5 * commands(16)


def test_a_head_that_the_server_evicted_is_written_again_with_its_tail(rig, make_sidecar):
    sidecar, keys = start_with(make_sidecar(), rig.url()), chain("long", 6)
    stored(sidecar, keys[:4])
    rig.client.delete(object_name(keys[0]))
    stored(sidecar, keys)
    eventually(lambda: rig.read(keys[0]))
    assert rig.client.info("commandstats")["cmdstat_set"]["calls"] == 7


def test_connections_that_the_server_closed_cost_no_miss(rig, make_sidecar):
    keys = stored(start_with(make_sidecar(), rig.url()))
    sidecar = start_with(make_sidecar(), rig.url())
    with sidecar.client() as client:
        for count in 1, 2, 4:
            rig.client.client_kill_filter(_type="normal")
            assert verified(client, keys[:count], SIZE) == count
    assert tier(sidecar)["errors"] == 0


def test_a_key_of_another_type_is_a_corrupt_chunk(rig, make_sidecar):
    sidecar, keys = start_with(make_sidecar(), rig.url()), chain("list", 1)
    rig.client.rpush(object_name(keys[0]), "element")
    with sidecar.client() as client:
        assert client.lookup(keys) == 0
    assert (tier(sidecar)["corrupt_chunks"], rig.client.dbsize()) == (1, 0)


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 400\r\n", b":1\r\n", b"$%d\r\nshort", b"$9%d\r\n", b"*1\r\n" * 99]
)
def test_a_senseless_answer_to_a_read_is_a_miss(rig, make_sidecar, answer):
    keys = stored(start_with(make_sidecar(), rig.url()))
    data = rig.read(keys[0])
    honest = {b"PING": b"+PONG\r\n", b"CLUSTER": b"-ERR\r\n", b"GETRANGE": b"$4096\r\n%s\r\n" % data[:4096]}

    def handle(reader, writer):
        while (word := reader.readline().strip()) not in (b"GET", b""):
            writer.write(honest.get(word, b""))
        writer.write(answer.replace(b"%d", b"%d" % len(data)))

    with serving(handle) as port:
        sidecar = start_with(make_sidecar(), f"valkey://127.0.0.1:{port}")
        with sidecar.client() as client:
            assert client.lookup(keys[:1]) == 0
        assert tier(sidecar)["errors"] > 0
        eventually(lambda: holds_nothing(sidecar) and tier(sidecar)["up"])


def test_a_server_that_passes_probes_but_fails_calls_is_backed_off_from(make_sidecar):
    answers = {b"PING": b"+PONG\r\n", b"CLUSTER": b"-ERR\r\n", b"GETRANGE": b"-BUSY with a script\r\n"}

    def handle(reader, writer):
        for line in reader:
            writer.write(answers.get(line.strip(), b""))

    with serving(handle) as port:
        began = time.monotonic()
        sidecar = make_sidecar(tier=f"valkey://127.0.0.1:{port}").start()
        eventually(lambda: sidecar.log().count("a tier is down") >= 8)
        assert time.monotonic() - began > 2, "the pauses double from 25 ms"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("valkey:///0", "it needs a host"),
        ("valkey://:hush@127.0.0.1:1/cache", "a database's number"),
        ("valkey://:hush/x@127.0.0.1:1", "in a password, write"),
        ("valkey://127.0.0.1:1?pasword_file=hush", 'the nearest valid one is "password_file"'),
        ("valkey://127.0.0.1:1?password_file=/hush", "cannot read the password_file"),
        ("valkey://127.0.0.1:1?password_env=hush", "is not set"),
        ("valkey://:hush@127.0.0.1:1?password_env=PATH", "only one way"),
        ("valkey://127.0.0.1:1?seed=hush", "write HOST:PORT"),
        ("valkey://127.0.0.1:1?server_name=cache.test", "needs the scheme valkeys://"),
        ("valkeys://127.0.0.1:1?ca_file=/dev/null", "no PEM certificate"),
        ("valkeys://127.0.0.1:1?key_file=/hush", "bad option key_file"),
    ],
)
def test_a_bad_url_is_refused(make_sidecar, url, reason):
    assert_refused(make_sidecar, url, reason)


class Cluster:
    """Three primaries, and a fourth node with no slots."""

    def __init__(self, nodes):
        *self.primaries, self.spare = nodes
        form_cluster(self.primaries, [self.spare])

    def slot(self, key):
        return self.spare.client.execute_command("CLUSTER", "KEYSLOT", object_name(key))

    def keys_on(self, index, count=4):
        keys = chain(uuid.uuid4(), 200)
        return [key for key in keys if 3 * self.slot(key) + 2 >> 14 == index][:count]


def node_id(node):
    return node.client.execute_command("CLUSTER", "MYID")


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster([stack.enter_context(cluster_node(tmp_path / str(index))) for index in range(4)])


@pytest.mark.parametrize("kind", ["killed", "frozen"])
def test_a_cluster_that_loses_a_node_serves_from_the_others(cluster, make_sidecar, kind):
    lost, second, _ = cluster.primaries
    writer = start_with(make_sidecar(), lost.url())
    chains = [stored(writer, cluster.keys_on(index)) for index in range(3)]
    assert [node.client.dbsize() for node in cluster.primaries] == [4, 4, 4]
    assert not any("errorstat_MOVED" in node.client.info("errorstats") for node in cluster.primaries)
    reader = start_with(make_sidecar(), lost.url())

    lost.kill() if kind == "killed" else lost.send(signal.SIGSTOP)
    with reader.client() as client:
        assert verified(client, chains[1], SIZE) == 4
        assert verified(client, chains[2][:2] + chains[0], SIZE) == 2
        assert verified(client, chains[2], SIZE) == 4
        assert store(client, cluster.keys_on(0), SIZE) == 4
        assert not client.flush()
        later = stored(reader, cluster.keys_on(1))
        newcomer = start_with(make_sidecar(), f"{lost.url()}?seed=127.0.0.1:{second.port}")
        with newcomer.client() as other:
            assert verified(other, later, SIZE) == 4
        assert "a tier is down" not in reader.log()
        assert "is lost" in reader.log()

        lost.start() if kind == "killed" else lost.send(signal.SIGCONT)
        eventually(lambda: "is back" in reader.log())
        if kind == "frozen":
            assert verified(client, chains[0], SIZE) == 4


def test_a_replica_that_takes_over_is_found(cluster, make_sidecar):
    old, new = cluster.primaries[0], cluster.spare
    new.client.execute_command("CLUSTER", "REPLICATE", node_id(old))
    keys = stored(start_with(make_sidecar(), old.url()), cluster.keys_on(0))
    eventually(lambda: new.client.dbsize() == len(keys))
    sidecar = start_with(make_sidecar(), old.url())
    old.kill()
    with sidecar.client() as client:
        assert client.lookup(keys) == 0
        new.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        eventually(lambda: verified(client, keys, SIZE) == len(keys))
    assert new.read(stored(sidecar, cluster.keys_on(0))[0])


def test_a_chunk_is_followed_while_its_slot_moves_and_after(cluster, make_sidecar):
    source, target, _ = cluster.primaries
    writer, during, after = (start_with(make_sidecar(), source.url()) for _ in range(3))
    keys = stored(writer, cluster.keys_on(0, 1))
    set_slot = ["CLUSTER", "SETSLOT", cluster.slot(keys[0])]
    target.client.execute_command(*set_slot, "IMPORTING", node_id(source))
    source.client.execute_command(*set_slot, "MIGRATING", node_id(target))
    source.client.migrate("127.0.0.1", target.port, object_name(keys[0]), 0, 20_000)
    with during.client() as client:
        assert verified(client, keys, SIZE) == 1
    for node in target, source:
        node.client.execute_command(*set_slot, "NODE", node_id(target))
    with after.client() as client:
        assert verified(client, keys, SIZE) == 1
    assert {"errorstat_ASK", "errorstat_MOVED"} <= set(source.client.info("errorstats"))

    target.client.config_set("cluster-require-full-coverage", "yes")
    assert "set cluster-require-full-coverage to no" in diagnosis(make_sidecar, source.url())
