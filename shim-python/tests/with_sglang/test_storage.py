"""The HiCache backend, made by SGLang's factory and given SGLang's host pools."""

import json
from types import SimpleNamespace
from unittest.mock import call, patch

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope
from sglang.srt.mem_cache.hicache_storage import (
    STORAGE_BATCH_SIZE,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool, build_mamba_host_pool
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

from kvsidecar.engines._layer.audit import Audits
from rigs.chunks import chain, store
from rigs.harness import eventually
from with_sglang.cpu import STORAGE, replace_cuda_calls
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


def host_pool(kind="mha", layout="page_first_direct", dtype=torch.bfloat16, device=None):
    replace_cuda_calls()
    with runtime_context.get_memory().override(hicache_mem_layout=layout):
        pool = build_kv_host_pool(kv_pool=device or device_pool(kind, dtype), page_size=PAGE)
    pool.kv_buffer.view(torch.uint8).random_(1, 256)
    return pool


def indexer_pool(device, kv_pool):
    if hasattr(device, "host_pool_decls"):
        return DSAIndexerPoolHost(device.host_pool_decls()[-1], kv_pool)
    info = device.get_device_pool_infos()[-1]
    return DSAIndexerPoolHost(
        info.buffer_info,
        layer_mapping={layer: number for number, layer in enumerate(info.layer_ids)},
        target_device_layer_num=LAYERS,
        num_host_pages=kv_pool.page_num,
        transfer_page_size=PAGE,
        layout=kv_pool.layout,
        buffer_device="cpu",
        dtype=device.store_dtype,
        io_backend="direct",
    )


def host_contents(pool, slots):
    return torch.cat([pool.get_data_page(slot).view(torch.uint8) for slot in slots[::PAGE].tolist()])


@pytest.fixture
def attach(configure, closing):
    def attach(pool, extra=None, **changes):
        fields = {
            "tp_rank": 0,
            "tp_size": 1,
            "pp_rank": 0,
            "pp_size": 1,
            "attn_cp_rank": 0,
            "attn_cp_size": 1,
        }
        fields |= {"is_mla_model": "MLA" in type(pool).__name__, "is_page_first_layout": True}
        fields |= {
            "enable_storage_metrics": True,
            "model_name": "tiny",
            "extra_config": STORAGE | {"audit": 0} | (extra or {}),
        }
        backend = StorageBackendFactory.create_backend(
            "dynamic", HiCacheStorageConfig(**fields | changes), pool
        )
        backend.register_mem_pool_host(pool)
        return closing(backend)

    return attach


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("mha", "page_head")]
    + [
        (kind, layout)
        for kind in ("mha", "mla")
        for layout in ("page_first", "page_first_direct", "layer_first")
    ],
)
def test_host_pages_come_back_bit_equal_in_other_slots(attach, kind, layout, dtype):
    pool = host_pool(kind, layout, dtype)
    stored = host_contents(pool, SOURCE)
    assert attach(pool).batch_set_v1(KEYS, SOURCE) == [True] * 5
    pool.kv_buffer.zero_()
    assert attach(pool).batch_get_v1(KEYS, TARGET) == [True] * 5
    assert torch.equal(host_contents(pool, TARGET), stored)
    assert pool.kv_buffer.view(torch.uint8).count_nonzero() == len(stored)


