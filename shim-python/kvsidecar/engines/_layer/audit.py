"""Checks a share of hits. The engine loads nothing of such a hit, and compares what it computes with it."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch

from kvsidecar.engines._layer.client import EngineClient

logger = logging.getLogger("kvsidecar")

DEFAULT_SHARE = 0.001

# The most that a block may differ from its recomputation, as a share of its norm. docs/audit.md has what
# honest recomputation differs by. Unrelated or zeroed bytes differ by 1 or more.
TOLERANCES = {
    torch.float32: 0.02,
    torch.float16: 0.2,
    torch.bfloat16: 0.2,
    torch.float8_e4m3fn: 0.4,
    torch.float8_e5m2: 0.4,
}
# After a mismatch this many hits in a row are audited, so that a fault that lasts is soon stopped.
_AFTER_A_MISMATCH = 8
# A cache that is wrong from the start should not be served for a thousand hits.
_FIRST_AUDITED_HIT = 10
_COMPARED_CHUNKS = 4


class Comparison(NamedTuple):
    """One layer's values in a chunk, with a row for each block."""

    layer: str
    fresh: torch.Tensor
    stored: torch.Tensor


class Result(NamedTuple):
    was_compared: bool
    mismatch: str | None = None


class Audits:
    """Chooses the hits to audit, and counts the results."""

    def __init__(self, client: EngineClient, share: float) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"kvsidecar's setting 'audit' is a share of hits, from 0 to 1, not {share}")
        self._client = client
        self._share = share
        self._hits = 0
        self._credit = 0.0
        self._urgent = 0

    def choose(self) -> bool:
        """Call it once for each hit."""
        self._hits += 1
        if self._urgent:
            self._urgent -= 1
            return True
        if self._hits == _FIRST_AUDITED_HIT and self._share:
            self._credit = 0.0
            return True
        self._credit += self._share
        # Ten times 0.1 is a little less than 1.
        if round(self._credit, 9) < 1:
            return False
        self._credit -= 1
        return True

    def conclude(self, mismatch: str | None) -> None:
        """The caller removes the chain if there was a mismatch."""
        self._client.count_audit(mismatch is not None)
        if mismatch is not None:
            self._urgent = _AFTER_A_MISMATCH
            logger.error(
                "an audit of the model %r found a wrong hit, and its chain is removed: %s",
                self._client.model,
                mismatch,
            )


def compared_chunks(chunks: int) -> list[int]:
    """Which of a hit's chunks to compare: the first, the last, and some between them."""
    return sorted({step * (chunks - 1) // (_COMPARED_CHUNKS - 1) for step in range(_COMPARED_CHUNKS)})


def difference(fresh: torch.Tensor, stored: torch.Tensor) -> float:
    """The most that any row differs by, as a share of the larger of its two norms."""
    fresh, stored = (
        rows.cpu().double().nan_to_num(nan=1e30, posinf=1e30, neginf=-1e30) for rows in (fresh, stored)
    )
    norms = torch.maximum(fresh.norm(dim=1), stored.norm(dim=1))
    return float(((fresh - stored).norm(dim=1) / norms.clamp(min=1e-30)).max())


def find_mismatch(comparisons: Iterable[Comparison], computed_in: torch.dtype) -> str | None:
    """Describes the first layer that differs by more than rounding explains."""
    for layer, fresh, stored in comparisons:
        tolerance = max(TOLERANCES[fresh.dtype], TOLERANCES[computed_in])
        found = difference(fresh, stored)
        if found > tolerance:
            return f"{layer} differs by {found:.2f} of its norm, and at most {tolerance} is rounding"
    return None
