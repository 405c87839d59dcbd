import asyncio
import threading

import pytest
import torch
from lmcache.v1.kv_layer_groups import KVLayerGroupsManager
from lmcache.v1.memory_management import MemoryFormat

import kvsidecar
from engines import lmcache_rig
from engines.lmcache_rig import (
    CHUNK,
    LAYERS,
    PROMPT,
    configure,
    describe,
    nothing_is_held,
    pool_offset,
    same_bits,
)
from kvsidecar.engines.lmcache import KVSidecarBackend, _marks, _release
from rigs.chunks import KIB, MIB, chain, store, turn_over
from rigs.harness import eventually

make_worker = lmcache_rig.make_worker

BESIDE_LOCAL_CPU = {"name": "kvsidecar", "max_local_cpu_size": 0.01}
EACH_RANK_STORES = {"save_only_first_rank": False}


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize(
    ("mla", "dtype"),
    [(False, torch.float16), (True, torch.bfloat16), (False, torch.float32), (False, torch.float8_e4m3fn)],
)
def test_a_new_engine_retrieves_the_same_bits(make_worker, sidecar, layerwise, mla, dtype):
    setup = configure(use_layerwise=layerwise, extra=EACH_RANK_STORES), describe(mla=mla, kv_dtype=dtype)
    kv = make_worker(*setup).store()
    assert sidecar.stats()["chunks"] == 5 * (LAYERS if layerwise else 1)
    reader = make_worker(*setup)
    assert reader.engine.lookup(PROMPT) == len(PROMPT)
    assert reader.restores(kv)
    assert nothing_is_held(sidecar)
    eventually(lambda: sidecar.stats()["hit_tokens"] == 5 * CHUNK)


def test_a_get_returns_the_very_pool_memory_that_was_allocated(make_worker, sidecar):
    writer, reader = make_worker(), make_worker()
    key, manager = writer.keys()[0], writer.engine.storage_manager
    memory = manager.allocate(writer.metadata.get_shapes(), writer.metadata.get_dtypes())
    memory.tensor.fill_(7)
    offset = pool_offset(memory.tensor, sidecar)
    assert offset is not None
    manager.batched_put([key], [memory])
    tensor = eventually(lambda: reader.engine.storage_manager.get(key)).tensor
    assert pool_offset(tensor, sidecar) == offset
    assert sidecar.stats()["used_bytes"] == tensor.nbytes
    del memory
    with sidecar.client() as client:
        client.clear()
        turn_over(client, "other", 80 * MIB)
    assert (tensor == 7).all()
    del tensor
    assert nothing_is_held(sidecar)


def test_a_batch_is_allocated_in_the_pool_whole_or_not_at_all(make_worker, sidecar):
    backend, shape = make_worker().backend, torch.Size([4 * MIB])
    batch = backend.batched_allocate(shape, torch.uint8, 3)
    assert len({pool_offset(memory.tensor, sidecar) for memory in batch} - {None}) == 3
    assert backend.batched_allocate(shape, torch.uint8, 16) is None
    backend.get_memory_allocator().batched_free(batch)
    assert nothing_is_held(sidecar)


def test_a_chunk_of_any_size_comes_back_with_its_shape(make_worker):
    worker = make_worker()
    usual = worker.metadata.get_shapes()[0].numel() * 2
    # One of these, with its trailer, is as long as a full chunk, and the last one is without it.
    for size in range(usual - 48, usual + 1):
        key = worker.keys([size])[0]
        memory = worker.backend.allocate(torch.Size([size]), torch.uint8, MemoryFormat.BINARY)
        assert worker.backend.batched_submit_put_task([key], [memory])[0].result() == 1
        found = worker.backend.get_non_blocking(key).result()
        assert (found.tensor.shape, found.get_memory_format()) == ((size,), MemoryFormat.BINARY)


