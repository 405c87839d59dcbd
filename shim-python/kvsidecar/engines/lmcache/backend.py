"""An LMCache storage plug-in that is also the allocator: a put only commits, and a get is a view."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from lmcache.utils import CacheEngineKey, LayerCacheEngineKey
from lmcache.v1.memory_management import MemoryFormat, MemoryObj

from kvsidecar import Span, Unavailable
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.lmcache import _needs, _release
from kvsidecar.engines.lmcache._keys import BATCH, EngineKeys, check_caller, tenant_of
from kvsidecar.engines.lmcache._memory import Form, PoolAllocator, PoolObject
from kvsidecar.engines.lmcache._pins import Pins
from kvsidecar.engines.lmcache._puts import Callback, Puts
from kvsidecar.engines.lmcache._release import Config, Metadata
from kvsidecar.engines.lmcache._settings import EngineSettings

AllocatorBackendInterface: Any = _release.in_process(
    "storage_backend.abstract_backend:AllocatorBackendInterface"
)
StoragePluginInterface: Any = _release.in_process("storage_backend.abstract_backend:StoragePluginInterface")

_ALLOCATOR_NAME = "MaruBackend"
"""The only name under which LMCache lets a plug-in allocate."""


class KVSidecarBackend(StoragePluginInterface, AllocatorBackendInterface):
    def __init__(
        self,
        config: Config,
        metadata: Metadata,
        loop: asyncio.AbstractEventLoop,
        dst_device: str = "cpu",
        local_cpu_backend: Any = None,
    ) -> None:
        _release.RELEASE.check(_needs.BACKEND_NEEDS)
        super().__init__(dst_device, config, metadata, local_cpu_backend, loop)
        settings = EngineSettings.of(config)
        check_caller(metadata)
        device = torch.device(dst_device)
        self._cuda_device = (device.index or 0) if device.type == "cuda" else None
        self._client = EngineClient(
            metadata.model_name,
            settings,
            populate=metadata.role != "scheduler",
            cuda_device=self._cuda_device,
        )
        self._guard = self._client.guard
        self._keys = EngineKeys(self._client, config, metadata)
        self._allocator = self.initialize_allocator(config, metadata)
        self._puts = Puts(self._client, self._store, settings.max_puts_in_flight)
        self._pins = Pins()
        self._prefetches: set[str] = set()
        self._closed = False
        loop.call_soon_threadsafe(self._expire_pins)
        if metadata.worker_id == 0:
            self._client.announce("LMCache's storage backend", _release.RELEASE)

    def __str__(self) -> str:
        return type(self).__name__

    def initialize_allocator(self, config: Config, metadata: Metadata) -> PoolAllocator:
        return PoolAllocator(self._client, Form.usual(config, metadata), self._cuda_device is not None)

    def get_memory_allocator(self) -> PoolAllocator:
        return self._allocator

    def get_allocator_backend(self) -> AllocatorBackendInterface:
        # Naming ourselves beside LMCache's own allocator would make it copy even the chunks that we have.
        return self if self.local_cpu_backend is None else self.local_cpu_backend

    def allocate(
        self,
        shapes: Any,
        dtypes: Any,
        fmt: MemoryFormat | None = None,
        eviction: bool = True,
        busy_loop: bool = True,
    ) -> MemoryObj | None:
        """The sidecar always evicts to make room, and we never wait for it."""
        return self._allocator.allocate(shapes, dtypes, fmt)

    def batched_allocate(
        self,
        shapes: Any,
        dtypes: Any,
        batch_size: int,
        fmt: MemoryFormat | None = None,
        eviction: bool = True,
        busy_loop: bool = True,
    ) -> list[MemoryObj] | None:
        return self._allocator.batched_allocate(shapes, dtypes, batch_size, fmt)

    def calculate_chunk_budget(self) -> int:
        return int(self._client.stats().get("size_bytes", 0)) // Form.usual(self.config, self.metadata).nbytes

    def batched_submit_put_task(
        self,
        keys: Sequence[CacheEngineKey],
        objs: list[MemoryObj],
        transfer_spec: Any = None,
        on_complete_callback: Callback | None = None,
    ) -> list[Future[int]]:
        return [self._puts.submit(keys, objs, on_complete_callback)]

    async def async_batched_submit_put_task(
        self,
        keys: Sequence[CacheEngineKey],
        objs: list[MemoryObj],
        transfer_spec: Any = None,
        on_complete_callback: Callback | None = None,
    ) -> None:
        # Cancelling the put itself would leave its keys in flight.
        await asyncio.shield(asyncio.wrap_future(self._puts.submit(keys, objs, on_complete_callback)))

    def exists_in_put_tasks(self, key: CacheEngineKey) -> bool:
        return key in self._puts

    def contains(self, key: CacheEngineKey, pin: bool = False) -> bool:
        with self._guard:
            # LMCache asks for the first layer, and takes the answer for all of them.
            return self._count_present(self._keys.layers(key), pin=False) > 0 and (not pin or self.pin(key))
        return False

    def batched_contains(self, keys: Sequence[CacheEngineKey], pin: bool = False) -> int:
        with self._guard:
            return self._count_present(keys, pin)
        return 0

    async def batched_async_contains(
        self, lookup_id: str, keys: list[CacheEngineKey], pin: bool = False
    ) -> int:
        count = await asyncio.to_thread(self.batched_contains, keys, pin)
        if pin and count:
            self._prefetches.add(lookup_id)
        return count

    def get_blocking(self, key: CacheEngineKey) -> MemoryObj | None:
        return self.batched_get_blocking([key])[0]

    def batched_get_blocking(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj | None]:
        """None from the first miss on, as a chunk is useless without its prefix."""
        plugins = self.config.storage_plugins or ()
        kept = (
            self.local_cpu_backend is not None
            and self.local_cpu_backend.use_hot
            and _ALLOCATOR_NAME not in plugins
        )
        objects = self._get(keys, self._copy_to_local_cpu if kept else self._allocator.open)
        return objects + [None] * (len(keys) - len(objects))

    def get_non_blocking(
        self, key: CacheEngineKey, location: str | None = None
    ) -> Future[MemoryObj | None] | None:
        if not self.contains(key):
            return None
        return asyncio.run_coroutine_threadsafe(asyncio.to_thread(self.get_blocking, key), self.loop)

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: list[CacheEngineKey], transfer_spec: Any = None
    ) -> list[MemoryObj]:
        objects = await asyncio.to_thread(self._get, keys, self._allocator.open)
        if lookup_id in self._prefetches:
            self._prefetches.remove(lookup_id)
            for key, memory in zip(keys, objects, strict=False):
                # LMCache never unpins a prefetched key, so the pin ends with the object. A collection can
                # run inside any lock, hence the detour through the loop.
                weakref.finalize(memory, self.loop.call_soon_threadsafe, self.unpin, key).atexit = False
                # It counts the object down after the load, and again when the request ends.
                memory.ref_count_up()
        elif self.config.use_layerwise and len(objects) < len(keys):
            # A layer-wise load cannot report a miss: the model would run on whatever the blocks held.
            raise Unavailable("a chunk was lost during a layer-wise load: pin it with a lookup first")
        return objects

    def pin(self, key: CacheEngineKey) -> bool:
        with self._guard:
            if views := self._views([key]):
                self._pins.add(key, views[0])
                return True
        return False

    def unpin(self, key: CacheEngineKey) -> bool:
        return self._pins.release(key)

    def batched_unpin(self, keys: Sequence[CacheEngineKey]) -> None:
        for key in keys:
            self._pins.release(key)

    def remove(self, key: CacheEngineKey, force: bool = True) -> bool:
        with self._guard:
            keys = [key] if isinstance(key, LayerCacheEngineKey) else self._keys.layers(key)
            if not force and self._pins.leading(keys):
                return False
            if any(key in self._puts for key in keys):
                self._puts.drain()
            self._pins.drop(keys)
            return self._client.remove([key for chain in self._keys.chains(keys) for key in chain]) > 0
        return False

    def clear(self) -> int:
        """Removes this model's chunks, those of other ranks and engines too, and estimates their tokens."""
        self._puts.drain()
        self._pins.clear()
        removed = self._client.clear_model()
        return int(removed * self.config.chunk_size // (self._keys.per_chunk * len(self._keys.ranks)))

    def touch_cache(self) -> None:
        """The sidecar has counted the use already, at the lookup."""

    def close(self) -> None:
        self._closed = True
        self._pins.clear()
        self._client.close()

    def _count_present(self, keys: Sequence[CacheEngineKey], pin: bool) -> int:
        views = self._pins.leading(keys)
        count = len(views)
        if count < len(keys):
            count = max(count, self._keys.look_up(keys))
        if pin:
            views = self._views(keys[:count])
            count = len(views)
        if len(keys) % self._keys.per_chunk == 0:
            # LMCache would never unpin the layers of a chunk that lacks some.
            count -= count % self._keys.per_chunk
        if pin:
            for key, view in zip(keys[:count], views, strict=False):
                self._pins.add(key, view)
        return count

    def _get(self, keys: Sequence[CacheEngineKey], open_view: Callable[[Span], MemoryObj]) -> list[MemoryObj]:
        """The objects of the leading chunks that are cached."""
        with self._guard:
            objects = [open_view(view) for view in self._views(keys)]
            self._client.count_loaded(self._keys.count_tokens(keys[: len(objects)]))
            return objects
        return []

    def _views(self, keys: Sequence[CacheEngineKey]) -> list[Span]:
        views = self._pins.leading(keys)
        pinned = len(views)
        for chain in self._keys.chains(keys[pinned:BATCH]):
            if rest := chain[len(views) - pinned :]:
                views += self._client.view(rest, writable=True)
        return views

    def _store(self, engine_keys: list[CacheEngineKey], objects: list[MemoryObj]) -> int:
        if not engine_keys or not (chains := self._keys.chains(engine_keys)):
            return 0
        keys = chains[0]
        if self._cuda_device is not None and self.config.use_layerwise:
            # The layer-wise connectors may hand a layer over while the device still writes it.
            torch.cuda.synchronize(self._cuda_device)
        taken = [memory.take_reservation() if isinstance(memory, PoolObject) else None for memory in objects]
        reservations = [span for span in taken if span is not None]
        # LMCache allocates before it says for which request, so reservations are the default tenant's.
        tenant = tenant_of(engine_keys)
        if len(reservations) == len(keys) and self._client.tenants(tenant)[:1] == self._client.tenants(None):
            return self._client.commit(keys, reservations)
        # Ranks and layers have chains of their own, which would be declined apart.
        optional = len(self._keys.ranks) * self._keys.per_chunk == 1
        return self._client.put(
            keys, list(map(self._allocator.pieces, objects)), optional=optional, tenant=tenant
        )

    def _copy_to_local_cpu(self, view: Span) -> MemoryObj | None:
        """LMCache's CPU cache keeps what we return, and evicts only when its own memory is full."""
        memory = self.local_cpu_backend.allocate(*self._allocator.form(view), busy_loop=False)
        if memory is not None:
            self._client.read([view], [memory.byte_array])
        return memory

    def _expire_pins(self) -> None:
        """LMCache never unpins for a request that is aborted or looked up twice."""
        if not self._closed:
            lifetime, interval = _release.pin_seconds(self.config)
            self._pins.expire(lifetime)
            self.loop.call_later(interval, self._expire_pins)
