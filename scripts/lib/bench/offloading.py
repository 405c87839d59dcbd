"""`vllm serve` with kvsidecar and with vLLM's own offloading, one after the other, on the same prompts.

Before each hit the engine's own prefix cache is emptied, so that the whole prefix is loaded from host memory.
"""

import argparse
import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bench.timing import require, timed
from rigs.harness import Sidecar, eventually
from rigs.vllm_server import CONNECTOR, Server, launch_model, long_prompt

OURS, THEIRS = "kvsidecar", "offloading"
# A hit may leave this many of a prompt's tokens to compute.
UNCACHED_TOKENS = 256
Samples = dict[str, list[float]]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/bench-offloading",
        description=__doc__,
        epilog="Other flags go to vllm serve.",
        allow_abbrev=False,
    )
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=32_000, help="in each prompt (default: 32000)")
    parser.add_argument("--prompts", type=int, default=4, help="how many (default: 4)")
    parser.add_argument("--rounds", type=int, default=5, help="of hits on each prompt (default: 5)")
    parser.add_argument("--gib", type=int, default=64, help="of host memory for each side (default: 64)")
    parser.add_argument("--only", choices=[OURS, THEIRS], help="run one side")
    options, flags = parser.parse_known_args()
    flags += ["--max-model-len", str(options.tokens + 64)]
    prompts = [long_prompt(options.tokens, seed, options.model) for seed in range(options.prompts)]

    results = {}
    for side in [options.only] if options.only else [THEIRS, OURS]:
        with serving(side, options.model, options.gib, flags) as server:
            server.complete(long_prompt(UNCACHED_TOKENS, -1, options.model), 2)
            results[side] = measure(side, server, prompts, options.rounds)

    print(f"{'median, ms':28}" + "".join(f"{side:>12}" for side in results) + f"{'ratio':>8}")
    for row in next(iter(results.values())):
        times = [1000 * median(samples[row]) for samples in results.values()]
        ratio = f"{times[1] / times[0]:8.2f}" if len(times) == 2 else ""
        print(f"{row:28}" + "".join(f"{time:12.1f}" for time in times) + ratio)


@contextlib.contextmanager
def serving(side: str, model: str, gib: int, flags: list[str]) -> Iterator[Server]:
    with Sidecar(size=f"{gib}GiB") as sidecar:
        if side == OURS:
            sidecar.start()
            eventually(lambda: sidecar.stats()["capacity_bytes"] == gib << 30, 600)
            flags = [*flags, "--kv-transfer-config", json.dumps(CONNECTOR)]
        else:
            flags = [*flags, "--kv-offloading-backend", "native", "--kv-offloading-size", str(gib)]
        log = Path(sidecar.directory, "vllm.log")
        with launch_model(
            model, log, flags, KVSIDECAR_SOCKET=sidecar.socket, VLLM_SERVER_DEV_MODE="1"
        ) as server:
            server.wait_until_ready(3600)
            yield server


def measure(side: str, server: Server, prompts: list[list[int]], rounds: int) -> Samples:
    samples: Samples = defaultdict(list)

    def hit(prompt: list[int]) -> float:
        answer = server.complete(prompt, 1)
        require(answer.cached_tokens >= len(prompt) - UNCACHED_TOKENS, f"{side} missed: raise --gib")
        return answer.seconds_to_first_token

    for prompt in prompts:
        samples["first token, cold"].append(server.complete(prompt, 1).seconds_to_first_token)
    for _ in range(rounds):
        server.reset_own_cache()
        samples["first token, a hit"] += map(hit, prompts)
        server.reset_own_cache()
        with ThreadPoolExecutor(len(prompts)) as clients:
            samples["all the hits at once"].append(timed(lambda: list(clients.map(hit, prompts)))[0])
    return samples


if __name__ == "__main__":
    main()
