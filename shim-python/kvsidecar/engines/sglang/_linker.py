"""The layer-wise connector: pages go straight between SGLang's device pools and the sidecar.

SGLang aborts a request whose load fails once it has started. So a load first takes views of all its pages, on
every rank, or is refused and recomputed. Views outlast both eviction and the sidecar.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker
from sglang.srt.runtime_context import get_context, get_parallel

from kvsidecar._core import Chunks, Views
from kvsidecar.engines._layer.client import pin_name
from kvsidecar.engines.sglang import _device_pools, _layouts, _needs, _others, _release
from kvsidecar.engines.sglang._device_pools import DevicePool, unsupported
from kvsidecar.engines.sglang._keys import format_of
from kvsidecar.engines.sglang._others import Foreign
from kvsidecar.engines.sglang._pages import PageKeys, Pages
from kvsidecar.engines.sglang._streams import Streams
from kvsidecar.keys import Value


class _Load(NamedTuple):
    pool: DevicePool
    slots: torch.Tensor
    views: dict[int, Views]
    """By shard, of which the engine's own pages have one."""
    foreign: Foreign | None = None


class _Store(NamedTuple):
    name: PoolName
    slots: torch.Tensor
    keys: PageKeys


class KVSidecarLinker(UnifiedCacheLinker):
    """Loaded by `--unified-cache-external-linker-backend dynamic`. Only the scheduler's thread calls it."""

    def __init__(
        self,
        server_args: object,
        params: CacheInitParams,
        *,
        components: Collection[ComponentType],
        extra_config: Mapping[str, Any] | None = None,
        forward_stream: object = None,
    ) -> None:
        _release.RELEASE.check(_needs.LINKER_NEEDS)
        self._record_ready = _release.ready_recorder(self)
        _check_supported(params, components)
        cache = params.token_to_kv_pool_allocator.get_kvcache()
        self.pools = _device_pools.of_cache(cache, params.req_to_token_pool)
        if PoolName.SWA in self.pools and ComponentType.SWA not in components:
            raise unsupported("sliding-window layers that the radix cache does not track")
        if (PoolName.MAMBA in self.pools) != (ComponentType.MAMBA in components):
            raise unsupported(f"Mamba layers beside the KV pool {type(cache).__name__}")
        self.forward_stream = forward_stream
        layers = 1 + max(layer for pool in self.pools.values() for layer in pool.numbers)
        self.layer_done_counter = LayerWiseLoadCounter(layers)
        if PoolName.MAMBA in self.pools:
            _release.make_states_wait(params.req_to_token_pool, self.layer_done_counter)
        self._device = self.pools[PoolName.KV].device
        self._pages = Pages(extra_config or {}, patient=False)
        if self._device.type == "cuda":
            self._pages.client.register(self._device.index)
        self._pages.auditor.format = self.pools[PoolName.KV].page_format

        parallel = get_parallel()

        def split(pool: DevicePool, rank: int) -> Value:
            return {
                "tp": None if pool.replicated else [rank, parallel.attn_tp_size],
                "cp": [params.attn_cp_rank, params.attn_cp_size],
            }

        for name, pool in self.pools.items():
            self._pages.keys.add_pool(name, pool.layout, split(pool, parallel.attn_tp_rank))
        # Each node has a sidecar of its own, so each needs a writer of the pages that all ranks share.
        ranks_per_node = max(1, parallel.tp_size // get_context().config_leaf("nnodes"))
        self._writes_replicated = parallel.attn_tp_rank == 0 or parallel.tp_rank % ranks_per_node == 0
        self._groups = _groups(params)

        self._pins: set[str] = set()
        self._queued: dict[str, list[_Load]] = {}
        self._stores: deque[Future[bool]] = deque()
        client = self._pages.client
        # Set once a copy has failed, so that SGLang need abort no more requests.
        self._loads_are_broken = not client.choose_copy_method(self.pools[PoolName.KV].sample())
        full = self.pools[PoolName.KV]
        ranks = (0, 1) if full.replicated else (parallel.attn_tp_rank, parallel.attn_tp_size)
        self._pages.others.join_family(
            lambda: _layouts.Pool(_layouts.of_device_pool(cache), full.first_pieces(), *ranks),
            lambda rank: format_of(PoolName.KV, full.layout, split(full, rank)),
        )
        self._guard = client.guard
        self._streams = Streams(self._device, client.timeout)
        self._loader = client.lane("load")
        self._storer = client.lane("store")
        if parallel.tp_rank == 0:
            client.announce("SGLang's linker", _release.RELEASE)

    def lookup(self, rid: str, transfers: list[PoolTransfer]) -> list[int]:
        with self._guard:
            if not self._loads_are_broken:
                return self._look_up(rid, transfers)
        return []

    def load(self, rid: str, transfers: list[PoolTransfer]) -> bool:
        loads = None
        with self._guard:
            loads = self._take_views(transfers)
        everywhere = torch.tensor([int(loads is not None)])
        for group in self._groups:
            torch.distributed.all_reduce(everywhere, torch.distributed.ReduceOp.MIN, group)
        if loads is None or not everywhere.item():
            return False
        self._queued[rid] = loads
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return self._queued.pop(rid, None) is not None

    def start_layer_wise_loading(self) -> int:
        self._unpin()
        if not self._queued:
            return -1
        loads = list(itertools.chain.from_iterable(self._queued.values()))
        self._queued.clear()
        index: int = self.layer_done_counter.update_producer()
        with self._guard:
            # The slots may be ones that the forward pass before this is still using.
            self._loader.submit(partial(self._load_layers, index, loads, self._record_ready()), failed=None)
            return index
        # It is too late to recompute, so this waits for the whole device instead.
        torch.get_device_module(self._device).synchronize()
        self._loader.submit(partial(self._load_layers, index, loads, []), failed=None)
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return bool(self.layer_done_counter.finish(counter_index))

    def offload(self, transfers: list[PoolTransfer], session_id: str | None = None) -> bool:
        """Always accepts, so that all ranks agree. SGLang locks the node until the result is popped."""
        with self._guard:
            self._stores.append(self._start_store(transfers))
            return True
        self._stores.append(self._storer.submit(lambda: False, failed=False))
        return True

    def num_completed_offloads(self) -> int:
        # This is called once in each step of the scheduler, and a lookup is only good for its own step.
        self._unpin()
        return sum(1 for _ in itertools.takewhile(Future.done, self._stores))

    def pop_completed_offload(self) -> bool:
        return self._stores.popleft().result()

    def reset(self) -> None:
        self._unpin()
        self._queued.clear()
        self._loader.drain()
        self.layer_done_counter.reset()
        self._storer.drain()
        self._stores.clear()

    def close(self) -> None:
        with self._guard:
            self.reset()
            self._pages.client.close()

    def _look_up(self, rid: str, transfers: list[PoolTransfer]) -> list[int]:
        full, *others = sorted(transfers, key=lambda transfer: transfer.name != PoolName.KV)
        self._pins.add(pin_name(rid))
        lengths = self._pages.restorable(full.keys, others, pin_name(rid))
        if not lengths and not self._pages.auditor.awaits_any():
            self._pins.discard(pin_name(rid))
        return lengths

    def _take_views(self, transfers: list[PoolTransfer]) -> list[_Load] | None:
        """None unless this rank has every page."""
        loads = []
        for transfer in transfers:
            places = self._pages.keys_to_get(transfer.name, transfer.keys)
            if len(places) < len(transfer.keys):
                return None
            for pages, run in _others.runs(places):
                foreign = run if isinstance(run, Foreign) else None
                views = {}
                for shard, (keys, part) in self._shards(run).items():
                    views[shard] = self._pages.client.view_all(keys, part)
                    if len(views[shard]) < len(keys):
                        return None
                size = len(transfer.device_indices) // len(places)
                slots = transfer.device_indices[pages.start * size : pages.stop * size]
                loads.append(_Load(self.pools[transfer.name], slots, views, foreign))
        return loads

    def _shards(self, run: list[bytes] | Foreign) -> dict[int, tuple[Sequence[bytes], int]]:
        """The keys and the part of each shard that this rank needs."""
        if not isinstance(run, Foreign):
            return {0: (run, 0)}
        read = run.read()
        return {shard: read.of_shard(shard) for shard in self._pages.others.cache.shards(read.kind)}

    def _start_store(self, transfers: list[PoolTransfer]) -> Future[bool]:
        stores = []
        whole = True
        for transfer in transfers:
            # The keys are made now, since the weights may have changed by the time of the copy.
            keys = self._pages.keys_to_put(transfer.name, transfer.keys)
            whole &= len(keys.own) == len(transfer.keys)
            stores.append(_Store(transfer.name, transfer.device_indices, keys))
        return self._storer.submit(partial(self._store, stores, whole, self._record_ready()), failed=False)

    def _unpin(self) -> None:
        while self._pins:
            with self._guard:
                self._pages.client.unpin(self._pins.pop())

    def _load_layers(self, index: int, loads: list[_Load], ready: Sequence[Any]) -> None:
        try:
            with self._streams.after(ready):
                pages = [load.pool.pages(load.slots) for load in loads]
                by_layer = zip(*map(self._reads, loads, pages), strict=True)
                for layer, reads in enumerate(by_layer):
                    for read in itertools.chain.from_iterable(reads):
                        self._pages.client.read_all(*read)
                    self.layer_done_counter.complete(index, layer)
            self._pages.count_loaded(sum(map(len, pages)))
        except Exception as error:
            self._loads_are_broken = True
            self.layer_done_counter.fail(index, error)
            raise
        finally:
            # An error's traceback would keep the views for as long as anything keeps the error.
            for load in loads:
                for views in load.views.values():
                    views.release()

    def _reads(self, load: _Load, pages: torch.Tensor) -> Iterator[list[tuple[Views, Chunks, int]]]:
        """For each layer in turn, the views to read, their buffers, and where in the chunks to start."""
        layers = range(self.layer_done_counter.num_layers)
        if load.foreign:
            read = load.foreign.read(load.pool.ids(pages).tolist())
            for gets in self._pages.others.cache.by_layer(read, layers):
                yield [(load.views[get.shard], get.buffers, 0) for get in gets]
        else:
            for place in load.pool.by_layer(pages, layers):
                yield [(load.views[0], *place)] if place else []

    def _store(self, stores: list[_Store], whole: bool, ready: Sequence[Any]) -> bool:
        with self._streams.after(ready):
            for name, slots, keys in stores:
                pool = self.pools[name]
                pages = pool.pages(slots)[: len(keys.own)]
                if not self._pages.confirm(keys) or not self._is_right(pool, keys, pages):
                    return False
                if self._writes_replicated or not pool.replicated:
                    whole &= (
                        self._pages.put(name, keys, pool.whole(pages), None).reported == len(keys.own) > 0
                    )
        return whole

    def _is_right(self, pool: DevicePool, keys: PageKeys, pages: torch.Tensor) -> bool:
        return self._pages.auditor.check(
            keys.own, lambda at: int(pool.ids(pages[at])), lambda at: pool.copy_of(pages[at])
        )


def _check_supported(params: CacheInitParams, components: Collection[ComponentType]) -> None:
    if others := set(components) - {ComponentType.FULL, ComponentType.SWA, ComponentType.MAMBA}:
        raise unsupported(" or ".join(sorted(f"{other.name.title()} layers" for other in others)))
    if params.mtp_draft_device_pools or params.mtp_draft_mamba_pools or params.sidecar_draft_device_pools:
        raise unsupported("a draft model's KV")
    if params.pp_size > 1:
        # SGLang does not make the stages agree on a linker's hit.
        raise unsupported("pipeline parallelism")
    if get_parallel().attn_dcp_size > 1:
        raise ValueError("kvsidecar does not support decode context parallelism")


def _groups(params: CacheInitParams) -> list[Any]:
    """The process groups over which SGLang makes a batch's ranks agree."""

    def several(*groups: Any) -> list[Any]:
        return [
            group for group in groups if group is not None and torch.distributed.get_world_size(group) > 1
        ]

    return several(params.attn_cp_cache_group, params.attn_tp_cache_group) or several(params.tp_cache_group)
