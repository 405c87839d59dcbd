"""How long an engine takes to compute a prompt, from the prompts that it has computed."""

import math
from collections import deque
from statistics import median

# A prefill of fewer tokens shows only what every request costs, which loading does not save.
_FEW_TOKENS = 48
_SAMPLES = 5
_MOST_SECONDS = 3600.0


class PrefillRate:
    """It keeps the last few times for each power of two, since longer prompts cost more for each token.

    One thread may record while others estimate.
    """

    def __init__(self) -> None:
        self._overheads: deque[float] = deque(maxlen=_SAMPLES)
        self._by_size: dict[int, tuple[tuple[int, float], ...]] = {}

    def record(self, tokens: int, seconds: float) -> None:
        if tokens < _FEW_TOKENS:
            self._overheads.append(seconds)
            return
        size = round(math.log2(tokens))
        self._by_size[size] = (*self._by_size.get(size, ()), (tokens, seconds))[-_SAMPLES:]

    def seconds(self, tokens: int) -> float | None:
        """What these tokens would add to a request. None until a prompt has been computed."""
        by_size = self._by_size.copy()
        if not by_size or tokens < 1:
            return None
        nearest = min(by_size, key=lambda size: abs(size - math.log2(tokens)))
        overhead = min(self._overheads.copy(), default=0.0)
        # An overhead that was measured under load must not make computing look free.
        rates = [max(seconds - overhead, seconds / 2) / count for count, seconds in by_size[nearest]]
        return min(tokens * median(rates), _MOST_SECONDS)
