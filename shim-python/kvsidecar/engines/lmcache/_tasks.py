"""Tasks as LMCache's server runs them: submitted without waiting, and announced on an eventfd."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kvsidecar.engines._layer.lane import Lane

T = TypeVar("T")

_ids = itertools.count()


class Tasks(Generic[T]):
    """One kind of task. Each ends with a result, since the server holds its buffers until then."""

    def __init__(self, lane: Lane) -> None:
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lane = lane
        self._lock = threading.Lock()
        self._results: dict[int, T] = {}

    def submit(self, work: Callable[[], T], failed: T) -> int:
        task = next(_ids)
        self._lane.submit(work, failed).add_done_callback(lambda done: self._announce(task, done.result()))
        return task

    def pop(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def pop_all(self) -> dict[int, T]:
        with self._lock:
            results = self._results
            self._results = {}
        return results

    def close(self) -> None:
        self._lane.close()
        if self.event_fd >= 0:
            os.close(self.event_fd)
            self.event_fd = -1

    def _announce(self, task: int, result: T) -> None:
        with self._lock:
            self._results[task] = result
        os.eventfd_write(self.event_fd, 1)
