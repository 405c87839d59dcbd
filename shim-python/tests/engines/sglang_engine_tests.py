"""Whole SGLang engines, configured as docs/sglang.md says."""

import json

import pytest

from engines.sglang_cpu import LINKER, STORAGE, Engine
from engines.sglang_models import PAGE, prompt, save_model
from harness import eventually

CONNECTORS = {
    "hicache": {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "page_first_direct",
        "hicache_ratio": 2,
        "hicache_write_policy": "write_through",
        "hicache_storage_prefetch_policy": "wait_complete",
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(STORAGE | {"prefetch_threshold": PAGE}),
    },
    "linker": {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": LINKER,
    },
}


@pytest.fixture(params=CONNECTORS)
def start(request, sidecar, monkeypatch):
    monkeypatch.setenv("KVSIDECAR_SOCKET", sidecar.socket)
    return lambda model, **options: Engine(model_path=model, **CONNECTORS[request.param], **options)


def flush(engine):
    """Empties SGLang's own caches, which it only does once it is idle."""
    eventually(lambda: engine.call("flush_cache").success)


def assert_same(answer, expected, cached):
    assert (answer.cached, answer.tokens) == (cached, expected.tokens)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("kind", ["mha", "mla", "swa"])
def test_a_restarted_engine_answers_from_the_sidecar_with_the_same_tokens(start, tmp_path, kind):
    model = save_model(tmp_path, kind)
    with start(model) as engine:
        cold = engine.generate(prompt(1))
        flush(engine)
    assert cold.cached == 0
    with start(model) as engine:
        assert_same(engine.generate(prompt(1)), cold, cached=10 * PAGE)
