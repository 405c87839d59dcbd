"""examples/docker-compose.yml, with this machine's vLLM and Valkey in an image that lacks the shim."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants, snapshot_download

from deploy.images import Images, inspect, run
from rigs.harness import MODEL, ROOT, eventually, free_port
from rigs.vllm_server import Server, long_prompt

COMPOSE = Path(os.environ["KVSIDECAR_DEV_DEPLOY_TOOLS"], "bin/docker-compose")
TOKENS, CACHED = 300, 256


def local_images(sidecar, base):
    """All that the test changes in the example: where the programs and the model come from."""

    def borrowing(*paths, **variables):
        return {
            "image": base,
            "volumes": [f"{path}:{path}:ro" for path in (sys.prefix, *paths)],
            "environment": {"PATH": f"{sys.prefix}/bin:/bin", **variables},
        }

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    # vLLM's own image has Triton for the CPU. Here the V2 model runner's kernels are interpreted.
    triton = os.environ["KVSIDECAR_DEV_TRITON"]
    example = yaml.safe_load((ROOT / "examples/docker-compose.yml").read_text())
    engine = borrowing(
        triton,
        constants.HF_HUB_CACHE,
        sys.pycache_prefix,
        PYTHONPATH=f"{example['services']['engine']['environment']['PYTHONPATH']}:{triton}",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        PYTHONPYCACHEPREFIX=sys.pycache_prefix,
        HF_HUB_CACHE=constants.HF_HUB_CACHE,
        HF_HUB_OFFLINE="1",
        VLLM_TARGET_DEVICE="cpu",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        # One process less to start, and one thread each, as two engines run side by side.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        OMP_NUM_THREADS="1",
    )
    pair = {"sidecar": {"image": sidecar}, "engine": engine}
    others = {"shim": {"image": sidecar}, "valkey": borrowing()}
    return {"services": pair | {f"{name}-2": pair[name] for name in pair} | others}


class Example:
    def __init__(self, override):
        self.ports = {"engine": free_port(), "engine-2": free_port()}
        self._command = [COMPOSE, "--project-name", f"kvsidecar-test-{uuid.uuid4().hex[:8]}"]
        self._command += ["--file", ROOT / "examples/docker-compose.yml", "--file", override]
        self._variables = {"PORT": str(self.ports["engine"]), "PORT_2": str(self.ports["engine-2"])}

    def __call__(self, *arguments):
        return run(*self._command, *arguments, env=os.environ | self._variables | {"MODEL": MODEL})

    def container(self, service):
        return inspect(self("ps", "--all", "--quiet", service))

    def stats(self, service):
        return json.loads(self("exec", "-T", service, "kvsidecar", "stats", "--json"))

    def wait_until_healthy(self, service):
        eventually(lambda: self.container(service)["State"]["Health"]["Status"] == "healthy", 120)

    def engine(self, service):
        server, name = Server(self.ports[service]), self.container(service)["Id"]
        eventually(lambda: server.is_ready() or inspect(name)["RestartCount"], 600)
        assert server.is_ready(), f"{service} has crashed"
        return server


@pytest.fixture(scope="module")
def images():
    with Images() as images:
        yield images.sidecar(), images.thin_base()


@pytest.fixture
def compose(images, tmp_path):
    (tmp_path / "local.json").write_text(json.dumps(local_images(*images)))
    compose = Example(tmp_path / "local.json")
    try:
        yield compose
        print(compose("--profile", "shared", "logs", "--tail", "80"))
    finally:
        compose("--profile", "shared", "down", "--volumes", "--timeout", "0")


def test_the_sidecars_image_is_small_and_has_no_shell(images):
    assert inspect(images[0])["Size"] < 48 << 20
    shell = ["docker", "run", "--rm", "--network=none", "--entrypoint=/bin/sh", images[0]]
    assert "no such file" in subprocess.run(shell, capture_output=True, text=True).stderr


def assert_confined(containers):
    for container in containers:
        status = Path(f"/proc/{container['State']['Pid']}/status").read_text()
        fields = {
            name: value.split() for name, _, value in (line.partition(":") for line in status.split("\n"))
        }
        assert "0" not in fields["Uid"] + fields["Gid"]
        assert int(fields["CapBnd"][0], 16) == 0 and fields["NoNewPrivs"] == ["1"]
    processes = [os.getpid(), *(container["State"]["Pid"] for container in containers)]
    for kind in ("ipc", "pid", "net", "mnt"):
        assert len({os.readlink(f"/proc/{process}/ns/{kind}") for process in processes}) == len(processes)


def test_the_cache_outlives_each_container_and_reaches_the_second_pair(compose):
    # Each engine process is asked a prompt only once, so that no hit comes from vLLM's own cache.
    prompts = [long_prompt(TOKENS, seed) for seed in range(3)]
    compose("up", "--detach", "--no-build")
    assert sorted(compose("ps", "--services").split()) == ["engine", "sidecar"]
    engine = compose.engine("engine")
    cold = [engine.complete(prompt, 4) for prompt in prompts[:2]]
    # The fifth is the engine's description.
    eventually(lambda: compose.stats("sidecar")["chunks"] == 5)

    compose("--profile", "shared", "up", "--detach", "--no-build")
    eventually(lambda: compose.stats("sidecar")["tiers"][0]["up"], 60)

    def assert_hit(engine, index):
        answer = engine.complete(prompts[index], 4)
        assert (answer.cached_tokens, answer.tokens) == (CACHED, cold[index].tokens)

    compose("restart", "--timeout", "0", "engine")
    engine = compose.engine("engine")
    assert_hit(engine, 0)

    # The second pool warms until its engine has come, so only a later prompt must be fetched for its hit.
    second = compose.engine("engine-2")
    cold.append(engine.complete(prompts[2], 4))
    eventually(lambda: compose.stats("sidecar")["chunks"] == 7)
    eventually(lambda: compose.stats("sidecar")["tiers"][0]["queued_chunks"] == 0)
    assert [answer.cached_tokens for answer in cold] == [0, 0, 0]
    assert_hit(second, 2)
    (traffic,) = compose.stats("sidecar-2")["traffic"]
    assert [source["hit_chunks"] for source in traffic["sources"]] == [0, 2]
    assert_confined(
        [compose.container(name) for name in ("engine", "sidecar", "engine-2", "sidecar-2", "valkey")]
    )

    # Without Valkey, a hit can only come from the pool.
    compose("kill", "valkey", "sidecar")
    assert len(engine.complete(long_prompt(TOKENS, 3), 4).tokens) == 4
    compose("start", "sidecar")
    compose.wait_until_healthy("sidecar")
    eventually(lambda: compose.stats("sidecar")["clients"] == 2)
    assert_hit(engine, 1)
