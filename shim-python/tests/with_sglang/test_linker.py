"""The linker, made by SGLang's factory and given SGLang's device pools and radix cache."""

import signal
import threading
from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.linker_factory import create_unified_cache_linker
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvsidecar.engines._layer.client import EngineClient
from rigs import calls
from rigs.chunks import MIB, turn_over
from rigs.harness import eventually
from with_sglang.cpu import LINKER
from with_sglang.pools import (
    DTYPES,
    LAYERS,
    PAGE,
    contents,
    device_pool,
    filled_bytes,
    hashes,
    shuffled_slots,
    zero,
)

pytest_plugins = ["with_sglang.pools"]

KEYS, SOURCE, TARGET = hashes(5), shuffled_slots(5, seed=1), shuffled_slots(5, seed=2)


def parameters(pool, components=("FULL",), **changes):
    allocator = PagedTokenToKVPoolAllocator(pool.size, PAGE, pool.dtype, "cpu", pool, need_sort=False)
    requests = ReqToTokenPool(2, pool.size, "cpu", enable_memory_saver=False)
    if "tree_slots" in CacheInitParams.__dataclass_fields__:
        from sglang.srt.mem_cache.kv.plan import TreeSlot

        families = {"FULL": "token", "MAMBA": "state"}
        changes["tree_slots"] = tuple(TreeSlot(component=name, family=families[name]) for name in components)
    else:
        changes["tree_components"] = tuple(ComponentType[name] for name in components)
    return CacheInitParams(False, requests, allocator, PAGE, **changes)


@pytest.fixture
def link(configure, closing):
    def link(pool, extra=None, **changes):
        params = parameters(pool, **changes)
        config = LINKER | {"linker_extra_config": {"audit": 0} | (extra or {})}
        linker = create_unified_cache_linker(
            None, params, backend="dynamic", config=config, components=set(params.tree_components)
        )
        pool.register_layer_transfer_counter(linker.layer_done_counter)
        return closing(linker)

    return link


def transfers(slots=None, keys=KEYS):
    return [PoolTransfer(PoolName.KV, device_indices=slots, keys=keys)]


def offload(linker, slots=SOURCE, keys=KEYS):
    assert linker.offload(transfers(slots, keys))
    eventually(linker.num_completed_offloads)
    return linker.pop_completed_offload()


def load(linker, slots=TARGET, keys=KEYS):
    assert linker.load("request", transfers(slots, keys))
    assert linker.finish_layer_wise_loading(linker.start_layer_wise_loading())


def assert_holds_only(pool, slots, expected):
    assert torch.equal(contents(pool, slots), expected)
    assert filled_bytes(pool) == len(expected)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, dtype) for kind in ("mha", "mla") for dtype in DTYPES] + [("dsa", torch.bfloat16)],
    ids=str,
)
def test_kv_is_bit_equal_after_store_zero_and_load(link, kind, dtype):
    pool = device_pool(kind, dtype)
    stored = contents(pool, SOURCE)
    assert offload(link(pool))
    zero(pool)
    linker = link(pool)
    assert linker.lookup("request", transfers(keys=hashes(7))) == [1, 2, 3, 4, 5]
    load(linker)
    assert_holds_only(pool, TARGET, stored)


def test_a_cache_with_heads_before_tokens_is_bit_equal_and_has_keys_of_its_own(link, monkeypatch):
    usual = link(device_pool("mha"))
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    pool = device_pool("mha")
    linker, stored = link(pool), contents(pool, SOURCE)
    assert pool.use_hnd and offload(linker)
    zero(pool)
    load(linker)
    assert_holds_only(pool, TARGET, stored)
    assert usual.lookup("request", transfers()) == []


@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_single_slots_may_be_shuffled_and_those_marked_minus_one_are_left_alone(link, kind):
    pool, source, target = (
        device_pool(kind),
        SOURCE[torch.randperm(5 * PAGE)],
        TARGET[torch.randperm(5 * PAGE)],
    )
    # The load starts partway into its first page, and ends partway into its last.
    target[:23] = target[100:110] = target[-9:] = -1
    linker, stored = link(pool), contents(pool, source[target >= 0])
    assert offload(linker, source)
    zero(pool)
    load(linker, target)
    assert_holds_only(pool, target[target >= 0], stored)


