"""The HiCache storage backend: pages go between SGLang's host pools and the sidecar in one copy."""

import ctypes
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvsidecar.client import Buffer
from kvsidecar.engines.sglang._pages import Pages


class _Copy(NamedTuple):
    pages: int
    gigabytes_per_second: float


class KVSidecarStorage(HiCacheStorage):
    """Loaded by `--hicache-storage-backend dynamic`. SGLang calls it from several threads."""

    def __init__(self, config: HiCacheStorageConfig, options: Mapping[str, Any] | None = None) -> None:
        extra = {} if config.extra_config is None else config.extra_config
        # SGLang reads this after it has made us, and would otherwise copy each page once more.
        self._zero_copy = bool(extra.setdefault("interface_v1", 1))
        self._config = config
        self._pages = Pages(extra)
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
        # Even beside MLA, a recurrent state and an MHA draft model's KV differ from rank to rank.
        sharded = host_pool_name == PoolName.MAMBA or isinstance(host_pool, MHATokenToKVPoolHost)
        split = {
            "tp": None if config.is_mla_model and not sharded else [config.tp_rank, config.tp_size],
            "pp": [config.pp_rank, config.pp_size, getattr(host_pool, "start_layer", None)],
            "cp": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
        }
        self._pages.add_pool(host_pool_name, layout, split)

    def batch_exists(self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None) -> int:
        return self._pages.present(PoolName.KV, keys)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        lengths, longest = self._pages.restorable(keys, pool_transfers or (), pins={})
        return PoolTransferResult(max(lengths, default=0), longest, lengths)

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: HiCacheStorageExtraInfo | None = None
    ) -> list[bool]:
        return self._read(PoolName.KV, keys, self._buffers(PoolName.KV, len(keys), host_indices))

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: HiCacheStorageExtraInfo | None = None
    ) -> list[bool]:
        return self._write(PoolName.KV, keys, self._buffers(PoolName.KV, len(keys), host_indices), extra_info)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {transfer.name: self._read(*self._unpack(transfer)) for transfer in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {transfer.name: self._write(*self._unpack(transfer), extra_info) for transfer in transfers}

    def batch_get(
        self, keys: list[str], target_locations: Sequence[torch.Tensor], target_sizes: object = None
    ) -> list[torch.Tensor | None]:
        filled = self._read(PoolName.KV, keys, target_locations)
        return [page if whole else None for page, whole in zip(target_locations, filled, strict=True)]

    def batch_set(
        self,
        keys: list[str],
        values: Sequence[torch.Tensor],
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        return all(self._write(PoolName.KV, keys, values, None))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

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
        self._pages.clear()

    def get_stats(self) -> StorageMetrics:
        """The copies since the last call."""
        reads, writes = ([log.popleft() for _ in range(len(log))] for log in (self._reads, self._writes))
        return StorageMetrics(
            prefetch_pgs=[copy.pages for copy in reads],
            backup_pgs=[copy.pages for copy in writes],
            prefetch_bandwidth=[copy.gigabytes_per_second for copy in reads],
            backup_bandwidth=[copy.gigabytes_per_second for copy in writes],
        )

    def close(self) -> None:
        self._pages.close()

    def _unpack(self, transfer: PoolTransfer) -> tuple[PoolName, list[str], list[Buffer]]:
        hashes = transfer.keys or []
        return transfer.name, hashes, self._buffers(transfer.name, len(hashes), transfer.host_indices)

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

    def _read(self, pool: PoolName, hashes: Sequence[str], buffers: Sequence[Buffer]) -> list[bool]:
        chain, started = self._pages.keys(pool, hashes), time.perf_counter()
        count = self._pages.client.get_into(chain, buffers[: len(chain)]) if chain else 0
        _record(self._reads, buffers[:count], started)
        return [page < count for page in range(len(hashes))]

    def _write(
        self,
        pool: PoolName,
        hashes: Sequence[str],
        buffers: Sequence[Buffer],
        extra_info: HiCacheStorageExtraInfo | None,
    ) -> list[bool]:
        before = extra_info.prefix_keys[-1:] if extra_info and extra_info.prefix_keys else []
        parent = next(iter(self._pages.keys(pool, before)), None)
        chain, started = self._pages.keys(pool, hashes), time.perf_counter()
        count = self._pages.client.put(chain, buffers[: len(chain)], parent=parent) if chain else 0
        _record(self._writes, buffers[:count], started)
        return [page < count for page in range(len(hashes))]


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


def _record(log: deque[_Copy], pages: Sequence[Buffer], started: float) -> None:
    if pages:
        page_bytes = sum(map(len, pages[0])) if isinstance(pages[0], list) else pages[0].nbytes
        log.append(_Copy(len(pages), len(pages) * page_bytes / 1e9 / (time.perf_counter() - started)))
