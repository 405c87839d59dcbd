"""Audits and proofs in SGLang: such a hit loads nothing, and is compared when SGLang stores its own pages."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch

from kvsidecar.engines._layer import proofs
from kvsidecar.engines._layer.audit import (
    TOLERANCES,
    Audits,
    Comparison,
    Result,
    compared_chunks,
    find_mismatch,
)
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.ranks import Ranks
from kvsidecar.engines._layer.writers import Writer
from kvsidecar.engines.sglang._others import Foreign, Others, Place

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
    found: Sequence[Place]
    writers: Sequence[Writer | None]
    """For each page, the other writer that has it."""


@dataclass
class _Trial:
    hit: Hit
    pages: list[int]
    is_proof: bool
    began: float
    compared: set[Writer | None] = field(default_factory=set)


class Auditor:
    """It compares only the full-attention pool. A wrong state or window shows in what is computed from it."""

    def __init__(
        self, client: EngineClient, share: float, computed_in: torch.dtype, ranks: Ranks, others: Others
    ) -> None:
        self._client = client
        self._audits = Audits(client, share)
        self._computed_in = computed_in
        self._ranks = ranks
        self._others = others
        self.format = PageFormat(None, 0)
        self.sees_pages = True
        """False on a rank that SGLang never asks to store. The rank that does withholds a hit for both."""
        # By its own key, each page that is to be compared, with its place in the hit.
        self._awaited: dict[bytes, tuple[_Trial, int]] = {}

    def can_compare(self) -> bool:
        """Whether it can for a page that is stored as this engine would store it."""
        return {self.format.dtype, self._computed_in} <= TOLERANCES.keys()

    def allows(self, hit: Hit, is_continued: bool) -> bool:
        """Whether a hit may be loaded. It `is_continued` if the pages before it have just been allowed."""
        writers = set(filter(None, hit.writers))
        if not self.sees_pages:
            self._hear_verdicts(writers)
        unproved = [writer for writer in writers if not writer.is_right]
        if is_continued or not self.sees_pages:
            return not unproved
        # SGLang asks again for a request that waits, and shares what it loads for one request with others.
        now = time.monotonic()
        trials = [awaited[0] for awaited in map(self._awaited.get, hit.own) if awaited]
        if any(now < trial.began + _WITHHELD_SECONDS for trial in trials):
            return False
        if not unproved and not (self.can_compare() and self._audits.choose()):
            return True
        pages = []
        for writer in unproved or set(hit.writers):
            held = [page for page, one in enumerate(hit.writers) if one is writer]
            pages += [held[place] for place in compared_chunks(len(held))]
        trial = _Trial(hit, sorted(pages), bool(unproved), now)
        self._awaited |= {hit.own[page]: (trial, page) for page in pages}
        keep_latest(self._awaited)
        return False

    def awaits_any(self) -> bool:
        return bool(self._awaited)

    def check(
        self, keys: Sequence[bytes], ids: Callable[[int], int], copy: Callable[[int], torch.Tensor]
    ) -> bool:
        """Call it before storing pages, and store them only if it is true. They may follow a wrong prefix.

        For a page's place among them, `ids` gives its number in the pool and `copy` the bytes to store.
        """
        for at, key in enumerate(keys if self._awaited else ()):
            if (awaited := self._awaited.pop(key, None)) is None:
                continue
            trial, page = awaited
            place, writer = trial.hit.found[page], trial.hit.writers[page]
            result = (
                self._prove(place, ids(at)) if isinstance(place, Foreign) else self._compare(place, copy(at))
            )
            if result.was_compared:
                trial.compared.add(writer)
            if result.mismatch:
                self._conclude(trial, {writer}, result.mismatch)
            elif trial.compared and page == trial.pages[-1]:
                self._conclude(trial, trial.compared, None)
            if result.mismatch and not trial.is_proof:
                return False
        return True

    def _compare(self, key: bytes, fresh: torch.Tensor) -> Result:
        stored = torch.empty_like(fresh, device="cpu")
        if not self._client.get_into([key], [stored]):
            return Result(False)
        assert self.format.dtype is not None
        rows = (one.view(self.format.dtype).view(self.format.layers, -1) for one in (fresh, stored))
        return Result(
            True, find_mismatch([Comparison("a layer of one of its pages", *rows)], self._computed_in)
        )

    def _prove(self, page: Foreign, page_id: int) -> Result:
        sample = proofs.Sample(self._others.cache, page.read([page_id]), page.tokens)
        return proofs.compare(self._client, self._others.cache, [sample], self._computed_in)

    def _conclude(self, trial: _Trial, writers: Collection[Writer | None], mismatch: str | None) -> None:
        for key in trial.hit.own:
            self._awaited.pop(key, None)
        for writer in filter(None, writers):
            writer.conclude(mismatch)
            self._ranks.announce(_verdict(writer, mismatch is None))
        if not trial.is_proof:
            self._audits.conclude(mismatch)
            if mismatch:
                self._client.remove([key for key in trial.hit.found if isinstance(key, bytes)])

    def _hear_verdicts(self, writers: Collection[Writer]) -> None:
        for writer in writers:
            if self._ranks.has_heard(_verdict(writer, is_right=False)):
                writer.conclude("another rank has found them to differ")
            elif self._ranks.has_heard(_verdict(writer, is_right=True)):
                writer.conclude(None)


def _verdict(writer: Writer, is_right: bool) -> str:
    return f"{writer.name} is {'right' if is_right else 'wrong'}"
