"""A real kube-apiserver and etcd on loopback. It has no node unless a test adds one."""

import contextlib
import json
import os
import secrets
import subprocess
import time
import uuid
from pathlib import Path

from rigs.harness import eventually, free_port, running

TOOLS = Path(os.environ["KVSIDECAR_DEV_DEPLOY_TOOLS"], "bin")


class Cluster:
    def __init__(self, directory, port, token):
        self.port, self._token = port, token
        self._command = [TOOLS / "kubectl", "--kubeconfig=/dev/null", f"--cache-dir={directory}/cache"]
        self._command += [f"--server=https://127.0.0.1:{port}", f"--token={token}"]
        self._command += [f"--certificate-authority={directory}/apiserver.crt", "--warnings-as-errors"]

    def attempt(self, *arguments, objects=None):
        text = objects and json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run([*self._command, *arguments], input=text, capture_output=True, text=True)

    def __call__(self, *arguments, objects=None):
        result = self.attempt(*arguments, objects=objects)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def namespace(self, level="restricted"):
        """The name of a new one, which enforces that Pod Security level."""
        name, labels = uuid.uuid4().hex, {"pod-security.kubernetes.io/enforce": level}
        objects = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": {"name": "default", "namespace": name},
            },
        ]
        self("apply", "--server-side", "--filename=-", objects=objects)
        return name

    def kubeconfig(self, host="127.0.0.1"):
        server = {"server": f"https://{host}:{self.port}", "insecure-skip-tls-verify": True}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": "test", "user": {"token": self._token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )

    def is_ready(self):
        time.sleep(0.3)
        return self.attempt("get", "--raw", "/readyz").returncode == 0


@contextlib.contextmanager
def cluster(directory):
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    token, key, log = secrets.token_hex(), directory / "accounts.key", directory / "log"
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = [TOOLS / "etcd", f"--data-dir={directory}/etcd", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": directory,
        "token-auth-file": directory / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    server = [TOOLS / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    with running(etcd, log), running(server, log) as process:
        kubectl = Cluster(directory, port, token)
        eventually(lambda: process.poll() is not None or kubectl.is_ready(), 180)
        assert process.poll() is None, log.read_text()[-4000:]
        yield kubectl
