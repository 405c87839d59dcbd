"""The chart and the patch under a real kubelet, on an IPv6-only network, at the `restricted` level."""

import json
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
    name = cluster.kubectl.namespace()
    yield name
    cluster.kubectl("delete", "deployments,daemonsets", "--all", "--namespace", name)
    cluster.kubectl("delete", "pods", "--all", "--namespace", name, "--grace-period=1")


@pytest.fixture
def values(images):
    resources = {"requests": {"cpu": "100m", "memory": "64Mi"}}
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


def start_valkey(cluster, namespace, images, tls=False):
    """Its address, since the node has no kube-proxy and no DNS. Its password is `secret`."""
    valkey = read("valkey.yaml")[0]
    spec = valkey["spec"]["template"]["spec"]
    (server,) = spec["containers"]
    server |= {"image": images["stock"], "resources": {}}
    if tls:
        flags = "--port 0 --tls-port 6379 --tls-auth-clients no"
        flags += " --tls-cert-file /tls/tls.crt --tls-key-file /tls/tls.key"
        server["args"] += flags.split()
        server["volumeMounts"] = [{"name": "tls", "mountPath": "/tls"}]
        spec["volumes"] = [{"name": "tls", "secret": {"secretName": "valkey-tls"}}]
    secret = ["secret", "generic", "valkey-password", "--from-literal=VALKEY_PASSWORD=secret"]
    cluster.kubectl("create", *secret, "--namespace", namespace)
    cluster.kubectl("create", "--namespace", namespace, "--filename=-", objects=[valkey])
    return f"[{cluster.ready_pod(namespace, 'valkey')['status']['podIP']}]:6379"


def upgraded(cluster, pod, values):
    """The pod that takes this one's place, and its GPU."""
    namespace = pod["metadata"]["namespace"]
    cluster.helm("upgrade", "llm", CHART, "--namespace", namespace, values=values)
    return cluster.ready_pod(namespace, "engine", other_than=pod["metadata"])


