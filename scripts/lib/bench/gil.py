"""How long a call keeps the GIL from other threads."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvsidecar.engines._layer.lane import Lane

_PROBE_SECONDS = 0.00005


@dataclass
class _Call:
    name: str
    clock: int
    seen_at: float


class Holds:
    """A thread asks for the GIL without a pause, and Python is kept from taking it away for that thread.

    A hold is the CPU time that a watched call uses between two turns of that thread. So it also counts work
    without the GIL while the thread had no core, and is never too short.
    """

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}
        self._longest: dict[str, float] = defaultdict(float)

    def watch(self, owner: object, names: list[str]) -> None:
        for name in names:
            setattr(owner, name, self._watched(name, getattr(owner, name)))

    def watch_lanes(self) -> None:
        """All that the engine modules do on threads of their own."""
        submit = Lane.submit

        def watched(lane: Lane, work: Callable[[], Any], failed: Any) -> Any:
            return submit(
                lane, self._watched(f"the thread {lane._threads._thread_name_prefix}", work), failed
            )

        Lane.submit = watched  # type: ignore[method-assign,assignment]

    @contextlib.contextmanager
    def measured(self) -> Iterator[dict[str, float]]:
        """Gives the longest hold of each call in the block, in seconds."""
        interval, done = sys.getswitchinterval(), threading.Event()
        probe = threading.Thread(target=self._probe, args=[done])
        self._longest = defaultdict(float)
        sys.setswitchinterval(1)
        probe.start()
        try:
            yield self._longest
        finally:
            done.set()
            probe.join()
            sys.setswitchinterval(interval)
            self._longest = defaultdict(float)

    def _probe(self, done: threading.Event) -> None:
        # It then gets a core at once, even beside threads that copy. Only root may ask for that.
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        while not done.is_set():
            time.sleep(_PROBE_SECONDS)
            for call in list(self._calls.values()):
                self._note(call)

    def _note(self, call: _Call) -> None:
        now = time.clock_gettime(call.clock)
        self._longest[call.name] = max(self._longest[call.name], now - call.seen_at)
        call.seen_at = now

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*arguments: Any, **options: Any) -> Any:
            thread = threading.get_ident()
            if thread in self._calls:
                return function(*arguments, **options)
            self._calls[thread] = _Call(name, time.pthread_getcpuclockid(thread), time.thread_time())
            try:
                return function(*arguments, **options)
            finally:
                self._note(self._calls.pop(thread))

        return watched
