"""What is S3's own. Every sidecar here has its keys and endpoints on loopback, so none looks elsewhere."""

import os
import re
from urllib.parse import urlencode

import pytest

from remotes import (
    SIZE,
    assert_discreet,
    assert_down,
    assert_refused,
    diagnosis,
    make_certificates,
    make_self_signed,
    round_trip,
    serving,
    stored,
)
from rigs.chunks import chain, store, verified
from rigs.harness import eventually, free_port
from rigs.stores.s3 import BUCKET, READER, WRITER, Rig
from rigs.tiered import holds_nothing, start_with, tier


@pytest.fixture(autouse=True)
def no_aws_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("s3"), free_port()
    ca, cert, key = make_certificates(directory)
    with Rig(directory, [f"-s3.port.https={port}", f"-s3.cert.file={cert}", f"-s3.key.file={key}"]) as rig:
        rig.ca, rig.secure_endpoint = ca, f"https://127.0.0.1:{port}"
        yield rig


def test_settings_come_from_the_usual_variables_unless_the_url_has_them(rig, make_sidecar, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", WRITER["access_key_id"] + "\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", WRITER["secret_access_key"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    monkeypatch.setenv("AWS_ENDPOINT_URL", rig.endpoint)
    keys = round_trip(make_sidecar, f"s3://{BUCKET}")
    assert rig.read(keys[0]) is None, "it has another prefix"

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-wrong")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush-wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    assert rig.read(round_trip(make_sidecar, rig.url(region="eu-west-1"))[0])


def test_tls_checks_the_server(rig, make_sidecar, monkeypatch):
    url = rig.url(endpoint=rig.secure_endpoint)
    assert_down(make_sidecar, url, "UnknownIssuer")
    round_trip(make_sidecar, rig.url(endpoint=rig.secure_endpoint, ca_file=rig.ca))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(rig.ca))
    round_trip(make_sidecar, url)


def test_wrong_keys_and_a_missing_bucket_are_explained(rig, make_sidecar):
    assert_down(make_sidecar, rig.url(secret_access_key="hush"), "403 SignatureDoesNotMatch: check the cred")
    assert_down(make_sidecar, rig.url(access_key_id="hush"), "403 InvalidAccessKeyId: check the credentials")
    assert_down(make_sidecar, rig.url("absent"), "404 NoSuchBucket: create the bucket")
    assert_down(make_sidecar, rig.url(endpoint="http://127.0.0.1:1"), "Connection refused")


def test_keys_that_may_only_read_still_hit(rig, make_sidecar):
    keys = stored(start_with(make_sidecar(), rig.url()))
    sidecar = start_with(make_sidecar(), rig.url(**READER), log_level="debug")
    with sidecar.client() as client:
        assert store(client, chain("refused", 3), SIZE) == 3
        assert not client.flush()
        assert verified(client, keys, SIZE) == len(keys)
    assert "403 AccessDenied" in tier(sidecar)["last_error"]
    assert "a tier is down" not in sidecar.log()
    assert_discreet(sidecar)


def test_doctor_tries_the_bucket(rig, make_sidecar):
    assert diagnosis(make_sidecar, rig.url()).startswith("ok")
    assert "read but not changed: it answered 403" in diagnosis(make_sidecar, rig.url(**READER))
    assert "create the bucket" in diagnosis(make_sidecar, rig.url("absent"))


def test_an_empty_object_is_a_corrupt_chunk(rig, make_sidecar):
    sidecar, keys = start_with(make_sidecar(), rig.url()), chain("empty", 1)
    rig.write(keys[0], b"")
    with sidecar.client() as client:
        assert client.lookup(keys) == 0
    assert tier(sidecar)["corrupt_chunks"] == 1
    eventually(lambda: rig.read(keys[0]) is None)


def scripted(answer, certificate=None):
    """A server whose `answer(request)` is a status line with its headers, and a body."""

    def handle(reader, writer):
        request = b"".join(iter(lambda: reader.readline().replace(b"\r\n", b" ").lstrip(), b""))
        if length := re.search(rb"content-length: (\d+)", request):
            reader.read(int(length[1]))
        head, body = answer(request)
        writer.write(b"HTTP/1.1 %s\r\nConnection: close\r\n\r\n%s" % (head, body))

    return serving(handle, certificate)


def header_of(data):
    return b"206 OK\r\nContent-Length: 4096\r\nContent-Range: bytes 0-4095/%d" % len(data), data[:4096]


def test_an_answer_that_repeats_the_request_is_not_repeated(rig, make_sidecar):
    for status in b"403", b"500":
        with scripted(
            lambda request, status=status: (status + b" No", b"<Code>Echo</Code>" + request)
        ) as port:
            url = rig.url(endpoint=f"http://127.0.0.1:{port}", session_token="hush", access_key_id="hush")
            assert_down(make_sidecar, url, f"{status.decode()} Echo")


def test_a_write_that_seaweedfs_has_mistaken_for_cancelled_is_sent_again(rig, make_sidecar):
    answers = [(b"400 No", b"<Code>InvalidRequest</Code>"), (b"200 OK\r\nETag: a", b"")]
    with scripted(lambda request: answers.pop(0) if request.startswith(b"PUT") else (b"404 No", b"")) as port:
        sidecar = start_with(make_sidecar(warm="off"), rig.url(endpoint=f"http://127.0.0.1:{port}"))
        stored(sidecar, chain("a", 1))
    assert answers == []