def test_mla_with_an_indexer_cache_comes_back_bit_equal(make_worker):
    from lmcache.lmcache_native import EngineKVFormat

    caches = [torch.empty(4, CHUNK, 32, dtype=torch.bfloat16)] * LAYERS
    caches += [torch.empty(4, CHUNK, 12, dtype=torch.uint8)] * LAYERS
    groups = KVLayerGroupsManager(caches, engine_kv_formats=[EngineKVFormat.NL_X_NB_BS_HS] * len(caches))
    setup = configure(extra=EACH_RANK_STORES), describe(mla=True, kv_layer_groups_manager=groups)
    kv = make_worker(*setup).store()
    assert [tensor.dtype for tensor in kv] == [torch.bfloat16, torch.uint8]
    assert make_worker(*setup).restores(kv)


@pytest.mark.parametrize("hot", [False, True])
def test_it_works_beside_lmcaches_own_allocator(make_worker, sidecar, hot):
    config = configure(**BESIDE_LOCAL_CPU, local_cpu=hot)
    kv = make_worker(config).store()
    reader = make_worker(config)
    assert reader.restores(kv)
    assert len(reader.engine.storage_manager.local_cpu_backend.hot_cache) == (5 if hot else 0)
    assert nothing_is_held(sidecar)
    assert make_worker().restores(kv)


def test_a_chunk_in_scattered_pages_is_copied_out(make_worker, make_sidecar):
    small = make_sidecar(size="256KiB", page_size="4KiB").start()
    with small.client() as client:
        pages = chain("filler", 64)
        store(client, pages, 4 * KIB)
        client.remove(pages[::2])
    worker = make_worker(configure(**BESIDE_LOCAL_CPU, extra={"kvsidecar.socket": small.socket}))
    assert worker.restores(worker.store())
    assert pool_offset(worker.backend.get_blocking(worker.keys()[0]).tensor, small) is None


def test_mla_is_stored_once_for_all_ranks(make_worker, sidecar):
    ranks = [make_worker(configure(extra=EACH_RANK_STORES), describe(rank, 2, mla=True)) for rank in range(2)]
    kv = ranks[0].store()
    assert ranks[1].restores(kv)
    ranks[1].store()
    assert sidecar.stats()["chunks"] == 5


def test_mla_stages_of_a_pipeline_can_be_kept_apart(make_worker):
    config = configure(extra=EACH_RANK_STORES | {"remote_enable_mla_worker_id_as0": False})
    make_worker(config, describe(0, 2, mla=True)).store()
    assert make_worker(config, describe(1, 2, mla=True)).engine.lookup(PROMPT) == 0


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({}, {"model_name": "another"}),
        ({}, {"kv_dtype": torch.float16}),
        ({}, {"kv_shape": (LAYERS, 2, CHUNK, 4, 16)}),
        ({}, {"ranks": 4}),
        ({}, {"rank": 1}),
        ({"use_layerwise": True}, {}),
        ({"extra": {"kvsidecar.weights_version": "2"}}, {}),
    ],
)
def test_another_identity_misses(make_worker, settings, model):
    make_worker(configure(), describe(ranks=2)).store()
    assert make_worker(configure(**settings), describe(**{"ranks": 2} | model)).engine.lookup(PROMPT) == 0


def test_new_weights_under_the_same_path_miss(make_worker, tmp_path):
    metadata, weights = describe(model_name=str(tmp_path)), tmp_path / "model.safetensors"
    weights.write_bytes(b"old")
    make_worker(configure(), metadata).store()
    assert make_worker(configure(), metadata).engine.lookup(PROMPT) == len(PROMPT)
    weights.write_bytes(b"new")
    assert make_worker(configure(), metadata).engine.lookup(PROMPT) == 0


