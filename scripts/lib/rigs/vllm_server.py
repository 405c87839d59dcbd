"""A real `vllm serve`, for the tests and the benchmarks."""

import contextlib
import functools
import json
import random
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rigs import vllm_plugin
from rigs.harness import MODEL, eventually, free_port, running

CONNECTOR = {
    "kv_connector": "KVSidecarConnector",
    "kv_connector_module_path": "kvsidecar.engines.vllm",
    "kv_role": "kv_both",
}
_WORDS = "the a of river stone light keeper ship winter harbour old wrote found carried north evening letter"


@functools.cache
def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def long_prompt(tokens: int, seed: int, model: str = MODEL) -> list[int]:
    text = " ".join(random.Random(seed).choices(_WORDS.split(), k=tokens))
    return list(_tokenizer(model).encode(text)[:tokens])


@dataclass
class Answer:
    tokens: list[int]
    cached_tokens: int
    seconds_to_first_token: float


class Server:
    def __init__(
        self, port: int, process: subprocess.Popen[bytes] | None = None, log: Path | None = None
    ) -> None:
        self.port = port
        self._url, self._process, self._log = f"http://127.0.0.1:{port}", process, log

    def wait_until_ready(self, seconds: float = 400) -> None:
        def is_ready() -> bool:
            if self._process and self._log and self._process.poll() is not None:
                raise RuntimeError(f"vLLM did not start:\n{self._log.read_text()[-6000:]}")
            return self.is_ready()

        eventually(is_ready, seconds)

    def reset_own_cache(self) -> None:
        """It needs VLLM_SERVER_DEV_MODE=1, and waits until no transfer holds a block."""

        def reset() -> bool:
            with urllib.request.urlopen(f"{self._url}/reset_prefix_cache", b"", timeout=60) as reply:
                return bool(json.load(reply)["success"])

        eventually(reset)

    def is_ready(self) -> bool:
        try:
            urllib.request.urlopen(f"{self._url}/health", timeout=5).close()
        except OSError:
            time.sleep(0.2)
            return False
        return True

    def post(self, path: str, body: dict[str, Any], request_id: str) -> dict[str, Any]:
        headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
        request = urllib.request.Request(f"{self._url}/v1/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=300) as reply:
            return dict(json.load(reply))

    def metrics(self) -> str:
        with urllib.request.urlopen(f"{self._url}/metrics", timeout=60) as reply:
            return str(reply.read().decode())

    def complete(self, prompt: list[int], max_tokens: int) -> Answer:
        body: dict[str, Any] = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/completions", json.dumps(body).encode(), headers)
        answer, start = Answer([], 0, 0.0), time.perf_counter()
        with urllib.request.urlopen(request, timeout=300) as lines:
            for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                answer.seconds_to_first_token = answer.seconds_to_first_token or time.perf_counter() - start
                answer.tokens += [token for choice in event["choices"] for token in choice["token_ids"]]
                if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                    answer.cached_tokens = details["cached_tokens"]
        return answer


@contextlib.contextmanager
def launch_model(model: str, log: Path, flags: Sequence[str], **environment: str) -> Iterator[Server]:
    """It does not wait for the start, and ends with SIGKILL."""
    port = free_port()
    command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    with running([*command, "--enable-prompt-tokens-details", *flags], log, **environment) as process:
        yield Server(port, process, log)


def launch(
    transfer: dict[str, Any] | None, log: Path, flags: Sequence[str], **environment: str
) -> contextlib.AbstractContextManager[Server]:
    """The tests' model, set up for the CPU."""
    flags = [*flags, "--enforce-eager", "--dtype", "float32", "--gpu-memory-utilization", "0.2"]
    flags += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
    environment = {vllm_plugin.ASYNC: "1", vllm_plugin.SAMPLER: "1"} | environment
    return launch_model(MODEL, log, flags, **environment)


@contextlib.contextmanager
def serve(socket: str, log: Path) -> Iterator[Server]:
    """It ends with SIGKILL."""
    flags = ["--max-model-len", "4608", "--kv-cache-memory-bytes", str(1 << 30)]
    with launch(CONNECTOR, log, flags, KVSIDECAR_SOCKET=socket) as server:
        server.wait_until_ready()
        yield server
