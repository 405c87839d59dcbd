"""Audits and proofs in SGLang: such a hit loads nothing, and is compared when SGLang stores its own pages."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from kvsidecar.engines._layer.audit import TOLERANCES, Audits, Comparison, compared_chunks, find_mismatch
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._older import Writer
from kvsidecar.engines._layer.ranks import Ranks

T = TypeVar("T")

# SGLang may never store a page, as when its request is aborted.
_MOST_AWAITED = 256
_WITHHELD_SECONDS = 60.0


def keep_latest(table: dict[bytes, T], most: int = _MOST_AWAITED) -> None:
    for key in list(table)[:-most]:
        table.pop(key, None)


class PageFormat(NamedTuple):
    dtype: torch.dtype | None
    """None if a page mixes several."""
    layers: int


class Hit(NamedTuple):
    own: Sequence[bytes]
    """The keys under which this engine would store the pages."""
    found: Sequence[bytes]
    """The keys under which they are stored."""
    writers: Collection[Writer]
    """The older writers that stored any of them."""


@dataclass
class _Trial:
    hit: Hit
    is_proof: bool
    began: float
    has_compared: bool = False


class Auditor:
    """It compares only the full-attention pool. A wrong state or window shows in what is computed from it."""

    def __init__(self, client: EngineClient, share: float, computed_in: torch.dtype, ranks: Ranks) -> None:
        self._client = client
        self._audits = Audits(client, share)
        self._computed_in = computed_in
        self._ranks = ranks
        self.format = PageFormat(None, 0)
        self.sees_pages = True
        """False on a rank that SGLang never asks to store. The rank that does withholds a hit for both."""
        # By its own key, each page that is to be compared, with its place in the hit.
        self._awaited: dict[bytes, tuple[_Trial, int]] = {}

    def can_compare(self) -> bool:
        return {self.format.dtype, self._computed_in} <= TOLERANCES.keys()

    def allows(self, hit: Hit, is_continued: bool) -> bool:
        """Whether a hit may be loaded. It `is_continued` if the pages before it have just been allowed."""
        if not self.sees_pages:
            self._hear_verdicts(hit.writers)
        is_proved = all(writer.is_right for writer in hit.writers)
        if is_continued or not self.sees_pages or not self.can_compare():
            return is_proved
        # SGLang asks again for a request that waits, and shares what it loads for one request with others.
        now = time.monotonic()
        trials = [awaited[0] for awaited in map(self._awaited.get, hit.own) if awaited]
        if any(now < trial.began + _WITHHELD_SECONDS for trial in trials):
            return False
        if is_proved and not self._audits.choose():
            return True
        trial = _Trial(hit, not is_proved, now)
        self._awaited |= {hit.own[page]: (trial, page) for page in compared_chunks(len(hit.own))}
        keep_latest(self._awaited)
        return False

    def awaits_any(self) -> bool:
        return bool(self._awaited)

    def check(self, keys: Sequence[bytes], pages: Sequence[T], copy: Callable[[T], torch.Tensor]) -> bool:
        """Call it before storing pages, and store them only if it is true. They may follow a wrong prefix."""
        for key, page in zip(keys, pages, strict=False):
            if (awaited := self._awaited.pop(key, None)) is None:
                continue
            trial, place = awaited
            mismatch = self._compare(trial, place, copy(page))
            if mismatch or (trial.has_compared and place == len(trial.hit.own) - 1):
                self._conclude(trial, mismatch)
            if mismatch and not trial.is_proof:
                return False
        return True

    def _compare(self, trial: _Trial, place: int, fresh: torch.Tensor) -> str | None:
        stored = torch.empty_like(fresh, device="cpu")
        if not self._client.get_into([trial.hit.found[place]], [stored]):
            return None
        trial.has_compared = True
        assert self.format.dtype is not None
        rows = (one.view(self.format.dtype).view(self.format.layers, -1) for one in (fresh, stored))
        return find_mismatch([Comparison(f"a layer of its page {place}", *rows)], self._computed_in)

    def _conclude(self, trial: _Trial, mismatch: str | None) -> None:
        for key in trial.hit.own:
            self._awaited.pop(key, None)
        for writer in trial.hit.writers:
            writer.conclude(mismatch)
            self._ranks.announce(_verdict(writer, mismatch is None))
        if not trial.is_proof:
            self._audits.conclude(mismatch)
            if mismatch:
                self._client.remove(trial.hit.found)

    def _hear_verdicts(self, writers: Collection[Writer]) -> None:
        for writer in writers:
            if self._ranks.has_heard(_verdict(writer, is_right=False)):
                writer.conclude("another rank has compared them")
            elif self._ranks.has_heard(_verdict(writer, is_right=True)):
                writer.conclude(None)


def _verdict(writer: Writer, is_right: bool) -> str:
    return f"version {writer.version} is {'right' if is_right else 'wrong'}"
