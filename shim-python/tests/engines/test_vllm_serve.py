import signal

import pytest

from rigs.harness import MODEL, eventually
from rigs.vllm_server import long_prompt, serve


@pytest.mark.parametrize("tokens", [600, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_killed_server_answers_from_the_cache_and_outlives_any_fault_of_the_sidecar(
    make_sidecar, tmp_path, tokens
):
    sidecar, log = make_sidecar(size="512MiB").start(), tmp_path / "vllm.log"
    prompt, short = long_prompt(tokens, 0), [long_prompt(140, seed) for seed in range(1, 6)]

    with serve(sidecar.socket, log) as engine:
        cold = engine.complete(prompt, 8)
        expected = [engine.complete(one, 2).tokens for one in short]
        # One more is the engine's description.
        eventually(lambda: sidecar.stats()["chunks"] == tokens // 128 + len(short) + 1)
    assert (cold.cached_tokens, len(cold.tokens)) == (0, 8)
    (line,) = [line for line in log.read_text().splitlines() if "[kvsidecar]" in line]
    assert all(part in line for part in ("is connected", sidecar.socket, str(sidecar.pool), MODEL))

    def check(number, cached_tokens):
        answer = engine.complete(short[number], 2)
        assert (answer.tokens, answer.cached_tokens) == (expected[number], cached_tokens)

    def wait_for_the_engine():
        eventually(lambda: sidecar.stats()["clients"] == 2)
        seeds = iter(range(100 + sidecar.stats()["lookups"], 1000))
        lookups = sidecar.stats()["lookups"]
        eventually(
            lambda: (
                engine.complete(long_prompt(130, next(seeds)), 1) and sidecar.stats()["lookups"] > lookups
            ),
            60,
        )

    sidecar.stop()
    with serve(sidecar.socket, log) as engine:
        check(0, cached_tokens=0)

        sidecar.start()
        wait_for_the_engine()
        warm = engine.complete(prompt, 8)
        assert (warm.tokens, warm.cached_tokens) == (cold.tokens, tokens // 128 * 128)

        sidecar.send(signal.SIGSTOP)
        check(1, cached_tokens=0)
        sidecar.send(signal.SIGCONT)
        wait_for_the_engine()
        check(2, cached_tokens=128)

        sidecar.stop()
        check(3, cached_tokens=0)
        sidecar.start()
        wait_for_the_engine()
        check(4, cached_tokens=128)
        eventually(lambda: sidecar.stats()["pins"] == sidecar.stats()["held_bytes"] == 0)
