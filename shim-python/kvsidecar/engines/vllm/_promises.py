"""Prefill and decode in different engines. The prefiller's reply says what it is storing, a proxy hands that
on in `kv_transfer_params`, and the decoder waits for it to come through the pool or a tier.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient

logger = logging.getLogger("kvsidecar")

_PARAMETER = "kvsidecar"
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.05
# After a broken promise the tier or a prefiller is likely to be down, so the next wait is this much shorter.
_TIMEOUT_DIVISOR = 10


def is_wanted(request: Request) -> bool:
    return bool(_parameters(request).get("do_remote_decode"))


def has_remote_prefill(request: Request) -> bool:
    return bool(_parameters(request).get("do_remote_prefill"))


def promised_tokens(request: Request) -> int:
    """The parameters are whatever the engine's user has sent."""
    promise = _parameters(request).get(_PARAMETER)
    return (
        max(0, promise["tokens"]) if isinstance(promise, dict) and type(promise.get("tokens")) is int else 0
    )


def is_from(request: Request, root: bytes) -> bool:
    """Whether the prefiller's keys have this root. The request must have promised tokens."""
    return bool(_parameters(request)[_PARAMETER].get("identity") == _identity(request, root))


def make(request: Request, root: bytes, tokens: int, tenant: str | None) -> dict[str, Any]:
    promise = {"identity": _identity(request, root), "tokens": tokens}
    parameters = {"do_remote_prefill": True, "do_remote_decode": False, _PARAMETER: promise}
    # A proxy puts these in the place of the request's own.
    return parameters | {"tenant": tenant} if tenant else parameters


class Promises:
    """The decoder's side. Any number of threads may wait."""

    def __init__(self, client: EngineClient, timeout: float) -> None:
        self._client = client
        self._timeout = timeout
        self._last_was_kept = True
        self._has_warned_of_mismatch = False
        self.is_closed = False

    def warn_of_stranger(self) -> None:
        if not self._has_warned_of_mismatch:
            self._has_warned_of_mismatch = True
            logger.warning("a prefiller has other keys, so its work is done again: `kvsidecar top` says why")

    def wait(self, request: Request, count_missing: Callable[[], int]) -> None:
        """Returns once nothing is missing, or nothing more has come for a while."""
        patience = self._timeout if self._last_was_kept else self._timeout / _TIMEOUT_DIVISOR
        deadline = time.monotonic() + patience
        pause = _FIRST_PAUSE
        missing = count_missing()
        while missing and time.monotonic() < deadline:
            if request.is_finished() or self.is_closed or not self._client.is_connected():
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            before = missing
            missing = count_missing()
            if missing < before:
                deadline = time.monotonic() + patience
        if missing and self._last_was_kept:
            logger.warning("what a prefiller promised has not come in %g s, so it is computed here", patience)
        self._last_was_kept = not missing


def _parameters(request: Request) -> dict[str, Any]:
    parameters = request.kv_transfer_params
    return parameters if isinstance(parameters, dict) else {}


def _identity(request: Request, root: bytes) -> str:
    return keys.derive(root, "promise", request.cache_salt).hex()[:16]