def test_a_programs_keys_of_version_1_take_one_lookup_and_are_carried_over(make_worker, sidecar, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    metadata = describe(model_name=str(tmp_path))
    writer = make_worker(configure(), metadata)
    # It then writes under the last of the roots that it reads.
    del writer.backend._keys._writer.get()[0]
    kv = writer.store()
    only_new = make_worker(configure(extra={"kvsidecar.older_keys": False}), metadata)
    assert only_new.engine.lookup(PROMPT) == 0
    reader = make_worker(configure(), metadata)
    assert reader.restores(kv)
    eventually(lambda: sidecar.stats()["chunks"] == 10)
    assert only_new.restores(kv)
    lookups = sidecar.stats()["lookups"]
    assert reader.backend.batched_contains(reader.keys([7] * len(PROMPT))) == 0
    assert sidecar.stats()["lookups"] == lookups + 1


def test_pins_are_counted_and_outlast_heavy_writes(make_worker, sidecar, client):
    worker = make_worker()
    kv, keys, backend = worker.store(), worker.keys(), worker.backend
    assert backend.batched_contains(keys[:2], pin=True) == 2
    assert backend.pin(keys[0]) and backend.contains(keys[1], pin=True)
    backend.batched_unpin(keys[:2])
    turn_over(client, "other", 80 * MIB)
    assert worker.restores(kv, 2 * CHUNK)
    assert not backend.remove(keys[0], force=False)
    assert [backend.unpin(key) for key in keys[:2] * 2] == [True, True, False, False]
    assert not backend.pin(keys[2])
    assert nothing_is_held(sidecar)


def test_pins_that_lmcache_forgets_expire(make_worker, sidecar, monkeypatch):
    assert _release.pin_seconds(configure()) == (300, 30)
    monkeypatch.setattr(_release, "pin_seconds", lambda config: (1, 0.1))
    worker = make_worker()
    worker.store()
    for _ in range(10):
        assert worker.engine.lookup(PROMPT, lookup_id="request", pin=True) == len(PROMPT)
    worker.engine.lookup_unpin("request")
    assert nothing_is_held(sidecar)


@pytest.mark.parametrize("layerwise", [False, True])
def test_remove_and_clear_spare_other_models(make_worker, sidecar, client, layerwise):
    worker = make_worker(configure(use_layerwise=layerwise))
    worker.store()
    store(client, chain("other", 1), KIB)
    assert worker.backend.remove(worker.keys()[3])
    assert not worker.backend.remove(worker.keys()[3])
    assert worker.engine.lookup(PROMPT) == 3 * CHUNK
    assert worker.engine.clear() == 4 * CHUNK
    assert sidecar.stats()["chunks"] == 1


def test_a_chunk_that_lacks_a_layer_misses_and_is_stored_again(make_worker, sidecar):
    worker = make_worker(configure(use_layerwise=True))
    kv = worker.store()
    assert worker.backend.remove(worker.keys()[2].split_layers(LAYERS)[-1])
    assert worker.engine.lookup(PROMPT, lookup_id="request", pin=True) == 2 * CHUNK
    assert worker.restores(kv, 2 * CHUNK)
    worker.engine.lookup_unpin("request")
    assert nothing_is_held(sidecar)
    assert worker.restores(worker.store())


def test_a_layerwise_load_that_loses_an_unpinned_chunk_raises(make_worker, client):
    worker = make_worker(configure(use_layerwise=True))
    layers = worker.engine.retrieve_layer(PROMPT, kv=worker.store())
    next(layers)
    client.clear()
    with pytest.raises(kvsidecar.Unavailable, match="layer-wise"):
        list(layers)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_pinned_hit_is_loaded_after_the_sidecar_has_died(make_worker, sidecar, layerwise):
    worker = make_worker(configure(use_layerwise=layerwise))
    kv = worker.store()
    assert worker.engine.lookup(PROMPT, lookup_id="request", pin=True) == len(PROMPT)
    sidecar.stop()
    assert worker.restores(kv, req_id="request")


def test_an_engine_runs_without_the_sidecar_and_caches_once_it_is_there(make_worker, sidecar):
    sidecar.stop()
    worker = make_worker()
    worker.store()
    assert (worker.engine.lookup(PROMPT), worker.retrieve()[0]) == (0, 0)
    sidecar.start()
    assert eventually(lambda: worker.restores(worker.store()))


@pytest.mark.parametrize("call", ["lookup", "view", "reserve", "commit"])
def test_an_exception_is_a_counted_miss_that_leaves_nothing_held(make_worker, sidecar, monkeypatch, call):
    worker, other = make_worker(), [7] * len(PROMPT)
    kv = worker.store()
    with monkeypatch.context() as patch:
        patch.setattr(kvsidecar.Client, call, None)
        worker.store(other)
        found = worker.engine.lookup(PROMPT, lookup_id="request", pin=True)
        count, retrieved = worker.retrieve()
        worker.engine.lookup_unpin("request")
    assert found == count == (0 if call in ("lookup", "view") else len(PROMPT))
    assert same_bits(retrieved, kv, count)
    eventually(lambda: sidecar.stats()["engine_errors"])
    assert nothing_is_held(sidecar)


def test_the_start_up_line_names_the_pool_and_the_model(make_worker, sidecar, caplog):
    make_worker()
    (line,) = [record.message for record in caplog.records if "connected" in record.message]
    assert "storage backend is connected" in line and str(sidecar.pool) in line and "'tiny'" in line


def test_a_full_pool_keeps_the_head_of_a_prompt(make_worker, make_sidecar):
    small = make_sidecar(size="256KiB", page_size="4KiB").start()
    worker, prompt = make_worker(configure(extra={"kvsidecar.socket": small.socket})), list(range(40 * CHUNK))
    kv = worker.store(prompt)
    count, retrieved = worker.retrieve(prompt)
    assert count == worker.backend.calculate_chunk_budget() * CHUNK == 21 * CHUNK
    assert same_bits(retrieved, kv, count)


def test_puts_in_flight_are_bounded_and_drained_on_close(make_worker, sidecar):
    worker = make_worker(configure(extra={"kvsidecar.max_puts_in_flight": 3}))
    backend, keys, metadata = worker.backend, worker.keys(), worker.metadata
    objects = backend.batched_allocate(metadata.get_shapes(), metadata.get_dtypes(), 5)
    stored, proceed = [], threading.Event()
    # The first put's callback keeps the others waiting.
    backend.batched_submit_put_task(
        keys[:1], objects[:1], None, lambda key: (stored.append(key), proceed.wait(20))
    )
    eventually(lambda: stored)
    backend.batched_submit_put_task(keys[1:], objects[1:], None, stored.append)
    assert list(map(backend.exists_in_put_tasks, keys)) == [False, True, True, True, False]
    threading.Timer(0.1, proceed.set).start()
    backend.close()
    assert stored == keys[:4]
    assert sidecar.stats()["chunks"] == 4
    assert [memory.get_ref_count() for memory in objects] == [1] * 5


def test_one_object_can_be_put_under_two_keys(make_worker):
    worker = make_worker()
    memory = worker.backend.allocate(worker.metadata.get_shapes(), worker.metadata.get_dtypes())
    memory.tensor.fill_(3)
    for key in worker.keys()[:2]:
        asyncio.run(worker.backend.async_batched_submit_put_task([key], [memory]))
        assert (worker.backend.get_blocking(key).tensor == 3).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_blending": True}, "enable_blending off"),
        ({"extra": {"kvsidecar.sockets": "x"}}, "no setting 'sockets': did you mean 'socket'"),
        ({"extra": {"kvsidecar.async_lookup": "no"}}, "must be true or false"),
        ({"extra": {"kvsidecar.max_puts_in_flight": 0}}, "at least 1"),
        ({"extra": {"kvsidecar.assume_plain_requests": True}}, "remove it.*KVSidecarLMCacheConnector"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(make_worker, settings, message):
    with pytest.raises(ValueError, match=message):
        KVSidecarBackend(configure(**settings), describe(), make_worker().backend.loop)


def test_under_another_vllm_connector_the_backend_refuses_to_start(make_worker):
    with pytest.raises(ValueError, match="KVSidecarLMCacheConnector"):
        KVSidecarBackend(configure(), describe(kv_connector_extra_config={}), make_worker().backend.loop)


def test_an_engine_neither_reads_nor_stores_keys_that_lack_an_identity(make_worker, sidecar, caplog):
    make_worker().store()
    engine = make_worker(configure(), describe(kv_connector_extra_config={_marks.CONNECTOR_ENTRY: True}))
    engine.store([7] * len(PROMPT))
    assert (engine.engine.lookup(PROMPT), sidecar.stats()["chunks"]) == (0, 5)
    assert "KVSidecarLMCacheConnector" in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "seed", "warns"),
    [("builtin", "", True), ("builtin", "0", False), ("sha256_cbor", "", False)],
)
def test_hashes_that_differ_between_processes_draw_a_warning(
    make_worker, monkeypatch, caplog, algorithm, seed, warns
):
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    make_worker(configure(pre_caching_hash_algorithm=algorithm))
    assert ("differ between processes" in caplog.text) == warns