@pytest.mark.parametrize("kind", ["mha", "mla", "dsa"])
def test_device_kv_is_bit_equal_after_store_zero_and_load(attach, kind):
    device = device_pool(kind)
    pools = {PoolName.KV: host_pool(device=device)}
    if kind == "dsa":
        pools[PoolName.INDEXER] = indexer_pool(device, pools[PoolName.KV])
    backend = attach(pools[PoolName.KV])
    stored, written, read = contents(device, SOURCE), shuffled_slots(5, seed=3), shuffled_slots(5, seed=4)
    for name, pool in pools.items():
        backend.register_mem_host_pool_v2(pool, name)
        pool.backup_from_device_all_layer(device, written, SOURCE, "direct")
    everything = dict.fromkeys(pools, [True] * 5)
    assert backend.batch_set_v2([PoolTransfer(name, written, keys=KEYS) for name in pools]) == everything

    zero(device)
    for pool in pools.values():
        (pool.index_k_with_scale_buffer if isinstance(pool, DSAIndexerPoolHost) else pool.kv_buffer).zero_()
    assert backend.batch_get_v2([PoolTransfer(name, read, keys=KEYS) for name in pools]) == everything
    for pool in pools.values():
        for layer in range(LAYERS):
            pool.load_to_device_per_layer(device, read, TARGET, layer, "direct")
    assert torch.equal(contents(device, TARGET), stored)
    assert filled_bytes(device) == len(stored)


def test_a_hit_ends_at_the_first_missing_page(attach):
    backend = attach(host_pool())
    backend.batch_set_v1(KEYS[:2], SOURCE[: 2 * PAGE])
    backend.batch_set_v1(KEYS[3:], SOURCE[3 * PAGE :], HiCacheStorageExtraInfo(prefix_keys=KEYS[:3]))
    assert backend.batch_exists(KEYS) == 2
    assert backend.batch_get_v1(KEYS, TARGET) == [True, True, False, False, False]
    assert [backend.exists(key) for key in KEYS] == [True, True, False, True, True]


def test_a_page_that_exists_is_not_written_again(attach, sidecar):
    pool = host_pool()
    backend = attach(pool)
    backend.batch_set_v1(KEYS[:3], SOURCE[: 3 * PAGE])
    assert backend.batch_set_v1(KEYS, SOURCE) == [True] * 5
    assert sidecar.stats()["written_bytes"] == len(host_contents(pool, SOURCE))


def test_mha_is_stored_for_each_rank(attach):
    pools = [host_pool(), host_pool()]
    stored = [host_contents(pool, SOURCE) for pool in pools]
    ranks = [attach(pool, tp_rank=rank, tp_size=2) for rank, pool in enumerate(pools)]
    ranks[0].batch_set_v1(KEYS, SOURCE)
    assert ranks[1].batch_exists(KEYS) == 0
    ranks[1].batch_set_v1(KEYS, SOURCE)
    for backend, pool, expected in zip(ranks, pools, stored, strict=True):
        assert all(backend.batch_get_v1(KEYS, TARGET))
        assert torch.equal(host_contents(pool, TARGET), expected)


def test_mla_is_stored_once_for_all_ranks(attach, sidecar):
    writer, reader = host_pool("mla"), host_pool("mla")
    attach(writer, tp_rank=0, tp_size=2).batch_set_v1(KEYS, SOURCE)
    assert all(attach(reader, tp_rank=1, tp_size=2).batch_get_v1(KEYS, TARGET))
    assert torch.equal(host_contents(reader, TARGET), host_contents(writer, SOURCE))
    assert sidecar.stats()["chunks"] == 5


def test_mla_pages_with_a_draft_that_differs_by_rank_are_stored_for_each_rank(attach):
    """A release that puts such a draft in the same pages says so in `rank_replicated`."""
    says_so = "rank_replicated" in HiCacheStorageConfig.__dataclass_fields__
    fields = {"tp_size": 2} | ({"rank_replicated": False} if says_so else {"is_mla_model": False})
    pools = [host_pool("mla"), host_pool("mla")]
    ranks = [attach(pool, tp_rank=rank, **fields) for rank, pool in enumerate(pools)]
    ranks[0].batch_set_v1(KEYS, SOURCE)
    assert ranks[1].batch_exists(KEYS) == 0
    ranks[1].batch_set_v1(KEYS, SOURCE)
    for backend, pool in zip(ranks, pools, strict=True):
        expected = host_contents(pool, SOURCE)
        assert all(backend.batch_get_v1(KEYS, TARGET))
        assert torch.equal(host_contents(pool, TARGET), expected)


