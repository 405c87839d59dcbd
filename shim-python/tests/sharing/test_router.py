"""A prefiller and a decoder of unlike kinds, each a `vllm serve`, behind vllm-router."""

import contextlib
import json
import urllib.request

import pytest
from transformers import AutoTokenizer

from engines import tiny
from rigs import stores, vllm_plugin
from rigs.harness import MODEL, eventually, free_port, running
from rigs.tiered import start_with
from rigs.vllm_server import CONNECTOR, Server, launch_model, long_prompt

BLOCK = 32
FLAGS = ["--enforce-eager", "--dtype=float32", "--max-model-len=1024", "--gpu-memory-utilization=0.05"]
FLAGS += [f"--kv-cache-memory-bytes={16 << 20}", f"--block-size={BLOCK}"]


def complete(server, model, prompt, **more):
    body = {"model": model, "prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": True} | more
    url, headers = f"http://127.0.0.1:{server.port}/v1/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["text"]


@pytest.mark.slow
def test_a_decoder_on_one_rank_computes_one_block_at_most_of_what_two_ranks_have_prefilled(
    make_sidecar, tmp_path
):
    model, tokenizer = str(tmp_path / "model"), AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(model)
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(model)

    def serve(role, sidecar, ranks):
        flags = ["--kv-transfer-config", json.dumps(CONNECTOR | {"kv_role": role}), f"-tp={ranks}"]
        environment = {"KVSIDECAR_SOCKET": sidecar.socket, vllm_plugin.SAMPLER: "1"}
        return stack.enter_context(launch_model(model, tmp_path / role, FLAGS + flags, **environment))

    with contextlib.ExitStack() as stack:
        valkey = stack.enter_context(stores.make("valkey", tmp_path))
        first, second = (start_with(make_sidecar(), valkey.url()) for _ in range(2))
        prefiller, decoder = serve("kv_producer", first, ranks=2), serve("kv_consumer", second, ranks=1)
        prefiller.wait_until_ready()
        decoder.wait_until_ready()
        port, log = free_port(), tmp_path / "router"
        command = ["vllm-router", "--host=127.0.0.1", f"--port={port}", "--vllm-pd-disaggregation"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command += ["--prefill", f"http://127.0.0.1:{prefiller.port}", "--worker-startup-check-interval=1"]
        command += ["--decode", f"http://127.0.0.1:{decoder.port}"]
        router = Server(port, stack.enter_context(running(command, log)), log)
        router.wait_until_ready()

        loaded = 0
        for number, length in enumerate([300, 20, 100, 128, 256, 257, 300, 370, 700]):
            prompt = long_prompt(length, number)
            assert complete(router, model, prompt) == complete(decoder, model, prompt, cache_salt="alone")
            # The first is the proof.
            loaded += (length - 1) // BLOCK * BLOCK if number else 0
            eventually(lambda: second.stats()["hit_tokens"] == loaded)  # noqa: B023
        assert first.stats()["engine_errors"] == second.stats()["engine_errors"] == 0
