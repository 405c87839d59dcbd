"""Real `vllm serve` with no connector, with ours and with LMCache's: hits, misses and conversations.

Ratios are taken within a round, in which the engines do the same work one after another and must give the
same tokens.
"""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median, quantiles

from bench.timing import require, timed
from bench.vllm_engines import CACHE_TOKENS, CHUNK_TOKENS, LMCACHE, OURS, PLAIN, Engines
from rigs.harness import eventually
from rigs.vllm_server import Answer, Server, long_prompt

ALL = (PLAIN, OURS, LMCACHE)
LONG_TOKENS, HIT_ROUNDS = 4000, 7
FRESH_TOKENS, FRESH_ROUNDS = 272, 14
CONVERSATIONS, TURNS, OPENING_TOKENS, QUESTION_TOKENS = 8, 3, 560, 48
AT_ONCE, ANSWER_TOKENS = 2, 8


def main() -> None:
    with contextlib.ExitStack() as stack:
        engines = Engines(stack)
        prompt = long_prompt(LONG_TOKENS, 0)
        restart(engines, prompt)
        hits(engines, prompt)
        # With one token left to compute, nothing hides the load.
        hits(engines, prompt[: LONG_TOKENS // CHUNK_TOKENS * CHUNK_TOKENS + 1])
        no_reuse(engines)
        conversations(engines)


def restart(engines: Engines, prompt: list[int]) -> None:
    chunks = engines.sidecar.stats()["chunks"] + len(prompt) // CHUNK_TOKENS
    answers = engines.take_turns(ALL, 0, lambda server: server.complete(prompt, 16))
    eventually(lambda: engines.sidecar.stats()["chunks"] >= chunks)
    engines.restart_ours()
    rows = {f"cold, {name}": answer for name, answer in answers.items()}
    rows[f"restarted, {OURS}"] = engines.servers[OURS].complete(prompt, 16)
    same_tokens({name: [answer] for name, answer in rows.items()})
    print(f"\n{f'first token of {len(prompt)}':32}{'tokens hit':>11}{'s':>9}{'cold/this':>11}")
    for name, answer in rows.items():
        seconds = answer.seconds_to_first_token
        ratio = answers[PLAIN].seconds_to_first_token / seconds
        print(f"{name:32}{answer.cached_tokens:11}{seconds:9.3f}{ratio:11.1f}", flush=True)


def hits(engines: Engines, prompt: list[int]) -> None:
    rounds = []
    for number in range(HIT_ROUNDS):
        for name in (OURS, LMCACHE):
            engines.servers[name].reset_own_cache()
        answers = engines.take_turns(ALL, number, lambda server: server.complete(prompt, 2))
        same_tokens({name: [answer] for name, answer in answers.items()})
        for name, answer in answers.items():
            require(answer.cached_tokens == len(prompt) // CHUNK_TOKENS * CHUNK_TOKENS, f"{name} missed")
        rounds.append({name: answer.seconds_to_first_token * 1000 for name, answer in answers.items()})
    report(f"hit, first token of {len(prompt)}", "ms", rounds)


def no_reuse(engines: Engines) -> None:
    rounds = []
    for number in range(FRESH_ROUNDS):
        prompts = [long_prompt(FRESH_TOKENS, 100 + number * AT_ONCE + one) for one in range(AT_ONCE)]
        results = engines.take_turns((PLAIN, OURS), number, partial(complete_all, prompts))
        same_tokens({name: answers for name, (_, answers) in results.items()})
        require(not any(one.cached_tokens for one in results[OURS][1]), "a fresh prompt was a hit")
        rounds.append({name: seconds * 1000 for name, (seconds, _) in results.items()})
    report("no reuse, a round", "ms", rounds)


def conversations(engines: Engines) -> None:
    require(CONVERSATIONS * OPENING_TOKENS > CACHE_TOKENS, "the conversations fit in the engine's own cache")
    histories = [long_prompt(OPENING_TOKENS - QUESTION_TOKENS, 1000 + one) for one in range(CONVERSATIONS)]
    rounds, asked, cached = [], 0, dict.fromkeys(ALL, 0)
    for turn in range(TURNS):
        for one, history in enumerate(histories):
            history += long_prompt(QUESTION_TOKENS, 2000 + turn * CONVERSATIONS + one)
        asked += sum(map(len, histories))
        results = engines.take_turns(ALL, turn, partial(complete_all, histories))
        same_tokens({name: answers for name, (_, answers) in results.items()})
        for name, (_, answers) in results.items():
            cached[name] += sum(answer.cached_tokens for answer in answers)
        for history, answer in zip(histories, results[PLAIN][1], strict=True):
            history += answer.tokens
        rounds.append({name: seconds for name, (seconds, _) in results.items()})

    print(f"\n{'conversations':32}{'tokens hit':>11}{'requests/s':>12}{'ratio':>7}  each turn, s")
    total = {name: sum(one[name] for one in rounds) for name in ALL}
    for name in ALL:
        rate, each = CONVERSATIONS * TURNS / total[name], " ".join(f"{one[name]:.2f}" for one in rounds)
        print(f"{name:32}{cached[name] / asked:11.0%}{rate:12.3f}{total[PLAIN] / total[name]:7.2f}  {each}")


def complete_all(prompts: Sequence[list[int]], server: Server) -> tuple[float, list[Answer]]:
    with ThreadPoolExecutor(AT_ONCE) as clients:
        return timed(lambda: list(clients.map(lambda one: server.complete(one, ANSWER_TOKENS), prompts)))


def same_tokens(answers: Mapping[str, Sequence[Answer]]) -> None:
    tokens = {name: [answer.tokens for answer in some] for name, some in answers.items()}
    first = next(iter(tokens.values()))
    require(all(first) and all(one == first for one in tokens.values()), f"the tokens differ: {tokens}")


def report(title: str, unit: str, rounds: Sequence[Mapping[str, float]]) -> None:
    print(f"\n{title:32}{f'median {unit} (quartiles)':>28}{'ratio (quartiles)':>28}")
    for name in rounds[0]:
        times, ratios = [one[name] for one in rounds], [one[name] / one[PLAIN] for one in rounds]
        print(f"{name:32}{spread(times, 0):>28}{spread(ratios, 3):>28}", flush=True)


def spread(samples: Sequence[float], digits: int) -> str:
    low, _, high = quantiles(samples, method="inclusive")
    return f"{median(samples):.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