def test_an_upgrade_with_no_spare_gpu_ends_and_starts_warm_from_valkey(cluster, namespace, values, images):
    values |= {
        "size": "128Mi",
        "tiers": [f"valkey://{start_valkey(cluster, namespace, images)}?password_env=VALKEY_PASSWORD"],
        "secrets": ["valkey-password"],
    }
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    old = cluster.ready_pod(namespace, "engine")
    gpus = json.loads(cluster.kubectl("get", "node", "guest", "--output=json"))["status"]["allocatable"]
    assert old["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == gpus["nvidia.com/gpu"]
    assert ask(cluster, old, "put/a/32") == [32, True]

    new = upgraded(cluster, old, values | {"size": "192Mi"})
    wait_for(lambda: ask(cluster, new, "stats")["warmed_chunks"] == 32, 120)
    assert ask(cluster, new, "get/a/32") == ask(cluster, new, "stats")["tiers"][0]["read_chunks"] == 32


def test_an_upgrade_changes_a_quota_and_adds_a_tier_in_the_running_pod(
    cluster, namespace, values, images, tmp_path
):
    certificate, key = tmp_path / "ca.crt", tmp_path / "key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=valkey -addext subjectAltName=DNS:valkey"
    run(*request.split(), "-addext", "basicConstraints=CA:FALSE", "-out", certificate, "-keyout", key)
    secret = "create", "secret", "--namespace", namespace
    cluster.kubectl(*secret, "tls", "valkey-tls", f"--cert={certificate}", f"--key={key}")
    address = start_valkey(cluster, namespace, images, tls=True)
    values |= {"size": "64Mi", "maxSize": "256Mi", "settings": {"quota": ["a=16Mi"]}}
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    pod = cluster.ready_pod(namespace, "engine")
    assert ask(cluster, pod, "put/a/32") == [32, True]

    def upgrade(quota, tier):
        settings = {"quota": [f"a={quota}Mi"], "tier-key-file": "/etc/kvsidecar/keys"}
        tier += "ca_file=/etc/kvsidecar/ca.crt&server_name=valkey"
        changes = {"size": "256Mi", "settings": settings, "tiers": [tier]}
        cluster.helm("upgrade", "llm", CHART, "--namespace", namespace, values=values | changes)

        def has_arrived():
            stats = ask(cluster, pod, "stats")
            quotas = stats and {tenant["name"]: tenant["quota_bytes"] for tenant in stats["tenants"]}
            return quotas and quotas["a"] == quota << 20 and stats["tiers"][0]["up"] and stats

        return wait_for(has_arrived, 180)

    files = [
        f"--from-file={certificate}",
        "--from-literal=password=secret",
        f"--from-literal=keys={'ab' * 32}",
    ]
    cluster.kubectl(*secret, "generic", "llm-kvsidecar-files", *files)
    stats = upgrade(32, f"valkeys://{address}?password_file=/etc/kvsidecar/password&")
    assert stats["size_bytes"] == 256 << 20 and stats["tiers"][0]["encrypted"]
    assert ask(cluster, pod, "put/b/64") == [64, True]
    assert ask(cluster, pod, "stats")["tiers"][0]["written_chunks"] >= 64
    # The settings then move from the ConfigMap to a Secret.
    upgrade(48, f"valkeys://:secret@{address}?")
    assert "llm-kvsidecar" not in cluster.kubectl("get", "configmaps", "--namespace", namespace)

    assert (ask(cluster, pod, "get/a/32"), ask(cluster, pod, "get/b/64")) == (32, 64)
    now = cluster.ready_pod(namespace, "engine")
    for name in ("engine", "kvsidecar"):
        assert (container_id(now, name), container(now, name)["restartCount"]) == (container_id(pod, name), 0)


def test_a_replaced_pod_of_any_user_hits_from_its_disk_under_a_quota(cluster, namespace, values):
    hard = "--hard=requests.cpu=1,requests.memory=2Gi,limits.cpu=5,limits.memory=2Gi"
    cluster.kubectl("create", "quota", "all", hard, "--namespace", namespace)
    quota = "get", "quota", "all", "--namespace", namespace, "--output=jsonpath={.status.used.limits\\.cpu}"
    wait_for(lambda: cluster.kubectl(*quota) == "0")
    volume, folder = cluster.claim(namespace)
    values |= read("openshift-values.yaml")[0] | {
        "size": "128Mi",
        "disk": {"size": "256Mi", "volume": volume},
    }
    # An emulated machine reads only a few chunks in the default second.
    values["settings"] = {"tier-deadline": "30s"}
    # OpenShift's admission adds these two. The user is in no image, so its group is 0.
    values["podSecurityContext"] |= {"runAsUser": 1000680000, "fsGroup": 1000680000}
    values["engine"]["resources"]["limits"] = {"cpu": 1, "memory": "512Mi"}
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    old = cluster.ready_pod(namespace, "engine")
    assert cluster.kubectl(*quota) == "5"
    wait_for(lambda: ask(cluster, old, "stats")["tiers"][0]["up"])
    assert ask(cluster, old, "put/a/32") == [32, True]
    assert cluster.guest(f"stat -c %u {folder}/tier").strip() == "1000680000"

    new = upgraded(cluster, old, values | {"podAnnotations": {"release": "2"}})
    wait_for(lambda: ask(cluster, new, "stats")["tiers"][0]["up"])
    assert ask(cluster, new, "stats")["chunks"] == 0
    assert ask(cluster, new, "get/a/32") == ask(cluster, new, "stats")["tiers"][0]["read_chunks"] == 32


def test_a_new_pod_leaves_the_weights_on_a_volume_untouched(cluster, namespace, values):
    values["engine"]["home"], folder = cluster.claim(namespace)
    values["size"] = "64Mi"
    cluster.helm("install", "llm", CHART, "--namespace", namespace, values=values)
    pod = cluster.ready_pod(namespace, "engine")
    inside = f"ctr --namespace k8s.io tasks exec --exec-id download {container_id(pod, 'engine')}"
    cluster.guest(f'''{inside} python3 -c "open('/home/engine/weights', 'w')"''')
    ctime = f"stat -c %z {folder}/weights"
    downloaded = cluster.guest(ctime)

    pod = upgraded(cluster, pod, values | {"podAnnotations": {"release": "2"}})
    assert cluster.guest(ctime) == downloaded
    # Kubernetes' own default does touch them.
    upgraded(cluster, pod, values | {"podSecurityContext": {"fsGroupChangePolicy": None}})
    assert cluster.guest(ctime) != downloaded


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
    engine = {"name": "vllm", "image": images["stock"], "command": ENGINE, "args": []}
    engine["resources"] = {"limits": {"cpu": "500m", "memory": "256Mi"}}
    spec["containers"][0] |= engine | {"env": [], "ports": [{"name": "valkey", "containerPort": 8000}]}
    cluster.kubectl("create", "--namespace", namespace, "--filename=-", objects=[deployment])
    patch = (
        (EXAMPLES / "add-sidecar.yaml").read_text().replace("image: kvsidecar", f"image: {images['sidecar']}")
    )
    patch = json.dumps(
        yaml.safe_load(patch.replace("16Gi", "64Mi").replace("17Gi", "512Mi").replace('"2"', '"1"'))
    )
    cluster.kubectl("patch", "deployment", "valkey", "--namespace", namespace, "--patch", patch)
    pod = cluster.ready_pod(namespace, "valkey")
    assert pod["status"]["qosClass"] == "Guaranteed"
    assert (ask(cluster, pod, "put/a/8"), ask(cluster, pod, "get/a/8")) == ([8, True], 8)
