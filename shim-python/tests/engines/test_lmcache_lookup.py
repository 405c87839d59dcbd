import contextlib
import signal
import subprocess
import sys

import pytest
import torch

from engines import lmcache_rig
from engines.lmcache_rig import (
    CHUNK,
    PROMPT,
    configure,
    describe,
    nothing_is_held,
    random_kv,
)
from kvsidecar.engines.lmcache import KVSidecarLookupClient
from rigs.chunks import MIB, turn_over
from rigs.harness import eventually

make_worker = lmcache_rig.make_worker
LookupClientFactory = lmcache_rig.in_process("lookup_client.factory:LookupClientFactory")

ASYNC = {"kvsidecar.async_lookup": True}


def ours(config=None, **model):
    return contextlib.closing(
        KVSidecarLookupClient(config or configure(), describe(role="scheduler", **model))
    )


def outcome(lookups, request):
    eventually(lambda: lookups.lookup_cache(request) is not None)
    return lookups.lookup_cache(request)


def test_what_another_process_stored_is_found_both_ways_and_retrieved_bit_equal(make_worker):
    subprocess.run([sys.executable, lmcache_rig.__file__], check=True, timeout=300)
    with ours() as blocking, ours(configure(extra=ASYNC)) as asynchronous:
        assert blocking.lookup(PROMPT, "request") == len(PROMPT)
        assert asynchronous.lookup(torch.tensor(PROMPT), "request") is None
        assert outcome(asynchronous, "request") == len(PROMPT)
    assert make_worker().restores(random_kv(describe()))


def test_a_lookups_status_is_kept_until_it_is_cleared(make_worker):
    make_worker().store()
    with ours() as lookups:
        assert lookups.supports_producer_reuse()
        assert lookups.lookup_cache("request") == -1
        assert (
            lookups.lookup(PROMPT[:40] + [0] * 40, "request") == lookups.lookup_cache("request") == 2 * CHUNK
        )
        lookups.clear_lookup_status("request")
        assert lookups.lookup_cache("request") == -1
        assert lookups.lookup([], "x" * 5000) == 0


def test_an_asynchronous_lookup_is_none_while_in_progress_and_misses_a_frozen_sidecar(make_worker, sidecar):
    make_worker().store()
    with ours(configure(extra=ASYNC)) as lookups:
        sidecar.send(signal.SIGSTOP)
        assert lookups.lookup(PROMPT, "request") is None
        assert lookups.lookup(PROMPT, "request") is lookups.lookup_cache("request") is None
        assert outcome(lookups, "request") == 0
        sidecar.send(signal.SIGCONT)


@pytest.mark.parametrize("layerwise", [False, True])
def test_the_hit_is_the_minimum_over_ranks(make_worker, layerwise):
    config = configure(use_layerwise=layerwise)
    ranks = [make_worker(config, describe(rank, 2)) for rank in range(2)]
    with ours(config, ranks=2) as lookups:
        first = ranks[0].store(seed=0)
        assert lookups.lookup(PROMPT, "request") == 0
        second = ranks[1].store(PROMPT[: 3 * CHUNK], seed=1)
        assert lookups.lookup(PROMPT, "request") == 3 * CHUNK
    assert ranks[0].restores(first) and ranks[1].restores(second, 3 * CHUNK)


def test_one_rank_of_mla_is_a_hit_for_all(make_worker):
    make_worker(configure(extra={"save_only_first_rank": False}), describe(0, 4, mla=True)).store()
    with ours(ranks=4, mla=True) as lookups:
        assert lookups.lookup(PROMPT, "request") == len(PROMPT)


def test_tags_are_part_of_the_key(make_worker):
    worker, tags = make_worker(), {"lmcache.tag.user": "ab", "lmcache.tag.lora": "c"}
    kv = worker.store(request_configs=tags)
    with ours() as lookups:
        for other in [None, {"lmcache.tag.user": "ab"}, {"lmcache.tag.user": "a", "lmcache.tag.lora": "bc"}]:
            assert lookups.lookup(PROMPT, "request", other) == worker.retrieve(request_configs=other)[0] == 0
        reordered = dict(reversed(tags.items())) | {"lmcache.skip_save": True}
        assert lookups.lookup(PROMPT, "request", reordered) == len(PROMPT)
    assert worker.restores(kv, request_configs=tags)


