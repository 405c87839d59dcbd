"""Several `vllm serve` at once: examples/fleet.sh, and one engine on two nodes. Run them with `-m slow`."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import kvsidecar
from engines import tiny
from rigs import vllm_plugin
from rigs.harness import BINARY, MODEL, ROOT, eventually, running
from rigs.network import NODES, own_loopback, two_nodes
from rigs.vllm_server import CONNECTOR, Server, launch_model, long_prompt

pytestmark = pytest.mark.slow

BLOCK = 32
FLAGS = ["--enforce-eager", "--dtype=float32", "--max-model-len=1024", "--gpu-memory-utilization=0.05"]
# vLLM's own cache has room for 1,152 tokens.
FLAGS += [f"--kv-cache-memory-bytes={1152 << 12}", "--enable-prompt-tokens-details"]
ENVIRONMENT = {vllm_plugin.SAMPLER: "1", "VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@pytest.fixture
def model(tmp_path):
    """The test runs on a loopback of its own, so the tokenizer is fetched first."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(tmp_path / "model")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    long_prompt(1, 0)
    with own_loopback():
        yield str(tmp_path / "model")


@contextlib.contextmanager
def example(mode, model, folder, log):
    """The example's process, and a client of each of its sidecars."""
    sizes = {"FOLDER": str(folder), "SIZE": "512MiB", "BLOCK_SIZE": str(BLOCK)}
    command = [ROOT / "examples/fleet.sh", mode, model, *FLAGS]
    with running(command, log, **ENVIRONMENT, **sizes) as process:
        for port in (8100, 8101, 8000):
            Server(port, process, log).wait_until_ready()
        with kvsidecar.Client(f"{folder}/0.sock") as first, kvsidecar.Client(f"{folder}/1.sock") as second:
            yield process, [first, second]


def complete(port, model, prompt, rank=None, **more):
    body = {"model": model, "prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": True} | more
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    headers |= {"X-data-parallel-rank": str(rank)} if rank is not None else {}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["text"]


def test_behind_a_proxy_the_decoder_gives_one_engines_tokens_and_computes_one_block_at_most(
    model, make_sidecar, tmp_path
):
    with example("split", model, make_sidecar().directory, tmp_path / "log") as (_, (_, decoder)):
        for seed in range(100):
            prompt, before = long_prompt(20 + 3 * seed, seed), decoder.stats()["hit_tokens"]
            answer = complete(8000, model, prompt)
            loaded = before + (len(prompt) - 1) // BLOCK * BLOCK
            eventually(lambda: decoder.stats()["hit_tokens"] == loaded)  # noqa: B023
            assert answer == complete(8100, model, prompt, cache_salt="alone")
        assert decoder.stats()["engine_errors"] == 0


def test_the_router_picks_the_replica_whose_sidecar_has_the_prefix_also_after_it_is_restarted(
    model, make_sidecar, tmp_path
):
    fresh = itertools.count(100)

    def hits():
        return [sidecar.stats()["hit_tokens"] for sidecar in sidecars]

    def assert_routed_to_the_owners(prompts):
        # These push all else out of each replica's own cache. Their tenants must not make the router forget.
        for port, tenant in zip((8100, 8101, 8100, 8101), "aabb", strict=True):
            complete(port, model, long_prompt(800, next(fresh)), kv_transfer_params={"tenant": tenant})
        for owner, prompt in prompts:
            expected = hits()
            expected[owner] += 256
            complete(8000, model, prompt)
            eventually(lambda: hits() == expected)  # noqa: B023

    with example("routed", model, make_sidecar().directory, tmp_path / "log") as (process, sidecars):
        # The router is ready before it has subscribed, and nothing shows when it has.
        time.sleep(5)
        # Neither taking turns nor staying with one replica gives this order.
        owners = [1, 1, 0, 1, 0, 0, 0, 1]
        prompts = [(owner, long_prompt(300, seed)) for seed, owner in enumerate(owners)]
        for owner, prompt in prompts:
            complete(8100 + owner, model, prompt)
        assert_routed_to_the_owners(prompts)

        *_, router = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(router), signal.SIGKILL)
        eventually(lambda: not Server(8000).is_ready())
        Server(8000).wait_until_ready()
        # An engine repeats what its pool holds once a minute, in a step.
        for _ in range(14):
            time.sleep(5)
            for port in (8100, 8101):
                complete(port, model, [1])
        assert_routed_to_the_owners(prompts)


def test_an_engine_on_two_nodes_hits_after_a_restart_and_computes_what_one_node_has_lost(model, tmp_path):
    log, prompt = tmp_path / "log", long_prompt(400, 0)
    serve = ["vllm", "serve", model, *FLAGS, "--kv-transfer-config", json.dumps(CONNECTOR), "--port=8100"]
    serve += ["--tensor-parallel-size=2", "--nnodes=2", f"--master-addr={NODES[0]}"]
    sidecar = [BINARY, "serve", "--pool=/dev/shm/pool", "--size=64MiB", "--http=off"]
    environment = ENVIRONMENT | {"KVSIDECAR_SOCKET": "/dev/shm/socket", "GLOO_SOCKET_IFNAME": "node"}

    @contextlib.contextmanager
    def engine():
        with contextlib.ExitStack() as stack:
            for rank in (1, 0):
                command = [*nodes[rank], *serve, f"--node-rank={rank}", *["--headless"] * rank]
                process = stack.enter_context(running(command, log, **environment, VLLM_HOST_IP=NODES[rank]))
            server = Server(8100, process, log)
            server.wait_until_ready()
            yield server

    def ask(node, *arguments):
        command = [*node, BINARY, *arguments, "--socket=/dev/shm/socket"]
        return subprocess.check_output(command)

    def chunks():
        return [json.loads(ask(node, "stats", "--json"))["chunks"] for node in nodes]

    with two_nodes() as nodes, contextlib.ExitStack() as sidecars:
        for node in nodes:
            sidecars.enter_context(running([*node, *sidecar], log, **environment))
        with engine() as server:
            cold = server.complete(prompt, 4)
            eventually(lambda: chunks() == [3, 3])
        with engine() as server:
            answers = [server.complete(prompt, 4)]
            ask(nodes[1], "clear")
            for _ in range(2):
                server.reset_own_cache()
                answers.append(server.complete(prompt, 4))
                eventually(lambda: chunks() == [3, 3])
    assert [answer.cached_tokens for answer in (cold, *answers)] == [0, 384, 0, 384]
    assert all(answer.tokens == cold.tokens for answer in answers)


def test_data_parallel_ranks_share_their_chunks(model, sidecar, tmp_path):
    flags = [*FLAGS, "--kv-transfer-config", json.dumps(CONNECTOR), "--data-parallel-size=2"]
    prompt = long_prompt(300, 0)
    # With this set, vLLM no longer wants a NUMA node for each rank.
    environment = ENVIRONMENT | {"KVSIDECAR_SOCKET": sidecar.socket, "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with launch_model(model, tmp_path / "log", flags, **environment) as server:
        server.wait_until_ready()
        first = complete(server.port, model, prompt, rank=0)
        # The third is the engine's description.
        eventually(lambda: sidecar.stats()["chunks"] == 3)
        assert complete(server.port, model, prompt, rank=1) == first
        eventually(lambda: sidecar.stats()["hit_tokens"] == 256)
