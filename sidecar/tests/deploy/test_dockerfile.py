"""Every stage of sidecar/Dockerfile, on a Debian from debootstrap. Run it with `-m slow`."""

import json
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import tomllib

from deploy.images import DOCKERFILE, Images, inspect, run
from deploy.manifests import command_of, config_of, pods, read, render, sidecar_of
from rigs.harness import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PUT = "import kvsidecar; c = kvsidecar.Client(); print(c.put([bytes(32)], [b'kv' * 99]), c.flush())"
GET = "import kvsidecar; b = bytearray(198); kvsidecar.Client().get_into([bytes(32)], [b]); print(b.decode())"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("debian")
    root.chmod(0o755)
    run("debootstrap", "--variant=minbase", "bookworm", root)
    # A mirror of the registries may have a CA of its own.
    shutil.copytree("/usr/local/share/ca-certificates", root / "usr/local/share/ca-certificates")
    variables = [
        "ENV PATH=/rust/bin:/usr/local/bin:/usr/sbin:/usr/bin",
        "ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt",
    ]
    with Images() as images:
        debian = images.load({".": root}, *variables)
        toolchain = Path(run("rustc", "--print", "sysroot"))
        files = {".": root, "/rust/bin": toolchain / "bin", "/rust/lib": toolchain / "lib"}
        rust = images.build(
            f"FROM {images.load(files, *variables)}\nENV CARGO_PROFILE_RELEASE_OPT_LEVEL=0\n"
            "RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++",
            "--network=host",
        )
        shutil.rmtree(root)

        def build(*flags, engine=debian):
            bases = {"RUST_IMAGE": rust, "DEBIAN_IMAGE": debian, "ENGINE_IMAGE": engine}
            return images.build(DOCKERFILE.read_text(), "--network=host", *flags, **bases)

        mooncake = build("--target=mooncake")
        # Any image with Python can stand for an engine's.
        engine = build("--target=engine", engine=mooncake)
        yield {"default": build(engine=mooncake), "mooncake": mooncake, "engine": engine}


class Network:
    """Confined containers on a private network."""

    def __init__(self):
        self.name, self.containers = f"kvsidecar-test-{uuid.uuid4().hex[:8]}", []
        run("docker", "network", "create", "--internal", self.name)

    def start(self, alias, image, command, variables):
        flags = ["--detach", "--read-only", "--cap-drop=ALL", "--ipc=shareable"]
        flags += [f"--network={self.name}", f"--network-alias={alias}"]
        flags += [f"--env={name}={value}" for name, value in variables.items()]
        self.containers.append(run("docker", "run", *flags, "--entrypoint", command[0], image, *command[1:]))
        return self.containers[-1]


@pytest.fixture
def network():
    network = Network()
    yield network
    for container in network.containers:
        subprocess.run(["docker", "logs", "--tail=30", container])
        run("docker", "rm", "--force", container)
    run("docker", "network", "rm", network.name)


def beside(sidecar, image, script):
    """Runs Python with the sidecar's /dev/shm, as in a pod."""
    eventually(lambda: inspect(sidecar)["State"]["Health"]["Status"] == "healthy", 60)
    flags = ["--rm", "--network=none", f"--ipc=container:{sidecar}", "--entrypoint=python3"]
    return run("docker", "run", *flags, image, "-c", script)


def test_the_engines_image_reaches_the_default_images_sidecar(built, network):
    assert inspect(built["default"])["Config"]["Cmd"] == ["serve"]
    sidecar = network.start("sidecar", built["default"], ["kvsidecar", "serve"], {"KVSIDECAR_SIZE": "16Mi"})
    assert beside(sidecar, built["engine"], PUT) == "1 True"
    assert beside(sidecar, built["engine"], GET) == "kv" * 99


def test_two_sidecars_share_through_the_mooncake_examples_containers(built, network):
    chart = render({"size": "16Mi", "tiers": ["mooncake://mooncake-master:50051"]})
    made = pods(read("mooncake.yaml") + chart)
    for name in ("mooncake-master", "mooncake-memory"):
        command, variables = command_of(made[name]["spec"]["containers"][0], pod_ip=name)
        network.start(name, built["mooncake"], [word.replace("32GB", "256MB") for word in command], variables)

    def start(name):
        arguments, variables = command_of(sidecar_of(made["engine"]), pod_ip=name)
        # No kubelet mounts the config file here.
        variables |= {"KVSIDECAR_CONFIG": "", "KVSIDECAR_TIER": tomllib.loads(config_of(chart))["tier"][0]}
        sidecar = network.start(name, built["mooncake"], ["kvsidecar", *arguments], variables)
        eventually(lambda: inspect(sidecar)["State"]["Health"]["Status"] == "healthy", 60)
        stats = ["docker", "exec", sidecar, "kvsidecar", "stats", "--json"]
        eventually(lambda: json.loads(run(*stats))["tiers"][0]["up"], 60)
        return sidecar

    first, second = start("first"), start("second")
    assert beside(first, built["engine"], PUT) == "1 True"
    assert beside(second, built["engine"], GET) == "kv" * 99
