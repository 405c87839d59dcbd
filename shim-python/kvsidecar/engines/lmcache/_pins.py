"""Counted pins. A pin is a view, so what was promised can still be read if the sidecar goes away."""

import threading
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from kvsidecar import Span


@dataclass
class _Pin:
    span: Span
    count: int = 0
    renewed: float = 0.0


class Pins:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pins: dict[Hashable, _Pin] = {}

    def add(self, key: Hashable, span: Span) -> None:
        with self._lock:
            pin = self._pins.setdefault(key, _Pin(span))
            pin.count += 1
            pin.renewed = time.monotonic()

    def release(self, key: Hashable) -> bool:
        """Takes one count off, and returns whether there was one."""
        with self._lock:
            if (pin := self._pins.get(key)) is None:
                return False
            pin.count -= 1
            if pin.count == 0:
                del self._pins[key]
            return True

    def leading(self, keys: Iterable[Hashable]) -> list[Span]:
        """The views of the leading keys that are pinned."""
        spans = []
        with self._lock:
            for key in keys:
                if (pin := self._pins.get(key)) is None:
                    break
                spans.append(pin.span)
        return spans

    def drop(self, keys: Iterable[Hashable]) -> None:
        """Ends these pins, whatever their counts."""
        with self._lock:
            for key in keys:
                self._pins.pop(key, None)

    def expire(self, seconds: float) -> None:
        """Ends the pins that nobody has added to for this long."""
        with self._lock:
            oldest = time.monotonic() - seconds
            self._pins = {key: pin for key, pin in self._pins.items() if pin.renewed > oldest}

    def clear(self) -> None:
        with self._lock:
            self._pins.clear()
