"""What the tests of Valkey and of S3 share: certificates, a server that answers wrongly, and pods."""

import contextlib
import json
import socketserver
import ssl
import subprocess
import threading
import uuid

from rigs.chunks import KIB, chain, store, verified
from rigs.harness import BINARY, eventually
from rigs.tiered import start_with, tier

SIZE = 20 * KIB + 3
# Every secret in these tests has this in it.
HUSH = "hush"


def make_certificates(directory):
    """An authority in ca.pem, and what it has signed for 127.0.0.1 and cache.test in cert.pem and key.pem."""
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.pem"]
    leaf = [
        "-subj",
        "/CN=leaf",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
        "-CA",
        "ca.pem",
        "-CAkey",
        "ca.key",
    ]
    leaf += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:cache.test", "-addext", "basicConstraints=CA:false"]
    for arguments in authority, leaf:
        subprocess.run(request + arguments, cwd=directory, check=True, capture_output=True)
    return directory / "ca.pem", directory / "cert.pem", directory / "key.pem"


def make_self_signed(directory, kind):
    """A certificate for 127.0.0.1 and its key, as `openssl` makes them unless it is told more."""
    cert, key = directory / f"{kind}.pem", directory / f"{kind}.key"
    new = ["openssl", "req", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=cache", "-keyout", key]
    named = ["-x509", "-out", cert, "-addext", "subjectAltName=IP:127.0.0.1"]
    commands = {
        "authority": [*new, *named],
        "advised": [*new, *named, "-addext", "basicConstraints=critical,CA:FALSE"],
        "nameless": [*new, "-x509", "-out", cert, "-addext", "basicConstraints=critical,CA:FALSE"],
    }
    if kind == "version 1":
        # Since 3.2 it makes one only if it is asked to.
        has_flag = b"-x509v1" in subprocess.run(["openssl", "req", "-help"], capture_output=True).stderr
        commands[kind] = [*new, "-x509v1" if has_flag else "-x509", "-config", "/dev/null", "-out", cert]
    subprocess.run(commands[kind], cwd=directory, check=True, capture_output=True)
    return cert, key


@contextlib.contextmanager
def serving(handle, certificate=None):
    """Calls `handle(reader, writer)` for each connection to the port that it gives."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                handle(self.rfile, self.wfile)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def stored(sidecar, keys=None):
    keys = keys or chain(uuid.uuid4(), 4)
    with sidecar.client() as client:
        assert store(client, keys, SIZE) == len(keys)
        assert client.flush(), sidecar.log()
    return keys


def assert_discreet(sidecar):
    assert HUSH not in sidecar.log() + json.dumps(sidecar.stats()) + sidecar.run("stats")


def round_trip(make_sidecar, url, reader_url=None):
    """One sidecar stores and another hits. Returns the keys."""
    writer, reader = (start_with(make_sidecar(), it, log_level="debug") for it in (url, reader_url or url))
    keys = stored(writer)
    with reader.client() as client:
        assert verified(client, keys, SIZE) == len(keys)
    assert_discreet(writer)
    assert_discreet(reader)
    return keys


def assert_down(make_sidecar, url, reason):
    """The sidecar serves from its pool, and says why it cannot use the tier."""
    sidecar = make_sidecar().start(tier=url, log_level="debug")
    with contextlib.suppress(TimeoutError):
        eventually(lambda: reason in (tier(sidecar)["last_error"] or ""))
    assert reason in tier(sidecar)["last_error"], sidecar.log()
    keys = chain("pool", 3)
    with sidecar.client() as client:
        assert (store(client, keys[:2], SIZE), verified(client, keys, SIZE)) == (2, 2)
    assert not tier(sidecar)["up"]
    assert_discreet(sidecar)
    return sidecar


def assert_refused(make_sidecar, url, reason):
    sidecar = make_sidecar()
    assert sidecar.launch(tier=url).wait(30) != 0
    assert reason in sidecar.log()
    assert HUSH not in sidecar.log()


def diagnosis(make_sidecar, url):
    """The line that `doctor` has for the tier."""
    command = [BINARY, "doctor", *make_sidecar(tier=url).command()[2:]]
    report = subprocess.run(command, check=True, capture_output=True, text=True)
    assert HUSH not in report.stdout + report.stderr
    return next(line for line in report.stdout.splitlines() if line.split()[1] == "tier")
