"""The audit in SGLang: a hit is cut short, and its last page is compared when SGLang comes to store it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from kvsidecar.engines._layer.audit import TOLERANCES, Audits, Comparison, find_mismatch
from kvsidecar.engines._layer.client import EngineClient

T = TypeVar("T")

# SGLang may never store a page, as when its request is aborted.
_MOST_AWAITED = 64


def keep_latest(awaited: dict[bytes, T]) -> None:
    """Bounds a table whose entries wait for SGLang to store a page."""
    for key in list(awaited)[:-_MOST_AWAITED]:
        awaited.pop(key, None)


class PageFormat(NamedTuple):
    dtype: torch.dtype | None
    """None if a page mixes several."""
    layers: int


class Auditor:
    """It compares only the full-attention pool. A wrong state or window shows in what is computed from it."""

    def __init__(self, client: EngineClient, share: float, computed_in: torch.dtype) -> None:
        self._client = client
        self._audits = Audits(client, share)
        self._computed_in = computed_in
        self.format = PageFormat(None, 0)
        # By the key of a hit's last page, the keys of its chain.
        self._awaited: dict[bytes, Sequence[bytes]] = {}

    def shorten(self, chain: Sequence[bytes], lengths: list[int]) -> list[int]:
        """Takes the longest of a hit's lengths away, if the hit is to be audited."""
        if not lengths or not {self.format.dtype, self._computed_in} <= TOLERANCES.keys():
            return lengths
        *shorter, longest = lengths
        # SGLang asks again at each step for a request that waits.
        if chain[longest - 1] not in self._awaited and not self._audits.choose(
            longest - max(shorter, default=0)
        ):
            return lengths
        self._awaited[chain[longest - 1]] = chain
        keep_latest(self._awaited)
        return shorter

    def awaits_any(self) -> bool:
        return bool(self._awaited)

    def check(self, keys: Sequence[bytes], pages: Sequence[T], copy: Callable[[T], torch.Tensor]) -> bool:
        """Call it before storing pages, and store them only if it is true. They may follow a wrong prefix."""
        for key, page in zip(keys, pages, strict=False):
            if (chain := self._awaited.pop(key, None)) is None:
                continue
            fresh = copy(page)
            stored = torch.empty_like(fresh, device="cpu")
            if not self._client.get_into([key], [stored]):
                continue
            assert self.format.dtype is not None
            rows = (one.view(self.format.dtype).view(self.format.layers, -1) for one in (fresh, stored))
            mismatch = find_mismatch([Comparison("a layer of its last page", *rows)], self._computed_in)
            self._audits.conclude(mismatch)
            if mismatch:
                self._client.remove(chain)
                return False
        return True