def test_a_hit_stays_pinned_between_scheduling_and_loading(make_worker, sidecar, client):
    worker = make_worker()
    kv = worker.store()
    with ours() as lookups:
        assert lookups.lookup(PROMPT, "request") == len(PROMPT)
        lookups.clear_lookup_status("request")
        turn_over(client, "other", 80 * MIB)
        assert worker.restores(kv)


@pytest.mark.parametrize("extra", [{}, ASYNC])
def test_an_aborted_request_leaves_no_pin(make_worker, sidecar, extra):
    make_worker().store()
    with ours(configure(extra=extra)) as lookups:
        lookups.cancel_lookup("request")
        for _ in range(10):
            lookups.lookup(PROMPT, "request")
        lookups.cancel_lookup("request")
        lookups.cancel_lookup("request")
        assert lookups.lookup_cache("request") == -1
        lookups.lookup(PROMPT[:CHUNK], "next")
        assert outcome(lookups, "next") == CHUNK
        assert (sidecar.stats()["pins"], sidecar.stats()["pinned_chunks"]) == (1, 1)


def test_lmcaches_blocking_client_works_over_the_backend(make_worker, sidecar):
    kv, worker = make_worker().store(), make_worker()
    with (
        LookupClientFactory.create_lookup_server(worker.engine, worker.metadata),
        LookupClientFactory.create_lookup_client(worker.config, worker.metadata) as lookups,
    ):
        assert lookups.lookup(PROMPT, "request") == len(PROMPT)
    assert sidecar.stats()["views"] >= 5
    assert worker.restores(kv, req_id="request")
    worker.engine.lookup_unpin("request")
    assert nothing_is_held(sidecar)


@pytest.mark.parametrize("layerwise", [False, True])
def test_lmcaches_asynchronous_client_works_over_the_backend(make_worker, sidecar, client, layerwise):
    kv = make_worker(configure(use_layerwise=layerwise)).store()
    worker = make_worker(configure(use_layerwise=layerwise, enable_async_loading=True), start=False)
    # Closing either would end a ZeroMQ context under its own thread, so they live until the process exits.
    server = LookupClientFactory.create_lookup_server(worker.engine, worker.metadata)
    lookups = LookupClientFactory.create_lookup_client(worker.config, worker.metadata)
    worker.engine.post_init(async_lookup_server=server)
    for request in ["served", "aborted"]:
        assert lookups.lookup_cache(request) == -1
        assert lookups.lookup(PROMPT, request) is None
        assert outcome(lookups, request) == len(PROMPT)
    client.clear()
    assert worker.restores(kv, req_id="served")
    worker.engine.lookup_unpin("served")
    lookups.cancel_lookup("aborted")
    lookups.lookup_cache("served")
    assert nothing_is_held(sidecar)


def test_lmcaches_bypass_client_works_over_the_backend(make_worker):
    config = configure(enable_scheduler_bypass_lookup=True, extra={"save_only_first_rank": False})
    make_worker(config, describe(0, 2, mla=True)).store()
    scheduler = make_worker(config, describe(0, 2, mla=True, role="scheduler"))
    lookups = LookupClientFactory.create_lookup_client(config, scheduler.metadata, scheduler.engine)
    assert type(lookups).__name__ == "LMCacheBypassLookupClient"
    assert lookups.lookup(PROMPT, "request") == len(PROMPT)


@pytest.mark.parametrize("extra", [{}, ASYNC])
def test_a_lookup_that_raises_is_a_counted_miss(make_worker, sidecar, monkeypatch, extra):
    make_worker().store()
    with ours(configure(extra=extra)) as lookups:
        monkeypatch.setattr(lookups._chunks, "process_tokens", None)
        lookups.lookup(PROMPT, "request")
        assert outcome(lookups, "request") == 0
        eventually(lambda: sidecar.stats()["engine_errors"] == 1)