def test_only_the_pages_after_a_prefix_that_is_held_are_loaded(link):
    pool = device_pool("mha")
    linker, stored = link(pool), contents(pool, SOURCE[2 * PAGE :])
    offload(linker)
    zero(pool)
    assert linker.lookup("request", transfers(keys=KEYS[2:])) == [1, 2, 3]
    load(linker, TARGET[2 * PAGE :], KEYS[2:])
    assert_holds_only(pool, TARGET[2 * PAGE :], stored)


def test_a_layer_can_be_used_while_the_next_is_loading(link, monkeypatch):
    pool = device_pool("mla")
    linker, stored = link(pool), [layer[SOURCE].view(torch.uint8) for layer in pool.kv_buffer]
    offload(linker)
    zero(pool)
    read, reading, allowed = EngineClient.read_all, threading.Semaphore(0), threading.Semaphore(0)

    def held_read(*arguments, **options):
        reading.release()
        assert allowed.acquire(timeout=20)
        read(*arguments, **options)

    monkeypatch.setattr(EngineClient, "read_all", held_read)
    assert linker.load("request", transfers(TARGET))
    index = linker.start_layer_wise_loading()
    linker.layer_done_counter.set_consumer(index)
    for layer in range(LAYERS):
        assert reading.acquire(timeout=20)
        assert not pool.kv_buffer[layer].view(torch.uint8).any()
        allowed.release()
        # This is how attention gets a layer, and it waits for that layer alone.
        assert torch.equal(pool.get_key_buffer(layer)[TARGET].view(torch.uint8), stored[layer])
    assert linker.finish_layer_wise_loading(index)


def test_a_node_cannot_be_evicted_until_it_has_been_stored(link, sidecar):
    pool = device_pool("mha")
    params, linker = parameters(pool), link(pool, {"timeout": 20})
    cache = UnifiedRadixCache(params)
    cache.init_cache_linker(linker)
    assert linker.lookup("request", transfers()) == []

    sidecar.send(signal.SIGSTOP)
    slots = params.token_to_kv_pool_allocator.alloc(3 * PAGE)
    cache.insert(InsertParams(key=RadixKey(array("q", range(3 * PAGE))), value=slots))
    cache.check_hicache_events()
    assert cache.evict(EvictParams(num_tokens=3 * PAGE)).num_tokens_evicted == 0
    sidecar.send(signal.SIGCONT)

    eventually(linker.num_completed_offloads)
    cache.check_hicache_events()
    assert sidecar.stats()["chunks"] == 3
    assert cache.evict(EvictParams(num_tokens=3 * PAGE)).num_tokens_evicted == 3 * PAGE


def test_a_hit_survives_heavy_writes_and_a_load_survives_the_sidecar(link, sidecar, client):
    pool = device_pool("mha")
    linker, stored = link(pool), contents(pool, SOURCE)
    offload(linker)
    zero(pool)
    assert linker.lookup("request", transfers())[-1] == 5
    turn_over(client, "other", 128 * MIB)
    assert linker.load("request", transfers(TARGET))
    sidecar.stop()
    assert linker.finish_layer_wise_loading(linker.start_layer_wise_loading())
    assert_holds_only(pool, TARGET, stored)


def test_a_load_whose_pages_are_gone_is_refused_so_that_sglang_recomputes(link, client):
    linker = link(device_pool("mha"))
    offload(linker)
    assert linker.lookup("request", transfers())
    client.clear()
    offload(linker, SOURCE[: 2 * PAGE], KEYS[:2])
    assert not linker.load("request", transfers(TARGET))
    assert linker.start_layer_wise_loading() == -1
    eventually(lambda: client.stats()["views"] == 0)


def test_a_load_that_fails_midway_is_reported_and_does_not_hang_the_forward_pass(link, client):
    pool = device_pool("mha")
    linker = link(pool)
    offload(linker)
    assert linker.load("request", transfers(TARGET + 10 * pool.size))
    index = linker.start_layer_wise_loading()
    linker.layer_done_counter.set_consumer(index)
    pool.get_key_buffer(LAYERS - 1)
    assert not linker.finish_layer_wise_loading(index)
    eventually(lambda: client.stats()["views"] == 0 and client.stats()["engine_errors"] == 1)
    assert linker.lookup("the next", transfers()) == [], "SGLang would have to abort that one too"


