"""What an engine's identity costs: taking it beside the engine's start, and a check beside a step."""

import os
import time
from statistics import median
from typing import Any

import torch

from bench.timing import require, timed
from kvsidecar.engines._layer import watch
from rigs import vllm_plugin
from rigs.harness import MODEL, Sidecar
from rigs.vllm_server import CONNECTOR, long_prompt

REQUESTS, ANSWER_TOKENS = 4, 130
STEPS = 500
GPU_STEP_SECONDS = 0.010
# A rank of a 70B model has 80 layers, each with four matrices and two norms.
LAYERS, TENSORS = 80, 6


def main() -> None:
    with Sidecar(size="512MiB") as sidecar:
        in_vllm(sidecar.start())
    at_a_gpus_geometry()


def in_vllm(sidecar: Sidecar) -> None:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    os.environ[vllm_plugin.SAMPLER] = "1"
    began = time.perf_counter()
    from vllm import LLM, SamplingParams

    from kvsidecar.engines.vllm._identity import RunningEngine
    from kvsidecar.engines.vllm._model import LoadedModel

    identifying = time_calls(RunningEngine, "__init__")
    transfer = CONNECTOR | {"kv_connector_extra_config": {"socket": sidecar.socket}}
    sizes = {"max_model_len": 512, "kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.1}
    llm = LLM(
        MODEL, kv_transfer_config=transfer, enforce_eager=True, distributed_executor_backend="uni", **sizes
    )
    start = time.perf_counter() - began
    report("taking the identity, beside vLLM's start", identifying[0], start)

    checks, reports = time_calls(LoadedModel, "check"), time_calls(LoadedModel, "report")
    prompts = [{"prompt_token_ids": long_prompt(130 + 16 * seed, seed)} for seed in range(REQUESTS)]
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    seconds, _ = timed(lambda: llm.generate(prompts, sampling, use_tqdm=False))
    require(sidecar.stats()["chunks"] >= 2 * REQUESTS, "the requests were not saved")
    report(f"watching, beside the steps of {REQUESTS} requests", sum(checks + reports), seconds)
    report("one check, beside their mean step", median(checks), seconds / ANSWER_TOKENS)
    llm.llm_engine.engine_core.shutdown()


def time_calls(owner: type, name: str) -> list[float]:
    """A list that gets the seconds of each call of a method."""
    method = getattr(owner, name)
    seconds: list[float] = []

    def timing(*arguments: Any) -> Any:
        took, result = timed(method, *arguments)
        seconds.append(took)
        return result

    setattr(owner, name, timing)
    return seconds


def at_a_gpus_geometry() -> None:
    """On a GPU the gathering is the device's work, so the host's share is what a check of few words takes."""
    model = torch.nn.ParameterList(torch.zeros(1) for _ in range(LAYERS * TENSORS))
    weights = watch.Watch(watch.parameters(model))
    checks = []
    for _ in range(STEPS):
        began = time.perf_counter()
        while time.perf_counter() < began + GPU_STEP_SECONDS:
            pass
        if weights.is_due():
            checks.append(timed(lambda: require(weights.check().passed(), "a check failed"))[0])
    report("watching 480 tensors, beside decode steps that all save", sum(checks) / STEPS, GPU_STEP_SECONDS)
    report("one check of them, as for a hit or a prompt", median(checks), GPU_STEP_SECONDS)


def report(name: str, seconds: float, yardstick: float) -> None:
    print(
        f"{name:56}{seconds * 1e3:10.3f} ms of {yardstick * 1e3:8.0f} ms{seconds / yardstick:8.2%}",
        flush=True,
    )