def test_a_miss_costs_one_request_and_a_cut_transfer_is_a_miss(rig, make_sidecar):
    keys = stored(start_with(make_sidecar(), rig.url()))[:1] + chain("absent", 300)
    data, requests = rig.read(keys[0]), set()

    def answer(request):
        if b"/kvsidecar/1/" in request and b"0" * 64 not in request:
            requests.add(request.split()[1])
        if keys[0].hex().encode() not in request:
            return b"404 No", b""
        if b"bytes=0-4095" in request:
            return header_of(data)
        return b"200 OK\r\nContent-Length: %d" % len(data), data[:-1]

    with scripted(answer) as port:
        sidecar = start_with(make_sidecar(), rig.url(endpoint=f"http://127.0.0.1:{port}"))
        with sidecar.client() as client:
            assert (client.lookup(keys[1:]), len(requests)) == (0, 1)
            assert client.lookup(keys) == 0
        assert tier(sidecar)["errors"] > 0
        eventually(lambda: holds_nothing(sidecar) and tier(sidecar)["up"])


@pytest.mark.parametrize(
    ("status", "code"),
    [(b"503", b"XMinioServerNotInitialized"), (b"503", b"SlowDown"), (b"403", b"InvalidAccessKeyId")],
)
def test_a_server_that_begins_to_turn_everything_away_is_down_until_it_stops(rig, make_sidecar, status, code):
    answers = [(b"404 No", b"")]
    with scripted(lambda request: answers[-1]) as port:
        sidecar = start_with(make_sidecar(), rig.url(endpoint=f"http://127.0.0.1:{port}"))
        answers.append((status + b" No", b"<Error><Code>%s</Code></Error>" % code))
        with sidecar.client() as client:
            assert client.lookup(chain("absent", 3), recompute_seconds=3600) == 0
        eventually(lambda: "a tier is down" in sidecar.log())
        assert code.decode() in tier(sidecar)["last_error"] and not tier(sidecar)["up"]
        answers.pop()
        eventually(lambda: tier(sidecar)["up"])


def test_a_head_that_has_expired_is_written_again_when_its_chain_grows(rig, make_sidecar):
    sidecar, keys = start_with(make_sidecar(), rig.url()), chain("expiring", 22)
    stored(sidecar, keys[:20])
    for key in keys[:10]:
        rig.remove(key)
    stored(sidecar, keys)
    assert tier(sidecar)["written_chunks"] == 32
    with start_with(make_sidecar(), rig.url()).client() as client:
        assert verified(client, keys, SIZE) == 22


def test_the_certificate_to_make_is_named_for_a_self_signed_one(rig, make_sidecar, tmp_path):
    cert, key = make_self_signed(tmp_path, "authority")
    with scripted(lambda request: (b"404 No", b""), certificate=(cert, key)) as port:
        assert_down(make_sidecar, rig.url(endpoint=f"https://127.0.0.1:{port}", ca_file=cert), "CA:FALSE")


def test_throttling_is_no_outage_and_loses_no_write(make_sidecar):
    keys, refused, written = chain("throttled", 12), [], set()

    def answer(request):
        if not request.startswith(b"PUT"):
            return b"404 No", b""
        if len(refused) < 3 * len(keys):
            refused.append(request)
            return b"503 Slow Down", b"<Error><Code>SlowDown</Code></Error>"
        written.add(request.split()[1][-64:].decode())
        return b'200 OK\r\nETag: "1"', b""

    with scripted(answer) as port:
        sidecar = start_with(
            make_sidecar(), f"s3://bucket?endpoint=http://127.0.0.1:{port}&{urlencode(WRITER)}"
        )
        with sidecar.client() as client:
            assert store(client, keys, SIZE) == len(keys)
            assert client.flush(120)
    counts = tier(sidecar)
    assert written == {key.hex() for key in keys}
    assert (counts["errors"], counts["dropped_chunks"]) == (0, 0) and counts["throttled_requests"] > 0
    assert "a tier is down" not in sidecar.log()


def test_a_web_identity_that_sts_refuses_is_blamed_on_the_roles_trust_policy(
    make_sidecar, monkeypatch, tmp_path
):
    ca, *pair = make_certificates(tmp_path)
    (tmp_path / "token").write_text("hush")
    refusal = b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>Not authorized to perform "
    refusal += b"sts:AssumeRoleWithWebIdentity</Message></Error></ErrorResponse>"
    head = b"403 Forbidden\r\nContent-Length: %d" % len(refusal)
    with scripted(lambda request: (head, refusal), certificate=pair) as port:
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/cache")
        for name in "AWS_ENDPOINT_URL_STS", "AWS_METADATA_ENDPOINT":
            monkeypatch.setenv(name, f"https://127.0.0.1:{port}")
        url = f"s3://bucket?endpoint=https://127.0.0.1:{port}&ca_file={ca}"
        assert_down(make_sidecar, url, "the role's trust policy")


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("s3:///prefix?", "it needs a bucket"),
        ("s3://127.0.0.1:1/bucket?", "its host is the bucket"),
        ("s3://id:hush@bucket?", "give its keys in AWS_ACCESS_KEY_ID"),
        ("s3://bucket/a//b?", "an empty segment"),
        ("s3://bucket?endpoint=127.0.0.1:1", "its endpoint must be like"),
        ("s3://bucket?endpoint=http://id:hush%40127.0.0.1:1", "its endpoint must be like"),
        ("s3://bucket?region=eu%20west", "its region"),
        ("s3://bucket?secret_access_key=hush", "both access_key_id and secret_access_key"),
        ("s3://bucket?access_key_id=a%0Ahush&secret_access_key=hush", "its access_key_id has a space"),
        ("s3://bucket?secret_acess_key=hush", 'the nearest valid one is "secret_access_key"'),
        ("s3://bucket?ca_file=/dev/null", "no PEM certificate"),
    ],
)
def test_a_bad_url_is_refused(make_sidecar, monkeypatch, url, reason):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert_refused(make_sidecar, url, reason)
