"""Tasks as LMCache's server runs them: submitted without waiting, and announced on an eventfd."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

logger = logging.getLogger("kvsidecar")

T = TypeVar("T")

_ids = itertools.count()


class Tasks(Generic[T]):
    """One kind of task, with a thread of its own so that a long copy delays no lookup."""

    def __init__(self, kind: str) -> None:
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._kind = kind
        self._thread = ThreadPoolExecutor(1, f"kvsidecar-{kind}")
        self._lock = threading.Lock()
        self._results: dict[int, T] = {}

    def submit(self, work: Callable[[], T], failed: T) -> int:
        task = next(_ids)
        self._thread.submit(self._run, task, work, failed)
        return task

    def pop(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def pop_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        self._thread.shutdown()
        if self.event_fd >= 0:
            os.close(self.event_fd)
            self.event_fd = -1

    def _run(self, task: int, work: Callable[[], T], result: T) -> None:
        try:
            result = work()
        except Exception:
            # The server waits for every task to end, and holds its buffers meanwhile.
            logger.exception("a %s task failed", self._kind)
        with self._lock:
            self._results[task] = result
        os.eventfd_write(self.event_fd, 1)
