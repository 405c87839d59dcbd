"""Finds out what the pool has gained and lost, for vLLM's KV events. It never waits for the sidecar.

Word of a hit or a save is old when it gets here: the chunk may have left since, and its departure gone by
unheeded. So each carries the place that the sidecar's list of departures had reached before it began, and is
reported only after the list has been read from there. The list leaves out what has come back.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import TypeAlias

from vllm.distributed.kv_events import AllBlocksCleared, KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from kvsidecar.client import Asked
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.vllm._messages import Receipts
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._reported import Reported

Position: TypeAlias = tuple[int, int] | None

_POLL_SECONDS = 0.1
# The engine keeps stepping while a save's receipts are due, which must end even if vLLM loses one.
_RECEIPT_SECONDS = 30.0
_MOST_CLAIMS = 4096
_REPEATED_IN_A_STEP = 32


@dataclass
class _Claim:
    """That `keys[first:end]` were in the pool at some time after `since`."""

    request: Request
    keys: Sequence[bytes]
    first: int
    end: int
    since: Position
    receipts: int = 0
    made_at: float = field(default_factory=time.monotonic)


@dataclass
class _PollResult:
    position: Position
    departed: list[bytes] | None = None
    """None if there is no telling."""
    confirmed: list[_Claim] = field(default_factory=list)


class Reporter:
    def __init__(
        self, client: EngineClient, paging: Paging, blocks: BlockPool, repeat_seconds: float
    ) -> None:
        self._client = client
        self._ranks = paging.ranks
        self._blocks = blocks
        self._reported = Reported(paging, blocks)
        self.position: Position = None
        self._saves: dict[int, _Claim] = {}
        self._claims: deque[_Claim] = deque(maxlen=_MOST_CLAIMS)
        self._lane = client.lane("events")
        self._poll: Future[_PollResult] | None = None
        self._next_poll = 0.0
        self._own_events: list[KVCacheEvent] = blocks.kv_event_queue
        self._was_reset = False
        self._repeat_seconds = repeat_seconds
        self._repeated_at = time.monotonic()
        self._to_repeat: deque[bytes] = deque()

    def hit(self, request: Request, keys: Sequence[bytes], chunks: int, since: Position) -> None:
        """Without a position, the pool is asked which of the chunks it has."""
        if chunks:
            self._claims.append(_Claim(request, keys, 0, chunks, since))

    def saving(self, number: int, request: Request, keys: Sequence[bytes], first: int, end: int) -> None:
        self._saves[number] = _Claim(request, keys, first, end, self.position)

    def saved(self, receipts: Receipts) -> None:
        for number, chunks in receipts.saved:
            if claim := self._saves.get(number):
                if chunks is not None:
                    claim.end = min(claim.end, claim.first + chunks)
                claim.receipts += 1
                if claim.receipts == self._ranks:
                    self._claims.append(self._saves.pop(number))

    def reset(self) -> None:
        """The withdrawal waits for the next step, as vLLM's own does: the engine may be going to sleep."""
        self._saves.clear()
        self._claims.clear()
        self._poll = None
        self._was_reset = True

    def is_busy(self) -> bool:
        return bool(self._saves or self._claims or self._poll or self._to_repeat)

    def take(self) -> list[KVCacheEvent]:
        events = []
        now = time.monotonic()
        if self._routers_were_cleared() or self._was_reset:
            events = self._reported.clear()
            self._was_reset = False
        if self._poll and self._poll.done():
            result = self._poll.result()
            self._poll = None
            self.position = result.position
            self._next_poll = now + _POLL_SECONDS
            events += (
                self._reported.clear() if result.departed is None else self._reported.remove(result.departed)
            )
            for claim in result.confirmed:
                events += self._reported.add(claim.request, claim.keys, claim.first, claim.end)
        for number in list(takewhile(lambda n: self._saves[n].made_at + _RECEIPT_SECONDS < now, self._saves)):
            del self._saves[number]
        if not self._poll and (self._claims or now >= self._next_poll):
            ask = partial(self._ask, self.position, list(self._claims))
            self._poll = self._lane.submit(ask, failed=_PollResult(None))
            self._claims.clear()
        return events + self._repeat(now)

    def _repeat(self, now: float) -> list[KVCacheEvent]:
        """A router that has restarted has missed what was reported before, and no engine can see it come."""
        if self._to_repeat:
            self._repeated_at = now
        elif 0 < self._repeat_seconds <= now - self._repeated_at:
            self._to_repeat.extend(self._reported.chunks())
            self._repeated_at = now
        count = min(_REPEATED_IN_A_STEP, len(self._to_repeat))
        return self._reported.repeat([self._to_repeat.popleft() for _ in range(count)])

    def _routers_were_cleared(self) -> bool:
        """vLLM tells no connector of a plain reset, though its event makes routers forget every medium.

        It has just taken its own events, by putting a new list in the place of the one that we kept.
        """
        taken = self._own_events
        self._own_events = self._blocks.kv_event_queue
        return any(isinstance(event, AllBlocksCleared) for event in taken)

    def _ask(self, position: Position, claims: list[_Claim]) -> _PollResult:
        result = self._departures(position)
        lists = {position: result.departed}
        for since in {claim.since for claim in claims} - lists.keys():
            lists[since] = self._departures(since).departed
        gone = {since: set(keys) for since, keys in lists.items() if keys is not None}
        for claim in claims:
            keys = claim.keys[claim.first : claim.end]
            claim.end = claim.first + self._still_there(keys, gone.get(claim.since))
        result.confirmed = claims
        return result

    def _departures(self, since: Position) -> _PollResult:
        joined, position = self._client._connection.departures(since) or (None, None)
        if joined is None:
            return _PollResult(position)
        return _PollResult(position, [joined[start : start + 32] for start in range(0, len(joined), 32)])

    def _still_there(self, keys: Sequence[bytes], gone: set[bytes] | None) -> int:
        if gone is None:
            # As held chunks, so that none is fetched.
            return self._client.find([Asked(keys, held=len(keys))], peek=True)[0].leading if keys else 0
        return sum(1 for _ in takewhile(lambda key: key not in gone, keys))
