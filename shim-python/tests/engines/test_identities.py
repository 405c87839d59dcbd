"""What the sidecar learns from real engines about their identities and their tokens."""

import contextlib

import torch

from engines import lmcache_rig, tiny
from kvsidecar.engines.lmcache import KVSidecarLookupClient
from kvsidecar.engines.transformers import PrefixCache
from rigs.harness import eventually

make_worker = lmcache_rig.make_worker


def fields(sidecar):
    return {mismatch["field"] for mismatch in sidecar.stats()["mismatches"]}


def test_transformers_names_the_entry_of_the_configuration_that_differs(sidecar):
    prompt, models = torch.tensor([tiny.prompt(0, 100)]), [tiny.model() for _ in range(3)]
    models[2].config.rms_norm_eps = 0.5
    caches = [PrefixCache(model, socket=sidecar.socket) for model in models[:2]]
    for cache in caches:
        cache.restore(prompt)
    assert (fields(sidecar), sidecar.stats()["asked_tokens"]) == (set(), 2 * 96)
    caches.append(PrefixCache(models[2], socket=sidecar.socket))
    caches[2].restore(prompt)
    assert fields(sidecar) == {"config.rms_norm_eps"}


def test_lmcaches_ranks_and_scheduler_are_one_engine_and_another_dtype_is_not(make_worker, sidecar):
    for rank in range(2):
        make_worker(metadata=lmcache_rig.describe(rank, 2)).store()
    scheduler = lmcache_rig.describe(ranks=2, role="scheduler")
    with contextlib.closing(KVSidecarLookupClient(lmcache_rig.configure(), scheduler)) as lookups:
        assert lookups.lookup(lmcache_rig.PROMPT, "request") == len(lmcache_rig.PROMPT)
        assert not fields(sidecar)
        make_worker(metadata=lmcache_rig.describe(0, 2, kv_dtype=torch.float16))
        assert eventually(lambda: fields(sidecar)) == {"dtype"}
