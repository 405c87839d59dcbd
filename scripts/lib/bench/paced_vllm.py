"""One connector in a vLLM with 256 requests decoding. It prints its figures as JSON."""

import functools
import gc
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from bench.gil import Holds
from bench.timing import require
from rigs.paced import engine
from rigs.paced.device import DEVICE
from rigs.paced.engine import Engine, prompt

RUNNING, CACHE_TOKENS = 256, 800_000
PROMPTS = (32_000, 200_000)
COPY_STEPS = (0.3, 2.6, 16.4)
ROUNDS, DECODE_STEPS = 5, 256
SCHEDULER_HOOKS = [
    "on_new_request",
    "get_num_new_matched_tokens",
    "update_state_after_alloc",
    "build_connector_meta",
    "update_connector_output",
    "request_finished_all_groups",
    "take_events",
    "has_pending_push_work",
    "has_pending_block_frees",
    "get_kv_connector_stats",
]
WORKER_HOOKS = [
    "handle_preemptions",
    "bind_connector_metadata",
    "start_load_kv",
    "wait_for_save",
    "get_transfer_results",
    "build_connector_worker_meta",
    "get_block_ids_with_load_errors",
]


class Clocks:
    """The CPU time of the engine's thread in some methods, which it puts back when it stops."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._replaced: list[tuple[object, str, object]] = []

    def watch(self, clock: str, owner: object, names: list[str]) -> None:
        for name in names:
            self._replaced.append((owner, name, method := getattr(owner, name)))
            setattr(owner, name, functools.partial(self._timed, clock, method))

    def stop(self) -> None:
        for replaced in self._replaced:
            setattr(*replaced)

    def _timed(self, clock: str, method: Callable[..., Any], *arguments: Any) -> Any:
        start = time.thread_time()
        result = method(*arguments)
        self.seconds[clock] += time.thread_time() - start
        return result


def decode(vllm: Engine) -> dict[str, float]:
    """Milliseconds of CPU in a step. In so many steps each request completes as many chunks."""
    clocks = Clocks()
    clocks.watch("scheduler", vllm.scheduler, ["schedule", "update_from_output"])
    if vllm.scheduler.connector:
        clocks.watch("scheduler hooks", vllm.scheduler.connector, SCHEDULER_HOOKS)
        clocks.watch("worker hooks", get_kv_transfer_group(), WORKER_HOOKS)
    for _ in range(DECODE_STEPS):
        vllm.step()
    clocks.stop()
    seconds = clocks.seconds
    seconds["vLLM's own"] = seconds.pop("scheduler") - seconds["scheduler hooks"]
    return {name: 1000 * total / DECODE_STEPS for name, total in seconds.items()}


def hit(vllm: Engine, tokens: Any) -> float:
    """With no connector it is one in vLLM's own cache."""
    vllm.settle()
    if vllm.scheduler.connector:
        vllm.forget()
    steps, computed = vllm.first_token(tokens)
    require(computed <= 256, f"a hit computed {computed} tokens")
    return steps


def hits(vllm: Engine) -> dict[str, float]:
    steps = {}
    for length in PROMPTS:
        tokens = prompt(length, length)
        vllm.first_token(tokens)
        for DEVICE.copy_steps in COPY_STEPS:
            steps[f"{length:,} tokens, a copy of {DEVICE.copy_steps}"] = median(
                hit(vllm, tokens) for _ in range(ROUNDS)
            )
    return steps


def holds(vllm: Engine) -> dict[str, float]:
    """Each call's longest hold, in ms, while the longest prompt is computed, loaded, held and saved anew."""
    watcher, rounds = Holds(), []
    watcher.watch(vllm.scheduler.connector, SCHEDULER_HOOKS)
    watcher.watch(get_kv_transfer_group(), WORKER_HOOKS)
    watcher.watch_lanes()
    DEVICE.copy_steps = COPY_STEPS[0]
    for seed in range(ROUNDS):
        with watcher.measured() as longest:
            tokens = prompt(seed, PROMPTS[-1])
            vllm.first_token(tokens)
            hit(vllm, tokens)
            vllm.first_token(tokens)
            if client := getattr(vllm.scheduler.connector, "_client", None):
                client.clear_model()
            vllm.first_token(tokens)
            vllm.settle()
        rounds.append(longest)
    return {name: 1000 * median(one[name] for one in rounds) for name in rounds[0]}


def main(transfer: dict[str, Any] | None) -> dict[str, dict[str, float]]:
    with engine.start(transfer, CACHE_TOKENS) as vllm:
        gc.freeze()
        # Their lengths differ, so that their chunks end in different steps.
        for number in range(RUNNING):
            vllm.add(prompt(1000 + number, 512 + number), answer=100_000)
        while sum(request.num_output_tokens > 1 for request in vllm.scheduler.running) < RUNNING:
            vllm.step()
        vllm.settle()
        figures = {"decode": decode(vllm), "hits": hits(vllm)}
        require(len(vllm.scheduler.running) == RUNNING, "a request that was decoding has stopped")
        vllm.abort_all()
        return figures | {"holds": holds(vllm) if transfer else {}}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