def test_an_mha_draft_beside_mla_is_written_by_every_rank_or_refused_at_the_start(attach):
    backend, draft = attach(host_pool("mla"), tp_rank=1, tp_size=2), host_pool("mha")
    entries = SimpleNamespace(entry_map={PoolName.DRAFT: SimpleNamespace(host_pool=draft)})
    controller = SimpleNamespace(
        backup_skip=True, storage_backend_type="dynamic", storage_backend=backend, mem_pool_host=entries
    )
    transfers = [PoolTransfer(PoolName.DRAFT, SOURCE, keys=KEYS)]
    # SGLang's own rule says whether the second rank would store its draft.
    if HybridCacheController.should_backup(controller, transfers[0]):
        backend.register_mem_host_pool_v2(draft, PoolName.DRAFT)
        assert (
            backend.batch_set_v2(transfers) == backend.batch_get_v2(transfers) == {PoolName.DRAFT: [True] * 5}
        )
    else:
        with pytest.raises(ValueError, match="MHA pool 'draft' on several ranks"):
            backend.register_mem_host_pool_v2(draft, PoolName.DRAFT)
    attach(host_pool("mla")).register_mem_host_pool_v2(draft, PoolName.DRAFT)


def test_the_first_rank_logs_the_start_up_line(attach, sidecar, caplog):
    for rank in range(2):
        attach(host_pool(), tp_rank=rank, tp_size=2)
    (line,) = [record.message for record in caplog.records if "connected" in record.message]
    assert "HiCache backend is connected" in line and str(sidecar.pool) in line and line.endswith("/model'")


def test_a_recurrent_state_beside_mla_is_bit_equal_and_stored_for_each_rank(attach):
    sizes = {"intermediate_size": 32, "num_heads": 4, "head_dim": 8, "state_size": 8, "conv_kernel": 4}
    shape = Mamba2StateShape.create(tp_world_size=1, n_groups=1, **sizes)
    params = Mamba2CacheParams(shape=shape, layers=[0, 1])
    device = MambaPool(size=4, spec_state_size=0, cache_params=params, mamba_layer_ids=[0, 1], device="cpu")
    ranks = [attach(host_pool("mla"), tp_rank=rank, tp_size=2) for rank in range(2)]
    pool = build_mamba_host_pool(device, *device.get_device_pool_infos(), host_size=0, layout="page_first")
    for rank in ranks:
        rank.register_mem_host_pool_v2(pool, PoolName.MAMBA)
    states = [state.view(torch.uint8).random_(1, 256) for state in (pool.temporal_buffer, *pool.conv_buffer)]

    def at(slot):
        return [PoolTransfer(PoolName.MAMBA, torch.tensor([slot]), keys=KEYS[-1:])]

    assert ranks[0].batch_set_v2(at(1)) == {PoolName.MAMBA: [True]}
    assert [rank.batch_get_v2(at(3))[PoolName.MAMBA] for rank in ranks] == [[True], [False]]
    assert all(torch.equal(state[3], state[1]) for state in states)


def test_another_layout_dtype_or_split_misses(attach):
    attach(host_pool()).batch_set_v1(KEYS, SOURCE)
    others = [
        attach(host_pool(layout="page_first")),
        attach(host_pool(dtype=torch.float16)),
        attach(host_pool(), tp_size=2),
        attach(host_pool(), pp_size=2),
        attach(host_pool(), attn_cp_size=2),
        attach(host_pool(), {"weights_version": "2"}),
        attach(host_pool(), {"interface_v1": 0}),
    ]
    assert [other.batch_exists(KEYS) for other in others] == [0] * len(others)
    assert attach(host_pool()).batch_exists(KEYS) == 5


