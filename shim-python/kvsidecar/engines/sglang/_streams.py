"""How the linker's threads keep out of the way of SGLang's own work on the device."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

# As the client waits for a device, since a step of the engine may come first.
_TIMEOUTS = 30
_POLL_SECONDS = 0.0001


class Streams(threading.local):
    """A copy waits for the work on its thread's stream, so each thread has one beside the engine's.

    It keeps that one. Torch hands out 32 streams in turn, so taking more would soon give it one of SGLang's.
    """

    def __init__(self, device: torch.device, sidecar_timeout: float) -> None:
        self._device = device
        self._patience = _TIMEOUTS * sidecar_timeout
        self._stream: Any = None

    @contextmanager
    def after(self, events: Sequence[Any]) -> Iterator[None]:
        """Enters this thread's stream once the events have happened, or else raises `TimeoutError`."""
        module = torch.get_device_module(self._device)
        module.set_device(self._device)
        deadline = time.monotonic() + self._patience
        while not all(event.query() for event in events):
            if time.monotonic() > deadline:
                raise TimeoutError(f"SGLang's work before a copy took over {self._patience:g} s")
            time.sleep(_POLL_SECONDS)
        if self._stream is None:
            self._stream = module.Stream()
        with module.stream(self._stream):
            yield
