"""Work that runs beside the engine's own threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from kvsidecar.engines._layer.guard import Guard

T = TypeVar("T")


class Lane:
    """Threads for one kind of task, which never waits behind another kind. One thread keeps the order."""

    def __init__(self, name: str, guard: Guard, threads: int = 1) -> None:
        self._guard = guard
        self._threads = ThreadPoolExecutor(threads, f"kvsidecar-{name}")
        self._unfinished: set[Future[Any]] = set()

    def submit(self, work: Callable[[], T], failed: T) -> Future[T]:
        """The future never raises: if `work` does, its result is `failed`."""

        def run() -> T:
            with self._guard:
                return work()
            return failed

        task = self._threads.submit(run)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        return task

    def drain(self) -> None:
        """Waits for all that has been submitted so far."""
        wait(self._unfinished.copy())

    def close(self) -> None:
        """Finishes all that has been submitted, and takes no more."""
        self._threads.shutdown()
