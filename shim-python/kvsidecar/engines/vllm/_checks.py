"""Holds saves back until every rank that they depend on has checked its weights after their step.

A rank's KV depends on the weights of all the ranks of its pipeline stage and of those before it. If it went
by its own check alone, it would store its part of a wrong chunk, which another save could later complete.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group

from kvsidecar.engines._layer.ranks import POLL_SECONDS, Ranks
from kvsidecar.engines._layer.watch import Check
from kvsidecar.engines.vllm._model import LoadedModel

T = TypeVar("T")

# Every rank makes its connectors in the same order.
_TOPICS = map("checks {}".format, itertools.count())


@dataclass
class _Held(Generic[T]):
    numbers: range
    work: T
    check: Check | None = None
    checked_at: float | None = None


class Checks(Generic[T]):
    """Work comes with rising numbers, which are the same on every rank. Several steps can share a check."""

    def __init__(self, model: LoadedModel, patience: float) -> None:
        self._model = model
        self._patience = patience
        width, stage = get_tp_group().world_size, get_pp_group().rank_in_group
        end = torch.distributed.get_rank() - get_tp_group().rank_in_group + width
        self._ranks = Ranks(range(end - (stage + 1) * width, end))
        self._topic = next(_TOPICS)
        self._held: deque[_Held[T]] = deque()
        self._failed_below = 0

    def hold(self, numbers: range, work: T) -> None:
        self._held.append(_Held(numbers, work))

    def first_held(self) -> int | None:
        return self._held[0].numbers.start if self._held else None

    def start(self) -> None:
        """Starts a check for the work that has none."""
        if unchecked := [held for held in self._held if held.check is None]:
            check = self._model.check()
            for held in unchecked:
                held.check = check

    def tell(self, may_wait: bool = False) -> None:
        """Tells the other ranks of the checks that have ended."""
        if may_wait:
            self.start()
        checked_below = None
        for held in self._held:
            if held.checked_at is not None:
                continue
            if held.check is None or not (may_wait or held.check.done()):
                break
            if not self._model.has_passed(held.check):
                self._failed_below = held.numbers.stop
            held.checked_at = time.monotonic()
            checked_below = held.numbers.stop
        if checked_below is not None:
            self._ranks.publish(self._topic, [self._failed_below, checked_below])

    def release(self, may_wait: bool = False) -> Iterator[T]:
        """The work that has passed everywhere, in order. What has failed anywhere is dropped."""
        self.tell(may_wait)
        failed_below = checked_below = 0
        while self._held and (held := self._held[0]).checked_at is not None:
            if checked_below < held.numbers.stop and (notes := self._ranks.gather(self._topic)):
                failed_below = max(failed for failed, _ in notes)
                checked_below = min(checked for _, checked in notes)
            has_failed = held.numbers.start < failed_below
            if held.numbers.stop <= checked_below and not has_failed:
                yield self._held.popleft().work
            elif has_failed or time.monotonic() > held.checked_at + self._patience:
                self._held.popleft()
            elif may_wait:
                time.sleep(POLL_SECONDS)
            else:
                return
