"""The first token of 4,000-token prompts: cold, then from the cache after the engine was killed."""

from statistics import median

from bench.timing import require
from harness import Sidecar, eventually
from vllm_server import long_prompt, serve

TOKENS, PROMPTS, CHUNK_TOKENS = 4000, 3, 128


def main() -> None:
    prompts = [long_prompt(TOKENS, seed) for seed in range(PROMPTS)]
    with Sidecar(size="1GiB") as sidecar:
        log = sidecar.start().directory / "vllm.log"
        with serve(sidecar.socket, log) as engine:
            cold = [engine.complete(prompt, 16) for prompt in prompts]
            eventually(lambda: sidecar.stats()["chunks"] == PROMPTS * (TOKENS // CHUNK_TOKENS))
        with serve(sidecar.socket, log) as engine:
            warm = [engine.complete(prompt, 16) for prompt in prompts]
            own = [engine.complete(prompt, 16) for prompt in prompts]

    require([one.tokens for one in cold] == [one.tokens for one in warm], "the cache changed the tokens")
    print(f"\n{'vllm serve, first token':32}{'tokens hit':>11}{'median s':>10}{'cold/this':>11}  each, s")
    baseline = median(one.seconds_to_first_token for one in cold)
    for name, answers in [
        ("cold", cold),
        ("restarted, from kvsidecar", warm),
        ("from vLLM's own cache", own),
    ]:
        seconds = [one.seconds_to_first_token for one in answers]
        middle, each = median(seconds), " ".join(f"{one:.3f}" for one in seconds)
        print(f"{name:32}{answers[0].cached_tokens:11}{middle:10.3f}{baseline / middle:11.1f}  {each}")