@pytest.mark.parametrize(
    "option",
    [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e5m2"}, {"page_size": 32}],
    ids=lambda option: next(iter(option)),
)
def test_an_engine_with_another_option_misses(attach, configure, option):
    pool = host_pool()
    assert all(attach(pool).batch_set_v1(KEYS, SOURCE))
    configure(**option)
    assert attach(pool).batch_exists(KEYS) == 0


def test_a_hit_that_is_asked_for_in_batches_is_audited_at_its_first_or_not_at_all(attach, monkeypatch):
    backend, keys = attach(host_pool()), hashes(STORAGE_BATCH_SIZE + 2)
    for key in keys:
        assert backend.batch_set_v1([key], SOURCE[:PAGE]) == [True]
    choices = iter([False, True])
    monkeypatch.setattr(Audits, "choose", lambda _: next(choices))
    first, second = keys[:STORAGE_BATCH_SIZE], keys[STORAGE_BATCH_SIZE:]
    assert [backend.batch_exists(batch) for batch in (first, second, first)] == [STORAGE_BATCH_SIZE, 2, 0]
    assert backend.batch_exists(keys[:5]) == 0, "SGLang would give these pages to the audited request too"


def test_a_decoder_reads_what_a_prefiller_stored_and_stores_nothing(attach, sidecar):
    backend = attach(host_pool())
    backend.batch_set_v1(KEYS[:2], SOURCE[: 2 * PAGE])
    runtime_context.get_context().override("test", disaggregation_mode="decode")
    assert attach(host_pool()).batch_set_v1(KEYS, SOURCE) == [True] * 5
    assert attach(host_pool()).batch_exists(KEYS) == sidecar.stats()["chunks"] == 2


def test_the_tenth_hit_is_audited(attach, sidecar):
    backend = attach(host_pool(), {"audit": 0.001})
    backend.batch_set_v1(KEYS, SOURCE)
    assert [backend.batch_exists(KEYS) for _ in range(10)] == [5] * 9 + [0]
    backend.batch_set_v1(KEYS, SOURCE)
    assert backend.batch_exists(KEYS) == 5
    eventually(lambda: (sidecar.stats()["audits"], sidecar.stats()["audit_mismatches"]) == (1, 0))


def test_every_pool_bounds_the_hit_by_its_own_policy(attach):
    backend, keys = attach(host_pool()), hashes(10)

    def put(name, *pages):
        backend.register_mem_host_pool_v2(host_pool(), name)
        for page in pages:
            backend.batch_set_v2([PoolTransfer(name, SOURCE[:PAGE], keys=[keys[page]])])

    def hit(*pools):
        result = backend.batch_exists_v2(keys, list(pools))
        assert result.kv_hit_pages == max(result.restorable_prefix_pages, default=0)
        return result.restorable_prefix_pages

    put(PoolName.KV, *range(9))
    put(PoolName.INDEXER, *range(6))
    put(PoolName.SWA, 0, 1, 3, 4, 6, 7, 9)
    put(PoolName.MAMBA, 1, 3, 8)
    indexer = PoolTransfer(PoolName.INDEXER)
    window = PoolTransfer(PoolName.SWA, keys=keys[-2:], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    state = PoolTransfer(PoolName.MAMBA, keys=keys[-1:], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert hit(indexer) == [1, 2, 3, 4, 5, 6]
    assert (hit(window), hit(state), hit(indexer, window), hit(window, state)) == (
        [1, 2, 5, 8],
        [2, 4, 9],
        [1, 2, 5],
        [2],
    )
    window.keys = keys[-3:]
    assert hit(window) == [1, 2]


def test_a_pool_that_holds_no_bytes_still_records_its_pages(attach):
    backend = attach(LogicalHostPool(16 * PAGE, PAGE))
    assert all(backend.batch_set_v1(KEYS[:3], SOURCE[: 3 * PAGE]))
    assert backend.batch_get_v1(KEYS, TARGET) == [True, True, True, False, False]


def test_flat_pages_come_back_bit_equal(attach):
    pool = host_pool(layout="layer_first")
    backend, page = attach(pool, {"interface_v1": 0}), pool.get_data_page(PAGE).view(torch.uint8)
    assert backend.set(KEYS[0], page)
    assert torch.equal(backend.get(KEYS[0], torch.zeros_like(page)), page)
    assert backend.get(KEYS[1], torch.zeros_like(page)) is None


def test_clear_removes_only_this_models_chunks(attach, client):
    backend = attach(host_pool())
    backend.batch_set_v1(KEYS, SOURCE)
    store(client, chain("other", 1), 4096)
    backend.clear()
    assert (backend.batch_exists(KEYS), client.lookup(chain("other", 1))) == (0, 1)


def test_statistics_cover_the_copies_since_they_were_last_taken(attach):
    backend = attach(host_pool())
    backend.batch_set_v1(KEYS[:3], SOURCE[: 3 * PAGE])
    backend.batch_get_v1(KEYS, TARGET)
    backend.batch_get_v1(KEYS[:1], TARGET[:PAGE])
    stats = backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([3], [3, 1])
    assert [speed > 0 for speed in stats.backup_bandwidth + stats.prefetch_bandwidth] == [True] * 3
    assert backend.get_stats().prefetch_pgs == []


def test_settings_come_from_the_config_or_its_file_before_the_environment(
    attach, sidecar, make_sidecar, tmp_path, monkeypatch
):
    other, file = make_sidecar().start(), tmp_path / "hicache.json"
    file.write_text(json.dumps({"socket": other.socket, "weights_version": 7}))
    extra, *_ = HybridCacheController.parse_storage_backend_extra_config(f"@{file}")
    attach(host_pool(), extra).batch_set_v1(KEYS, SOURCE)
    assert (sidecar.stats()["chunks"], other.stats()["chunks"]) == (0, 5)
    monkeypatch.setenv("KVSIDECAR_SOCKET", other.socket)
    monkeypatch.setenv("KVSIDECAR_WEIGHTS_VERSION", "7")
    assert attach(host_pool()).batch_exists(KEYS) == 5


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"weight_version": "2"}, "did you mean 'weights_version'"), ({"timeout": "soon"}, "must be a number")],
)
def test_a_mistaken_setting_is_refused(attach, extra, message):
    with pytest.raises(ValueError, match=message):
        attach(host_pool(), extra)


