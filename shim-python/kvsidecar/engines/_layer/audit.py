"""Checks a share of hits: the engine computes a hit's last chunk again, to compare with the stored one."""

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


class Comparison(NamedTuple):
    """One layer's values in a chunk, with a row for each block."""

    layer: str
    fresh: torch.Tensor
    stored: torch.Tensor


class Audits:
    """Chooses the hits to audit, and counts the results."""

    def __init__(self, client: EngineClient, share: float) -> None:
        if not 0 <= share <= 1:
            raise ValueError(f"kvsidecar's setting 'audit' is a share of hits, from 0 to 1, not {share}")
        self._client = client
        self._share = share
        self._credit = 0.0
        self._urgent = 0

    def choose(self, chunks: int) -> bool:
        """Call it once for each hit, with how many chunks an audit of it would compute.

        An audit that costs more makes the next one wait longer, so that their work stays near the share.
        """
        if self._urgent:
            self._urgent -= 1
            return True
        self._credit += self._share
        if self._credit < 1:
            return False
        self._credit -= 1 + (chunks - 1) * (1 - self._share)
        return True

    def conclude(self, mismatch: str | None) -> None:
        """The caller removes the chain if there was a mismatch."""
        self._client.count_audit(mismatch is not None)
        if mismatch is not None:
            self._urgent = _AFTER_A_MISMATCH
            logger.error(
                "an audit of the model %r found a wrong hit, and its chain is removed: %s. Check that every "
                "engine that shares this cache has the same weights for its weights_version",
                self._client.model,
                mismatch,
            )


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
