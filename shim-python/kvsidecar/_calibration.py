"""The trials that choose how a client copies to and from a CUDA device, and what the log says of them."""

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from kvsidecar import _core

logger = logging.getLogger("kvsidecar")


class Trial(NamedTuple):
    device: int
    direction: str
    """One of "load", "strided load" and "save"."""
    method: str
    bytes_per_second: float | None
    failure: str | None
    is_chosen: bool

    def __str__(self) -> str:
        if self.bytes_per_second is None:
            return f"{self.method} failed ({self.failure})"
        return f"{self.method} {self.bytes_per_second / 1e9:.1f} GB/s"


def run(
    connection: _core.Connection, buffers: Sequence[Any] | _core.Chunks, method: str | None
) -> list[Trial]:
    """There are none for buffers on the host."""
    if method is not None and method not in _core.COPY_METHODS:
        raise ValueError(f"the copy method must be one of {', '.join(_core.COPY_METHODS)}, not {method!r}")
    trials = connection.calibrate(buffers, [method] if method else _core.COPY_METHODS)
    return [Trial(*trial) for trial in trials]


def choose(connection: _core.Connection, buffers: Sequence[Any] | _core.Chunks, method: str | None) -> bool:
    """Logs a line for each device and direction, and returns whether each has a method that is right."""
    try:
        trials = run(connection, buffers, method)
    except _core.Unavailable as error:
        logger.error("nothing is cached, since the device cannot be used: %s", error)
        return False
    is_usable = True
    for (device, direction), group in groupby(trials, lambda trial: (trial.device, trial.direction)):
        ranked = sorted(group, key=lambda trial: (not trial.is_chosen, -(trial.bytes_per_second or 0)))
        results = ", ".join(map(str, ranked))
        if ranked[0].failure:
            is_usable = False
            lost = "no other kind of writer is read" if direction == "strided load" else "nothing is cached"
            logger.error("%s, since no %s works on CUDA device %d: %s", lost, direction, device, results)
        else:
            logger.info(
                "%ss on CUDA device %d use the method %r: %s", direction, device, ranked[0].method, results
            )
    return is_usable
