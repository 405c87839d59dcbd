"""Follows a replica's weights as they change in place, and says under which checksum pages may be cached.

SGLang's page hashes stay the same through a change, and its own caches keep their pages until a flush. So
while those caches may hold KV from other weights, there is no checksum, and nothing is loaded or saved.

Each rank takes its share in rounds. A round is named after the calls that all ranks have had, and after the
rewrites that any of them has found since the last call. So no rank mistakes another's old share for new.

What one rank computes depends on the weights of all. So no rank saves until each has checked its own.
"""

import contextlib
import logging
import threading
import time

from kvsidecar.engines._layer.ranks import Ranks, RollCall
from kvsidecar.engines.sglang import _weights
from kvsidecar.engines.sglang._weights import Share, Weights

logger = logging.getLogger("kvsidecar")

_POLL_SECONDS = 0.002


class Updates:
    """Only the scheduler's thread may call it, except for `checksum` and the two confirmations.

    `setup` stands for whatever else another rank's KV depends on, such as this rank's code.
    """

    def __init__(self, weights: Weights, ranks: Ranks, setup: str, patience: float) -> None:
        self._weights = weights
        self._ranks = ranks
        self._setup = setup if ranks.count > 1 else ""
        self._patience = patience
        self._lock = threading.RLock()
        self.calls = 0
        """How many calls may have changed the weights. All ranks count alike."""
        self._round = (-1, 0)
        self._is_suspended = True
        self._patient_until = 0.0
        self._checksum: str | None = None
        self._share: str | None = None
        # Each rank's share in the checksum.
        self._shares: list[str] = []
        self.has_kv = False
        """Whether anything has been computed or loaded since SGLang's caches were last empty."""
        # The checksums of the earlier rounds since SGLang's caches were last empty. None is an unknown one.
        self._earlier: set[str | None] = set()
        self._first_share: str | None = None
        self.first: str | None = None
        """The checksum of the weights that the engine started with."""
        self._roll_call = RollCall(ranks, self._checked_share)

    def checksum(self) -> str | None:
        """Just after the weights were taken, it waits up to the timeout for the other ranks' shares."""
        while self._is_awaited() and time.monotonic() < self._patient_until:
            time.sleep(_POLL_SECONDS)
        with self._lock:
            return None if self._is_suspended or self._earlier - {self._checksum} else self._checksum

    def confirm_load(self, checksum: str) -> bool:
        """SGLang uses a load only if it has worked on every rank."""
        if self.checksum() != checksum:
            return False
        with self._lock:
            self.check()
            is_confirmed = not self._is_suspended and self._checksum == checksum
            self.has_kv |= is_confirmed
            return is_confirmed

    def confirm_save(self, checksum: str) -> bool:
        """Call it between computing pages and saving them. It waits up to the timeout for the other ranks."""
        if self.checksum() != checksum:
            return False
        shares = self._roll_call.ask(self._patience)
        return self.checksum() == checksum and shares == self._shares

    def is_due(self) -> bool:
        return self._weights.is_due()

    def check(self) -> None:
        """Looks for a rewrite of the tensors, and for word of one from another rank."""
        with self._lock:
            if self._is_suspended:
                return
            self._hear()
            event = f"rewrite after {self._round}"
            is_unchanged = False
            try:
                is_unchanged = self._weights.are_unchanged() and not self._ranks.has_heard(event)
            finally:
                # The scheduler's thread reads this without the lock, and begins a round if it is set.
                if not is_unchanged:
                    self._is_suspended = True
                    self._ranks.announce(event)

    def suspend(self) -> None:
        """Once it has returned, no thread reads the weights until they are taken again."""
        with self._lock:
            self._is_suspended = True

    def follow(self) -> None:
        """Takes the weights again if they may have changed. They must be whole, and in memory."""
        calls, rewrites = self._round
        if calls == self.calls and not self._is_suspended:
            return
        with self._lock:
            self._hear()
            if self.has_kv:
                self._earlier.add(self._checksum)
            self._is_suspended = True
            self._checksum = None
            self._round = (self.calls, rewrites + 1 if calls == self.calls else 0)
            share = self._weights.take()
            self._first_share = self._first_share or share.checksum
            self._share = share.checksum + self._setup
            note = [str(self._round), self._share, share.experts, share.checksum == self._first_share]
            self._ranks.publish("share", note)
            self._patient_until = time.monotonic() + self._patience
            self._is_suspended = False
            self._hear()

    def note_step(self) -> None:
        self.has_kv = True
        if self._is_suspended:
            self.note_unknown_kv()

    def note_unknown_kv(self) -> None:
        with self._lock:
            self._earlier.add(None)

    def note_flush(self) -> None:
        with self._lock:
            self.has_kv = False
            self._earlier.clear()

    def _checked_share(self) -> str | None:
        with self._lock, contextlib.suppress(Exception):
            self.check()
            return None if self._is_suspended else self._share
        return None

    def _is_awaited(self) -> bool:
        with self._lock:
            self._hear()
            return self._checksum is None and not self._is_suspended

    def _hear(self) -> None:
        if self._checksum is not None or self._is_suspended:
            return
        notes = self._ranks.gather("share")
        if notes is None or any(theirs != str(self._round) for theirs, *_ in notes):
            return
        self._shares = [share for _, share, _, _ in notes]
        self._checksum = _weights.join([Share(share, experts) for _, share, experts, _ in notes])
        if self.first is None and all(is_first for *_, is_first in notes):
            self.first = self._checksum
        if self._earlier - {self._checksum}:
            logger.warning(
                "SGLang holds KV from before its weights changed, so caching waits for its next flush"
            )
