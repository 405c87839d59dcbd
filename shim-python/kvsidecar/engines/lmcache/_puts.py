"""Puts in flight: stored in order by one thread, and dropped rather than queued past a limit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryObj

from kvsidecar.engines._layer.client import EngineClient

Store = Callable[[list[CacheEngineKey], list[MemoryObj]], int]
Callback = Callable[[CacheEngineKey], None]


class Puts:
    def __init__(self, client: EngineClient, store: Store, limit: int) -> None:
        """`store` returns how many leading chunks it has stored."""
        if limit < 1:
            raise ValueError(f"kvsidecar.max_puts_in_flight must be at least 1, not {limit}")
        self._store = store
        self._limit = limit
        self._lock = threading.Lock()
        self._in_flight: set[CacheEngineKey] = set()
        self._guard = client.guard
        self._lane = client.lane("put")

    def __contains__(self, key: CacheEngineKey) -> bool:
        return key in self._in_flight

    def submit(
        self, keys: Sequence[CacheEngineKey], objects: Sequence[MemoryObj], on_stored: Callback | None
    ) -> Future[int]:
        batch = {}
        with self._lock:
            for key, memory in zip(keys, objects, strict=True):
                if key not in self._in_flight and len(self._in_flight) < self._limit:
                    self._in_flight.add(key)
                    memory.ref_count_up()
                    batch[key] = memory
        return self._lane.submit(partial(self._run, batch, on_stored), failed=0)

    def drain(self) -> None:
        """Waits for what has been submitted so far."""
        self._lane.drain()

    def _run(self, batch: dict[CacheEngineKey, MemoryObj], on_stored: Callback | None) -> int:
        keys = list(batch)
        try:
            stored = self._store(keys, list(batch.values()))
        finally:
            for memory in batch.values():
                memory.ref_count_down()
            with self._lock:
                self._in_flight.difference_update(keys)
        if on_stored is not None:
            for key in keys[:stored]:
                with self._guard:
                    on_stored(key)
        return stored
