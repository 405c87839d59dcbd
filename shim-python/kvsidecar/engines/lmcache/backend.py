"""An LMCache storage plug-in that is also the allocator: a put only commits, and a get is a view."""

import asyncio
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from lmcache.utils import CacheEngineKey, LayerCacheEngineKey
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.memory_management import MemoryFormat, MemoryObj
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.storage_backend.abstract_backend import AllocatorBackendInterface, StoragePluginInterface

from kvsidecar import Span, Unavailable, _namespace
from kvsidecar.engines.lmcache._keys import BATCH, EngineKeys
from kvsidecar.engines.lmcache._memory import Form, PoolAllocator, PoolObject
from kvsidecar.engines.lmcache._pins import Pins
from kvsidecar.engines.lmcache._puts import Callback, Puts
from kvsidecar.engines.lmcache._settings import EngineSettings

_ALLOCATOR_NAME = "MaruBackend"
"""The only name under which LMCache lets a plug-in allocate."""


class KVSidecarBackend(StoragePluginInterface, AllocatorBackendInterface):
    def __init__(
        self,
        config: LMCacheEngineConfig,
        metadata: LMCacheMetadata,
        loop: asyncio.AbstractEventLoop,
        dst_device: str = "cpu",
        local_cpu_backend: Any = None,
    ) -> None:
        super().__init__(dst_device, config, metadata, local_cpu_backend, loop)
        settings, device = EngineSettings.of(config), torch.device(dst_device)
        self._cuda_device = (device.index or 0) if device.type == "cuda" else None
        self._client = _namespace.connect(
            metadata.model_name,
            settings.socket,
            populate=metadata.role != "scheduler",
            cuda_device=self._cuda_device,
        )
        self._keys = EngineKeys(self._client, config, metadata)
        self._allocator = self.initialize_allocator(config, metadata)
        self._puts = Puts(self._store, settings.max_puts_in_flight)
        self._pins = Pins()
        self._prefetches: set[str] = set()
        self._closed = False
        loop.call_soon_threadsafe(self._expire_pins)

    def __str__(self) -> str:
        return type(self).__name__

    def initialize_allocator(self, config: LMCacheEngineConfig, metadata: LMCacheMetadata) -> PoolAllocator:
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
        # LMCache asks for the first layer, and takes the answer for all of them.
        if self.batched_contains(self._keys.layers(key)) == 0:
            return False
        return not pin or self.pin(key)

    def batched_contains(self, keys: Sequence[CacheEngineKey], pin: bool = False) -> int:
        views = self._pins.leading(keys)
        count = len(views)
        if count < len(keys):
            count = max(count, self._client.lookup(self._keys.of(keys[:BATCH])))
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
        objects = list(map(self._copy_to_local_cpu if kept else self._allocator.open, self._views(keys)))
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
        views = await asyncio.to_thread(self._views, keys)
        objects = await asyncio.to_thread(list, map(self._allocator.open, views))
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
        views = self._views([key])
        if views:
            self._pins.add(key, views[0])
        return bool(views)

    def unpin(self, key: CacheEngineKey) -> bool:
        return self._pins.release(key)

    def batched_unpin(self, keys: Sequence[CacheEngineKey]) -> None:
        for key in keys:
            self._pins.release(key)

    def remove(self, key: CacheEngineKey, force: bool = True) -> bool:
        keys = [key] if isinstance(key, LayerCacheEngineKey) else self._keys.layers(key)
        if not force and self._pins.leading(keys):
            return False
        if any(key in self._puts for key in keys):
            self._puts.drain()
        self._pins.drop(keys)
        return self._client.remove(self._keys.of(keys)) > 0

    def clear(self) -> int:
        """Removes this model's chunks, those of other ranks and engines too, and estimates their tokens."""
        self._puts.drain()
        self._pins.clear()
        removed = self._client.clear(_namespace.label(self.metadata.model_name))
        return int(removed * self.config.chunk_size // (self._keys.per_chunk * len(self._keys.ranks)))

    def touch_cache(self) -> None:
        """The sidecar has counted the use already, at the lookup."""

    def close(self) -> None:
        self._closed = True
        self._puts.close()
        self._pins.clear()
        self._client.close()

    def _views(self, keys: Sequence[CacheEngineKey]) -> list[Span]:
        views = self._pins.leading(keys)
        if rest := keys[len(views) : BATCH]:
            views += self._client.view(self._keys.of(rest), writable=True)
        return views

    def _store(self, engine_keys: list[CacheEngineKey], objects: list[MemoryObj]) -> int:
        if not (keys := self._keys.of(engine_keys)):
            return 0
        if self._cuda_device is not None and self.config.use_layerwise:
            # The layer-wise connectors may hand a layer over while the device still writes it.
            torch.cuda.synchronize(self._cuda_device)
        taken = [memory.take_reservation() if isinstance(memory, PoolObject) else None for memory in objects]
        reservations = [span for span in taken if span is not None]
        if len(reservations) == len(keys):
            return self._client.commit(keys, reservations)
        return self._client.put(keys, list(map(self._allocator.pieces, objects)))

    def _copy_to_local_cpu(self, view: Span) -> MemoryObj | None:
        """LMCache's CPU cache keeps what we return, and evicts only when its own memory is full."""
        memory = self.local_cpu_backend.allocate(*self._allocator.form(view), busy_loop=False)
        if memory is not None:
            self._client.read([view], [memory.byte_array])
        return memory

    def _expire_pins(self) -> None:
        """LMCache never unpins for a request that is aborted or looked up twice: it relies on a timeout."""
        if not self._closed:
            self._pins.expire(self.config.pin_timeout_sec)
            self.loop.call_later(self.config.pin_check_interval_sec, self._expire_pins)
