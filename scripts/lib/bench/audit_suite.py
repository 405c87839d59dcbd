"""What honest recomputation differs by, which sets the audit's tolerances, and what an audit costs."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.timing import percentile, require
from kvsidecar.engines._layer.audit import DEFAULT_SHARE, TOLERANCES, difference
from kvsidecar.engines.transformers._rows import Row, Runner
from rigs.harness import MODEL, ROOT, Sidecar, eventually
from rigs.vllm_server import CONNECTOR, launch, long_prompt

MODELS = os.environ.get("KVSIDECAR_DEV_MODELS", MODEL).split()
TEXT_COMMIT = "182a66b"
PAGES = ("vllm", "internals/tiers", "memory", "internals/eviction")
PREFIX, CHUNK, BLOCK = 128, 64, 16
PROMPT_TOKENS, ROUNDS = 2000, 7


def main() -> None:
    print(f"\n{'difference of a block':60}{'median':>9}{'p99':>9}{'most':>9}{'tolerance':>11}")
    for name in MODELS:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            honest(name, dtype)
    cost()


def honest(name: str, dtype: torch.dtype) -> None:
    """A chunk that was generated token by token, beside the same chunk in a prompt of one step."""
    runner = Runner(AutoModelForCausalLM.from_pretrained(name, dtype=dtype))
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for page in PAGES:
        text = subprocess.check_output(["git", "show", f"{TEXT_COMMIT}:docs/{page}.md"], cwd=ROOT, text=True)
        tokens = AutoTokenizer.from_pretrained(name).encode(text)
        stored = runner.advance(runner.sample.blank(0), tokens[:PREFIX])
        for token in tokens[PREFIX : PREFIX + CHUNK]:
            stored = runner.advance(stored, [token])
        fresh = runner.advance(runner.sample.blank(0), tokens[: PREFIX + CHUNK])
        pairs += zip(_blocks(fresh), _blocks(stored), strict=True)
    caches = [dtype, torch.float8_e4m3fn, torch.float8_e5m2] if dtype == torch.bfloat16 else [dtype]
    for cache in caches:
        found = [difference(fresh.to(cache), stored.to(cache)) for fresh, stored in pairs]
        cells = "".join(f"{value:9.2g}" for value in (median(found), percentile(found, 99), max(found)))
        print(f"{f'{name}, {cache}':60}{cells}{TOLERANCES[cache]:11}", flush=True)


def _blocks(row: Row) -> Iterator[torch.Tensor]:
    for start in range(PREFIX, PREFIX + CHUNK, BLOCK):
        for pair in row.cut(start, start + BLOCK).kv.values():
            yield torch.cat([one.flatten(1) for one in pair], dim=1)
    yield from (state.flatten(1) for state in row.states)


def cost() -> None:
    """Two `vllm serve` on one sidecar, of which one audits every hit and the other none."""
    prompt = long_prompt(PROMPT_TOKENS, 0)
    flags = ["--max-model-len", "2048", "--kv-cache-memory-bytes", str(256 << 20)]
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(size="512MiB")).start()
        servers = {}
        for share in (0, 1):
            settings = {"kv_connector_extra_config": {"audit": share, "socket": sidecar.socket}}
            log = sidecar.directory / f"{share}.log"
            servers[share] = stack.enter_context(
                launch(CONNECTOR | settings, log, flags, VLLM_SERVER_DEV_MODE="1")
            )
        for server in servers.values():
            server.wait_until_ready()
        servers[0].complete(prompt, 1)
        # One more is the engines' description.
        eventually(lambda: sidecar.stats()["chunks"] == PROMPT_TOKENS // 128 + 1)
        ratios = []
        for _ in range(ROUNDS):
            seconds = {}
            for share, server in servers.items():
                server.reset_own_cache()
                seconds[share] = server.complete(prompt, 1).seconds_to_first_token
            ratios.append(seconds[1] / seconds[0])
        eventually(lambda: sidecar.stats()["audits"] == ROUNDS)
        require(sidecar.stats()["audit_mismatches"] == 0, "an honest audit failed")
    extra = DEFAULT_SHARE * (median(ratios) - 1)
    print(f"\nan audited hit takes {median(ratios):.1f} times a plain one: {extra:.1%} at the default share")
