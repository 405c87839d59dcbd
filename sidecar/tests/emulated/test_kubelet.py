"""The chart and the patch under a real kubelet, on an IPv6-only network, at the `restricted` level."""

import json
import uuid
from pathlib import Path

import pytest
import yaml

from deploy.images import Images, run
from deploy.manifests import CHART, EXAMPLES, read
from emulated.guest import BUSYBOX
from emulated.node import node, wait_for
from emulated.wheels import EMULATION, install

pytestmark = pytest.mark.timeout(3600)

POOL_CHUNKS = 512
ENGINE = ["python3", "/engine.py"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    with Images() as made:
        stock = {".": EMULATION / "stock", "/engine.py": Path(__file__).with_name("engine.py")}
        names = {
            "sidecar": made.sidecar(install("x86_64", directory / "package")),
            "stock": made.load(stock, "ENV PATH=/usr/bin"),
            "pause": made.load({"/sleep": BUSYBOX}, 'ENTRYPOINT ["/sleep", "86400"]', "USER 65535"),
        }
        run("docker", "save", "--output", directory / "images.tar", *names.values())
    return names | {"archive": directory / "images.tar"}


@pytest.fixture(scope="module")
def cluster(images, tmp_path_factory):
    with node(tmp_path_factory.mktemp("cluster"), images["archive"], images["pause"]) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    name = uuid.uuid4().hex
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    yield name
    cluster.kubectl("delete", "deployments,daemonsets", "--all", "--namespace", name)
    cluster.kubectl("delete", "pods", "--all", "--namespace", name, "--grace-period=1")


@pytest.fixture
def values(images):
    resources = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"nvidia.com/gpu": 0}}
    engine = {"kind": "custom", "image": images["stock"], "command": ENGINE, "resources": resources}
    return {
        "size": f"{POOL_CHUNKS}Mi",
        "cpu": "100m",
        "image": images["sidecar"],
        "ipv6": True,
        "engine": engine,
    }


def ask(cluster, pod, path):
    """None if the engine does not answer."""
    (address,) = pod["status"]["podIPs"]
    status, output = cluster.guest.attempt(f"wget -q -O - http://[{address['ip']}]:8000/{path}")
    return json.loads(output) if status == 0 else None


def container(pod, name):
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    return next(status for status in statuses if status["name"] == name)


def container_id(pod, name):
    return container(pod, name)["containerID"].removeprefix("containerd://")


def restarted(cluster, pod, name, signal):
    """Signals a container, and returns the pod once the kubelet has started that again."""
    cluster.guest(f"ctr --namespace k8s.io tasks kill --signal {signal} {container_id(pod, name)}")

    def has_restarted():
        now = cluster.ready_pod(pod["metadata"]["namespace"], "engine")
        return container(now, name)["restartCount"] > container(pod, name)["restartCount"] and now

    return wait_for(has_restarted)


def test_the_pool_stays_under_the_limit_and_outlives_each_container(cluster, namespace, values):
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    pod = cluster.ready_pod(namespace, "engine")
    for name in range(2 * POOL_CHUNKS // 64):
        assert ask(cluster, pod, f"put/{name}/64") == [64, True]
    assert ask(cluster, pod, "stats")["free_bytes"] == 0
    files = f"/sys/fs/cgroup/kubepods/*/*/{container_id(pod, 'kvsidecar')}/memory"
    peak, limit = map(int, cluster.guest(f"cat {files}.peak {files}.max").split())
    print(f"the sidecar's peak is {peak >> 20} MiB of {limit >> 20}")
    assert POOL_CHUNKS << 20 < peak < 0.9 * limit and container(pod, "kvsidecar")["restartCount"] == 0

    assert ask(cluster, pod, "put/kept/32") == [32, True]
    # A stopped sidecar is left to the liveness probe.
    for name, signal in [("engine", "SIGKILL"), ("kvsidecar", "SIGKILL"), ("kvsidecar", "SIGSTOP")]:
        pod = restarted(cluster, pod, name, signal)
        wait_for(lambda pod=pod: ask(cluster, pod, "stats"))
        assert ask(cluster, pod, "get/kept/32") == 32
    assert container(pod, "engine")["restartCount"] == 1


def test_a_rollout_with_valkey_starts_warm(cluster, namespace, values, images):
    valkey = read("valkey.yaml")[0]
    server = valkey["spec"]["template"]["spec"]["containers"][0]
    server |= {"image": images["stock"], "resources": {}}
    secret = ["secret", "generic", "valkey-password", "--from-literal=VALKEY_PASSWORD=secret"]
    cluster.kubectl("create", *secret, "--namespace", namespace)
    cluster.kubectl("create", "--namespace", namespace, "--filename=-", objects=[valkey])
    # The node has no kube-proxy and no DNS.
    store = cluster.ready_pod(namespace, "valkey")
    address = store["status"]["podIP"]
    values |= {
        "size": "128Mi",
        "tiers": [f"valkey://[{address}]:6379?password_env=VALKEY_PASSWORD"],
        "secrets": ["valkey-password"],
    }
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    old = cluster.ready_pod(namespace, "engine")
    assert ask(cluster, old, "put/a/32") == [32, True]
    # The new pod starts while the old one runs, and finds the list that this leaves every minute.
    cli = f"ctr --namespace k8s.io tasks exec --exec-id cli {container_id(store, 'valkey')}"
    wait_for(lambda: "card" in cluster.guest(f"{cli} valkey-cli -a secret keys '*-card'"))

    cluster.kubectl("rollout", "restart", "deployment/llm", "--namespace", namespace)
    new = cluster.ready_pod(namespace, "engine", other_than=old["metadata"])
    wait_for(lambda: ask(cluster, new, "stats")["warmed_chunks"] == 32, 120)
    assert ask(cluster, new, "get/a/32") == ask(cluster, new, "stats")["tiers"][0]["read_chunks"] == 32


def test_a_sidecar_for_the_node_outlives_the_engines_pod(cluster, namespace, values):
    cluster.kubectl(
        "label", "namespace", namespace, "--overwrite", "pod-security.kubernetes.io/enforce=privileged"
    )
    values |= {"size": "128Mi", "perNode": {"enabled": True}}
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    old = cluster.ready_pod(namespace, "engine")
    wait_for(lambda: ask(cluster, old, "put/a/8") == [8, True])
    cluster.kubectl("rollout", "restart", "deployment/llm", "--namespace", namespace)
    assert ask(cluster, cluster.ready_pod(namespace, "engine", other_than=old["metadata"]), "get/a/8") == 8


def test_the_patch_gives_an_engine_of_another_user_the_cache(cluster, namespace, images):
    deployment = read("valkey.yaml")[0]
    spec = deployment["spec"]["template"]["spec"]
    spec["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000}
    engine = {"name": "vllm", "image": images["stock"], "command": ENGINE, "args": [], "resources": {}}
    spec["containers"][0] |= engine | {"env": [], "ports": [{"name": "valkey", "containerPort": 8000}]}
    cluster.kubectl("create", "--namespace", namespace, "--filename=-", objects=[deployment])
    patch = (
        (EXAMPLES / "add-sidecar.yaml").read_text().replace("image: kvsidecar", f"image: {images['sidecar']}")
    )
    patch = json.dumps(yaml.safe_load(patch.replace("16Gi", "64Mi").replace("17Gi", "512Mi")))
    cluster.kubectl("patch", "deployment", "valkey", "--namespace", namespace, "--patch", patch)
    pod = cluster.ready_pod(namespace, "valkey")
    assert (ask(cluster, pod, "put/a/8"), ask(cluster, pod, "get/a/8")) == ([8, True], 8)
