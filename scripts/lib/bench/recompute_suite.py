"""The first token in `vllm serve` from a far Valkey, beside always loading and never loading."""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from bench.timing import require
from bench.vllm_engines import REST_SECONDS
from rigs import stores, vllm_plugin
from rigs.harness import Sidecar, eventually
from rigs.tiered import link_to, start_with
from rigs.vllm_server import CONNECTOR, Server, launch, long_prompt

LENGTHS, ROUND_TRIPS, BANDWIDTHS, ROUNDS = (140, 520, 2060), (0.002, 0.1, 0.5), (5e6, 125e6), 3
POOL = 256 << 20
FLAGS = ["--max-model-len", "2304", "--kv-cache-memory-bytes", str(256 << 20)]
ENVIRONMENT = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "1", "VLLM_SERVER_DEV_MODE": "1"}
OURS, ALWAYS, NEVER = "ours", "always", "never"


def start(stack: contextlib.ExitStack, sidecar: Sidecar, name: str) -> Server:
    """The engine that always loads has a plug-in that makes computing look endless."""
    transfer = CONNECTOR | {"kv_connector_extra_config": {"socket": sidecar.socket, "audit": 0}}
    environment = ENVIRONMENT | ({vllm_plugin.ALWAYS_LOAD: "1"} if name == ALWAYS else {})
    log = sidecar.directory / f"{name}.log"
    return stack.enter_context(launch(None if name == NEVER else transfer, log, FLAGS, **environment))


def first_token(server: Server, sidecar: Sidecar, prompt: list[int]) -> tuple[float, int]:
    """With the engine's own cache and the pool empty."""
    server.reset_own_cache()
    with sidecar.client() as client:
        eventually(lambda: client.reserve([POOL]) and client.stats()["chunks"] == 0, 120)
    time.sleep(REST_SECONDS)
    answer = server.complete(prompt, 1)
    return answer.seconds_to_first_token, answer.cached_tokens


def main() -> None:
    with contextlib.ExitStack() as stack:
        rig: Any = stack.enter_context(
            stores.make("valkey", Path(stack.enter_context(tempfile.TemporaryDirectory())))
        )
        link, url = link_to(rig)
        stack.enter_context(link)
        sidecar = stack.enter_context(start_with(Sidecar(size=POOL), rig.url()))
        servers = {name: start(stack, sidecar, name) for name in (OURS, ALWAYS, NEVER)}
        for server in servers.values():
            server.wait_until_ready()
            server.complete(long_prompt(20, 0), 1)
        # Computing each prompt stores it, and tells the engine its prefill rate.
        prompts = [long_prompt(length, length) for length in LENGTHS]
        never = {}
        for prompt in prompts:
            first_token(servers[OURS], sidecar, prompt)
            with sidecar.client() as client:
                require(client.flush(120), "the chunks were not written")
            never[len(prompt)] = median(
                first_token(servers[NEVER], sidecar, prompt)[0] for _ in range(ROUNDS)
            )

        print(f"\nSeconds to the first token, the median of {ROUNDS}. The ratio is ours over the better one.")
        print(f"{'':34}{NEVER:>8}{ALWAYS:>8}{OURS:>8}{'loaded':>8}{'ratio':>8}")
        for link.round_trip, link.bandwidth in itertools.product(ROUND_TRIPS, BANDWIDTHS):
            # A new sidecar knows nothing of the link. One load teaches it.
            sidecar.stop()
            start_with(sidecar, f"{url}?mode=read")
            eventually(lambda: sidecar.stats()["clients"] >= 4, 60)
            first_token(servers[ALWAYS], sidecar, prompts[1])
            for prompt in prompts:
                ours = [first_token(servers[OURS], sidecar, prompt) for _ in range(ROUNDS)]
                always = [first_token(servers[ALWAYS], sidecar, prompt)]
                # One that is far behind needs no more rounds.
                while len(always) < ROUNDS and always[0][0] < 1.5 * never[len(prompt)]:
                    always.append(first_token(servers[ALWAYS], sidecar, prompt))
                require(all(hit == len(prompt) // 128 * 128 for _, hit in always), "it did not always load")
                seconds = [never[len(prompt)], *(median(one for one, _ in runs) for runs in (always, ours))]
                way = f"{link.round_trip * 1e3:.0f} ms, {link.bandwidth * 8e-6:.0f} Mbit/s"
                name = f"{len(prompt)} tokens, {way}"
                cells = "".join(f"{one:8.2f}" for one in seconds)
                loaded = f"{sum(hit > 0 for _, hit in ours)} of {ROUNDS}"
                print(f"{name:34}{cells}{loaded:>8}{seconds[2] / min(seconds[:2]):8.2f}", flush=True)
