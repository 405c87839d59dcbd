"""The HiCache storage backend: pages go between SGLang's host pools and the sidecar in one copy."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import (
    STORAGE_BATCH_SIZE,
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvsidecar.client import Buffer
from kvsidecar.engines._layer.requests import hinted_outlook
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines.sglang import _layouts, _needs, _others, _release
from kvsidecar.engines.sglang._audits import PageFormat
from kvsidecar.engines.sglang._keys import format_of
from kvsidecar.engines.sglang._others import Foreign
from kvsidecar.engines.sglang._pages import Pages
from kvsidecar.keys import Value

# Flat pages have none, and are never another kind of writer's.
_NO_SLOTS = torch.empty(0, dtype=torch.long)


class _Copy(NamedTuple):
    pages: int
    gigabytes_per_second: float


class KVSidecarStorage(HiCacheStorage):
    """Loaded by `--hicache-storage-backend dynamic`. SGLang calls it from several threads."""

    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, options: Mapping[str, Any] | None = None) -> None:
        _release.RELEASE.check(_needs.STORAGE_NEEDS)
        extra = {} if config.extra_config is None else config.extra_config
        # SGLang reads this after it has made us, and would otherwise copy each page once more.
        self._zero_copy = bool(extra.setdefault("interface_v1", 1))
        self._config = config
        self._pages = Pages(extra)
        self._guard = self._pages.client.guard
        self._pages.auditor.sees_pages = config.tp_rank == 0 or not _release.is_replicated(config)
        # The threads whose last lookup was a whole batch that hit, so that their next goes on from it.
        self._continuing: set[int] = set()
        if config.tp_rank == 0:
            self._pages.client.announce("SGLang's HiCache backend", _release.RELEASE)
        self._pools: dict[str, Any] = {}
        # Bounded, because SGLang only collects them when its metrics are on.
        self._reads: deque[_Copy] = deque(maxlen=4096)
        self._writes: deque[_Copy] = deque(maxlen=4096)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: PoolName) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pools[host_pool_name] = host_pool
        # A flat page need not be in the same order as its pieces.
        flat = host_pool_name == PoolName.KV and not self._zero_copy
        sizes = (
            None if flat else [len(piece) for piece in _pieces(host_pool, torch.arange(host_pool.page_size))]
        )
        dtypes = [str(getattr(host_pool, name, None)) for name in ("dtype", "temporal_dtype")]
        layout = [type(host_pool).__name__, host_pool.storage_format_tag, host_pool.layout, dtypes, sizes]

        config = self._config
        is_split = self._differs_by_rank(host_pool, host_pool_name)

        def split(rank: int) -> Value:
            return {
                "tp": [rank, config.tp_size] if is_split else None,
                "pp": [config.pp_rank, config.pp_size, getattr(host_pool, "start_layer", None)],
                "cp": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
            }

        is_new = host_pool_name not in self._pages.keys.formats
        self._pages.keys.add_pool(host_pool_name, layout, split(config.tp_rank))
        if host_pool_name != PoolName.KV:
            return
        # Only these hold nothing but one dtype, in equal shares for the layers.
        is_plain = type(host_pool) in (MHATokenToKVPoolHost, MLATokenToKVPoolHost)
        if is_plain:
            self._pages.auditor.format = PageFormat(host_pool.dtype, host_pool.layer_num)

        def find_pool() -> _layouts.Pool:
            if flat or not is_plain:
                raise Unseen(f"it copies flat pages, or its host pool is a {type(host_pool).__name__}")
            views = _layouts.of_host_pool(host_pool, isinstance(host_pool, MLATokenToKVPoolHost))
            pieces = list(
                zip(*host_pool.get_page_buffer_meta(torch.arange(host_pool.page_size)), strict=True)
            )
            return _layouts.Pool(views, pieces, *((config.tp_rank, config.tp_size) if is_split else (0, 1)))

        if is_new:
            self._pages.others.join_family(
                find_pool, lambda rank: format_of(PoolName.KV, layout, split(rank))
            )

    def consumes_kv_hints(self) -> bool:
        return self._zero_copy

    def batch_exists(self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None) -> int:
        with self._guard:
            # SGLang may ask in batches. Only a prompt's first is audited, so that nothing is loaded.
            thread = threading.get_ident()
            is_continued = thread in self._continuing and len(keys) <= STORAGE_BATCH_SIZE
            self._continuing.discard(thread)
            lengths = self._pages.restorable(
                keys, (), is_continued=is_continued, outlook=_outlook(extra_info)
            )
            hit = max(lengths, default=0)
            if hit == len(keys) == STORAGE_BATCH_SIZE:
                self._continuing.add(thread)
            return hit
        return 0

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        with self._guard:
            lengths = self._pages.restorable(keys, pool_transfers or (), outlook=_outlook(extra_info))
            longest = max(lengths, default=0)
            pools = [PoolName.KV, *(other.name for other in pool_transfers or ())]
            return PoolTransferResult(longest, dict.fromkeys(pools, longest), lengths)
        return PoolTransferResult(0, {}, [])

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: HiCacheStorageExtraInfo | None = None
    ) -> list[bool]:
        return self._read_slots(PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: HiCacheStorageExtraInfo | None = None
    ) -> list[bool]:
        return self._write_slots(PoolName.KV, keys, host_indices, extra_info)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {one.name: self._read_slots(one.name, one.keys or [], one.host_indices) for one in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {
            one.name: self._write_slots(one.name, one.keys or [], one.host_indices, extra_info)
            for one in transfers
        }

    def batch_get(
        self, keys: list[str], target_locations: Sequence[torch.Tensor], target_sizes: object = None
    ) -> list[torch.Tensor | None]:
        count = 0
        with self._guard:
            count = self._read(PoolName.KV, keys, target_locations)
        return [page if number < count else None for number, page in enumerate(target_locations)]

    def batch_set(
        self,
        keys: list[str],
        values: Sequence[torch.Tensor],
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        with self._guard:
            return self._write(PoolName.KV, keys, values, None) == len(keys)
        return False

    def exists(self, key: str) -> bool:
        with self._guard:
            return bool(self._pages.restorable([key], (), is_continued=True))
        return False

    def get(
        self, key: str, target_location: torch.Tensor, target_sizes: object = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: torch.Tensor, target_location: object = None, target_sizes: object = None
    ) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Removes this model's chunks, and leaves other models' alone."""
        self._pages.client.clear_model()

    def get_stats(self) -> StorageMetrics | None:
        """The copies since the last call."""
        with self._guard:
            reads = [self._reads.popleft() for _ in range(len(self._reads))]
            writes = [self._writes.popleft() for _ in range(len(self._writes))]
            return StorageMetrics(
                prefetch_pgs=[copy.pages for copy in reads],
                backup_pgs=[copy.pages for copy in writes],
                prefetch_bandwidth=[copy.gigabytes_per_second for copy in reads],
                backup_bandwidth=[copy.gigabytes_per_second for copy in writes],
            )
        return None

    def close(self) -> None:
        with self._guard:
            self._pages.client.close()

    def _differs_by_rank(self, pool: Any, name: PoolName) -> bool:
        """It refuses a pool that differs by rank if SGLang would store the first rank's pages only."""
        if not _release.is_replicated(self._config) or name == PoolName.MAMBA:
            return True
        if not isinstance(pool, MHATokenToKVPoolHost):
            return False
        is_written = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and _release.every_rank_writes_drafts(
            HiCacheStorage
        )
        if self._config.tp_size > 1 and not is_written:
            raise ValueError(
                f"kvsidecar cannot cache an MLA model's MHA pool {str(name)!r} on several ranks, since this "
                "SGLang stores it from the first rank only: upgrade SGLang, or use no MHA draft model"
            )
        return True

    def _read_slots(self, pool: PoolName, hashes: Sequence[str], slots: torch.Tensor) -> list[bool]:
        count = 0
        with self._guard:
            count = self._read(pool, hashes, self._buffers(pool, len(hashes), slots), slots)
        return [page < count for page in range(len(hashes))]

    def _write_slots(
        self,
        pool: PoolName,
        hashes: Sequence[str],
        slots: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None,
    ) -> list[bool]:
        count = 0
        with self._guard:
            count = self._write(pool, hashes, self._buffers(pool, len(hashes), slots), extra_info, slots)
        return [page < count for page in range(len(hashes))]

    def _buffers(self, name: PoolName, pages: int, slots: torch.Tensor) -> list[Buffer]:
        if not pages:
            return []
        pool = self._pools[name]
        if len(slots) != pages * pool.page_size:
            raise ValueError(
                f"{len(slots)} slots of the {name} pool are not {pages} pages of {pool.page_size}"
            )
        pieces = _pieces(pool, slots)
        each = len(pieces) // pages
        return [pieces[page * each : (page + 1) * each] for page in range(pages)]

    def _read(
        self,
        pool: PoolName,
        hashes: Sequence[str],
        buffers: Sequence[Buffer],
        slots: torch.Tensor = _NO_SLOTS,
    ) -> int:
        places = self._pages.keys_to_get(pool, hashes)
        started = time.perf_counter()
        count = 0
        for pages, run in _others.runs(places):
            if isinstance(run, Foreign):
                count += self._convert(run, self._page_ids(pool, slots)[pages.start : pages.stop])
            else:
                count += self._pages.client.get_into(run, buffers[pages.start : pages.stop])
            if count < pages.stop:
                break
        _record(self._reads, buffers[:count], started)
        self._pages.count_loaded(count)
        return count

    def _convert(self, pages: Foreign, page_ids: Sequence[int]) -> int:
        """Returns how many leading pages it has filled."""
        read = pages.read(page_ids)
        gets = self._pages.others.cache.gets(read)
        chunks = min(self._pages.client.get_into(get.keys, get.buffers, part=get.part) for get in gets)
        tokens = read.starts[0] + chunks * pages.chain.chunk_tokens - pages.tokens.start
        return max(0, min(len(page_ids), tokens * len(page_ids) // len(pages.tokens)))

    def _page_ids(self, pool: PoolName, slots: torch.Tensor) -> list[int]:
        size = self._pools[pool].page_size
        return list((slots[::size] // size).tolist())

    def _write(
        self,
        pool: PoolName,
        hashes: Sequence[str],
        buffers: Sequence[Buffer],
        extra_info: HiCacheStorageExtraInfo | None,
        slots: torch.Tensor = _NO_SLOTS,
    ) -> int:
        before = extra_info.prefix_keys if extra_info else None
        parent = self._pages.parent_of(pool, before[-1]) if before else None
        pages = self._pages.keys_to_put(pool, hashes)
        if not self._pages.confirm(pages) or not self._pages.auditor.check(
            pages.own, lambda at: self._page_ids(pool, slots)[at], lambda at: _joined(buffers[at])
        ):
            return 0
        started = time.perf_counter()
        stored = self._pages.put(pool, pages, buffers, parent)
        _record(self._writes, buffers[: stored.cached], started)
        return stored.reported


def _outlook(extra_info: HiCacheStorageExtraInfo | None) -> str | None:
    return hinted_outlook(extra_info and (extra_info.extra_info or {}).get("kv_hints"))


def _pieces(pool: Any, slots: torch.Tensor) -> list[memoryview]:
    """The memory of whole pages of a host pool, page by page."""
    places = pool.get_page_buffer_meta(slots)
    if places is None:
        # This pool only numbers the pages of others, but SGLang still asks whether its pages are stored.
        return [memoryview(bytearray(1)) for _ in range(len(slots) // pool.page_size)]
    return [
        memoryview((ctypes.c_ubyte * size).from_address(address))
        for address, size in zip(*places, strict=True)
    ]


def _joined(page: Buffer) -> torch.Tensor:
    if isinstance(page, torch.Tensor):
        return page.flatten().view(torch.uint8)
    return torch.cat([torch.frombuffer(piece, dtype=torch.uint8) for piece in page])


def _record(log: deque[_Copy], pages: Sequence[Buffer], started: float) -> None:
    if pages:
        page_bytes = sum(map(len, pages[0])) if isinstance(pages[0], list) else pages[0].nbytes
        log.append(_Copy(len(pages), len(pages) * page_bytes / 1e9 / (time.perf_counter() - started)))