def test_without_a_sidecar_everything_misses(attach, sidecar):
    sidecar.stop()
    backend = attach(host_pool(), {"timeout": 0.1})
    assert backend.batch_set_v1(KEYS, SOURCE) == backend.batch_get_v1(KEYS, TARGET) == [False] * 5
    assert backend.batch_exists(KEYS) == backend.batch_exists_v2(KEYS).kv_hit_pages == 0


def test_the_tenant_in_the_settings_is_in_the_keys_and_is_charged(attach, sidecar):
    pool = host_pool()
    assert attach(pool, {"tenant": "a"}).batch_set_v1(KEYS, SOURCE) == [True] * 5
    assert [attach(pool, {"tenant": name}).batch_exists(KEYS) for name in ("a", "b", None)] == [5, 0, 0]
    assert sidecar.run("clear", "--tenant", "a") == "removed 5 chunks\n"


def test_an_orchestrators_hint_reaches_the_sidecar_once_the_pages_are_there(attach):
    backend = attach(host_pool())
    action = KvHintAction(action_id="1", action_type="evict", action_version="1")
    hints = KvHintsEnvelope(protocol_version="1", message_id="1", actions=[action])
    info = HiCacheStorageExtraInfo(extra_info={"kv_hints": hints})
    with patch.object(backend._pages.client, "hint", wraps=backend._pages.client.hint) as hint:
        assert backend.consumes_kv_hints() and backend.batch_exists(KEYS, info) == hint.call_count == 0
        backend.batch_set_v1(KEYS, SOURCE)
        assert backend.batch_exists(KEYS, info) == backend.batch_exists(KEYS) == 5
    assert hint.call_args_list == [call(backend._pages.keys_to_get(PoolName.KV, KEYS)[-1], "drop", None)] * 2