def test_without_sglangs_events_a_promised_load_is_still_made_and_an_offload_ends(link, client, monkeypatch):
    pool = device_pool("mha")
    linker, stored = link(pool), contents(pool, SOURCE)
    offload(linker)
    monkeypatch.setattr(linker, "_record_ready", None)
    assert not offload(linker, keys=hashes(5, "other"))
    zero(pool)
    load(linker)
    assert_holds_only(pool, TARGET, stored)
    eventually(lambda: client.stats()["engine_errors"] == 2)


def test_each_thread_keeps_one_stream(link, monkeypatch):
    made, stream = [], torch.cpu.Stream
    monkeypatch.setattr(torch.cpu, "Stream", lambda: made.append(threading.get_ident()) or stream())
    linker = link(device_pool("mha"))
    for _ in range(3):
        offload(linker)
        load(linker)
    ours = [thread for thread in made if thread != threading.get_ident()]
    assert len(ours) == len(set(ours)) == 2


def test_work_of_sglangs_that_never_ends_fails_an_offload_and_a_load_in_time(link, monkeypatch, caplog):
    monkeypatch.setattr("kvsidecar.engines.sglang._streams._TIMEOUTS", 0.02)
    linker = link(device_pool("mha"))
    offload(linker)
    never = SimpleNamespace(query=lambda: False, synchronize=threading.Event().wait)
    monkeypatch.setattr(linker, "_record_ready", lambda: [never])
    assert not offload(linker, keys=hashes(5, "other"))
    assert linker.load("request", transfers(TARGET))
    assert not linker.finish_layer_wise_loading(linker.start_layer_wise_loading())
    assert "SGLang's work before a copy took over 0.1 s" in caplog.text


def test_python_does_nothing_for_each_page_of_each_layer(link):
    def count(pages):
        keys, slots = hashes(pages, f"of {pages}"), shuffled_slots(pages, seed=3)
        offload(linker, slots, keys)
        assert linker.load("request", transfers(slots, keys))
        with calls.counted() as made:
            index = linker.start_layer_wise_loading()
            linker._loader.drain()
        assert linker.finish_layer_wise_loading(index)
        return len(made)

    linker = link(device_pool("mha"))
    count(1)
    assert count(12) - count(2) < 10


def test_repeated_abandoned_and_cancelled_requests_leave_nothing_held(link, client):
    pool = device_pool("mha")
    linker = link(pool)
    offload(linker)
    zero(pool)
    for request in ["abandoned" * 1000, "cancelled"] * 10:
        assert linker.lookup(request, transfers())
    assert client.stats()["pins"] == 2
    assert linker.load("cancelled", transfers(TARGET))
    assert [linker.cancel_queued_load("cancelled") for _ in range(2)] == [True, False]
    assert linker.start_layer_wise_loading() == -1
    eventually(lambda: client.stats()["pins"] == client.stats()["views"] == 0)
    assert filled_bytes(pool) == 0


def test_the_two_kinds_of_fp8_do_not_share_pages(link):
    offload(link(device_pool("mha", torch.float8_e4m3fn)))
    assert link(device_pool("mha", torch.float8_e5m2)).lookup("request", transfers()) == []


def test_without_a_sidecar_stores_fail_and_lookups_miss(link, sidecar):
    sidecar.stop()
    linker = link(device_pool("mha"), {"timeout": 0.1})
    assert not offload(linker)
    assert linker.lookup("request", transfers()) == []


def test_what_cannot_be_restored_is_refused_by_name(link):
    class ExoticPool(MHATokenToKVPool):
        pass

    pool = device_pool("mha")
    with pytest.raises(ValueError, match="Mamba layers"):
        link(pool, components=("FULL", "MAMBA"))
    with pytest.raises(ValueError, match="draft model"):
        link(pool, mtp_draft_device_pools=(pool,))
    with pytest.raises(ValueError, match="pipeline parallelism"):
        link(pool, pp_size=2)
    pool.__class__ = ExoticPool
    with pytest.raises(ValueError, match="ExoticPool"):
        link(pool)
