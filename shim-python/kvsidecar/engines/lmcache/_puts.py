"""Puts in flight: stored in order by one thread, and dropped rather than queued past a limit."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryObj

logger = logging.getLogger("kvsidecar")

Store = Callable[[list[CacheEngineKey], list[MemoryObj]], int]
Callback = Callable[[CacheEngineKey], None]


class Puts:
    def __init__(self, store: Store, limit: int) -> None:
        """`store` returns how many leading chunks it has stored."""
        if limit < 1:
            raise ValueError(f"kvsidecar.max_puts_in_flight must be at least 1, not {limit}")
        self._store = store
        self._limit = limit
        self._lock = threading.Lock()
        self._in_flight: set[CacheEngineKey] = set()
        self._thread = ThreadPoolExecutor(1, "kvsidecar-put")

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
        return self._thread.submit(self._run, batch, on_stored)

    def drain(self) -> None:
        """Waits for what has been submitted so far."""
        self._thread.submit(int).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _run(self, batch: dict[CacheEngineKey, MemoryObj], on_stored: Callback | None) -> int:
        keys = list(batch)
        try:
            stored = self._store(keys, list(batch.values()))
        except Exception:
            # LMCache never looks at the future.
            logger.exception("%d chunks were not stored", len(keys))
            raise
        finally:
            for memory in batch.values():
                memory.ref_count_down()
            with self._lock:
                self._in_flight.difference_update(keys)
        if on_stored is not None:
            for key in keys[:stored]:
                try:
                    on_stored(key)
                except Exception:
                    logger.exception("the callback for a stored chunk failed")
        return stored
