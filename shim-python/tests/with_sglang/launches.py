"""What the tests of whole engines share."""

import pytest

from with_sglang.cpu import CONNECTORS, Engine, connector
from with_sglang.models import PAGE, prompt


@pytest.fixture(params=CONNECTORS)
def start(request, sidecar, monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    monkeypatch.setenv("KVSIDECAR_TIMEOUT", "5")

    def start(model, audit=0, share="proved", **options):
        """A test that counts the pool's chunks takes `exact`, with which the engine stores no description."""
        return Engine(model_path=model, **connector(request.param, audit=audit, share=share), **options)

    start.is_linker = request.param == "linker"
    return start


def only(name):
    """For a test of what both connectors do through the same code."""
    return pytest.mark.parametrize("start", [name], indirect=True)


def scrub(engine):
    """A flush leaves the KV in its slots, where it could hide a load that copies nothing."""
    engine.flush()
    engine.generate(prompt(9, 24 * PAGE))
    engine.flush()


def assert_same(answer, expected, cached):
    assert (answer.tokens, answer.cached) == (expected.tokens, cached), (answer, expected)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3), (answer, expected)
