"""Work at an engine's start that neither the start nor the exit waits for."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """An executor's thread would keep the process from exiting until it has read all the weights."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvsidecar-start", daemon=True).start()
    return future


def lazy(work: Callable[[], T]) -> Callable[[], T]:
    """The first thread to call it does the work, and the others wait for that."""
    lock, cached = threading.Lock(), functools.cache(work)

    def result() -> T:
        with lock:
            return cached()

    return result


def done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
