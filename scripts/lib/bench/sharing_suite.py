"""What a hit from another engine changes in bf16, beside what the two engines differ by with no cache."""

import contextlib
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from transformers import AutoTokenizer

from bench.timing import require
from rigs.harness import MODEL, ROOT, Sidecar

PROMPTS, PROMPT_TOKENS, HIT, NEW_TOKENS = 24, 260, 256, 32
# The prompts are from the manual as this commit has it: no model has learned it, and it does not change.
TEXT_COMMIT = "182a66b"
ENGINES = {"vLLM": ("vllm", "oldest"), "SGLang": ("sglang", "newest")}
OPTIONS: dict[str, dict[str, Any]] = {"vLLM": {"kv_cache_memory_bytes": 64 << 20}, "SGLang": {}}


def main() -> None:
    # The tests' hosts run each engine in the environment of its release.
    sys.path.append(str(ROOT / "shim-python/tests"))
    host = importlib.import_module("sharing.hosts").Host
    text = subprocess.check_output(["git", "grep", "-h", "", TEXT_COMMIT, "docs/*.md"], cwd=ROOT, text=True)
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(text)
    # The first is for the proof.
    starts = range(0, len(tokens) - PROMPT_TOKENS, len(tokens) // (PROMPTS + 2))[: PROMPTS + 1]
    prompts = [tokens[start : start + PROMPT_TOKENS] for start in starts]

    with contextlib.ExitStack() as stack:
        hosts = {name: stack.enter_context(contextlib.closing(host(*kind))) for name, kind in ENGINES.items()}
        sidecars = {name: stack.enter_context(Sidecar(size="1GiB")).start() for name in ENGINES}

        def run(reader: str, writer: str, tokens: int = NEW_TOKENS, **options: Any) -> list[Any]:
            options |= OPTIONS[reader] | {"dtype": "bfloat16", "tokens": tokens}
            return list(hosts[reader].launch(MODEL, sidecars[writer], prompts, **options))[1:]

        cold = {name: run(name, name) for name in ENGINES}
        print(f"\n{MODEL} in bf16: {PROMPTS} prompts of {PROMPT_TOKENS} tokens, {NEW_TOKENS} new ones")
        print(f"{'':52}{'equal answers':>15}{'equal first tokens':>20}")
        _print_row("the two engines with no cache", *cold.values())
        for reader, writer in [(reader, writer) for reader in ENGINES for writer in ENGINES]:
            answers = run(reader, writer)
            require(all(answer.cached == HIT for answer in answers), f"{reader} has missed {writer}'s chunks")
            _print_row(f"{reader} after a hit from {writer}, and with no cache", answers, cold[reader])
        for reader, writer in [tuple(ENGINES), tuple(reversed(ENGINES))]:
            with tempfile.NamedTemporaryFile() as file:
                run(reader, writer, tokens=1, audit=1, differences=file.name)
                found = list(map(float, Path(file.name).read_text().split()))
            print(
                f"a layer's worst head from {writer} differs from {reader}'s by {median(found):.3f} "
                f"of its norm in the median, and by {max(found):.3f} at most"
            )


def _print_row(title: str, one: list[Any], other: list[Any]) -> None:
    pairs = [(first.tokens, second.tokens) for first, second in zip(one, other, strict=True)]
    whole, begun = sum(a == b for a, b in pairs), sum(a[0] == b[0] for a, b in pairs)
    print(f"{title:52}{whole:>15}{begun:>20}", flush=True)
