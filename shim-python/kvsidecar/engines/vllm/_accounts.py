"""Where each request's tokens came from and what took the time, for `explain` and vLLM's metrics."""

import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from kvsidecar.engines._layer.client import Account, EngineClient
from kvsidecar.engines.vllm._hits import Found
from kvsidecar.engines.vllm._lookups import Lookup

# vLLM wraps the given id in a sample's number, the kind of call, a prompt's number and a random end.
_WRAPPED = re.compile(r"(?:\d+_)?(?:chatcmpl-(.+)|cmpl-(.+)-\d+|(.+))-[0-9a-f]{8}", re.DOTALL)


@dataclass
class Progress:
    """One request, until its first token."""

    request: Request
    arrived: float
    lookups: list[Lookup] = field(default_factory=list)
    reason: str | None = None
    """Why it is computed, unless that is for the sidecar to say."""
    engine_tokens: int = 0
    loaded_tokens: int = 0
    from_tiers: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """Those of the loaded tokens, by each tier's place and whether it is a disk."""
    load_seconds: float = 0.0
    began: float = 0.0
    """When the load began, and then when the computing did."""

    @classmethod
    def of(cls, request: Request) -> "Progress":
        return cls(request, time.monotonic() - max(0.0, time.time() - request.arrival_time))

    def begin_matching(self, engine_tokens: int) -> None:
        """An earlier load has failed, or has been preempted."""
        self.engine_tokens = engine_tokens
        self.loaded_tokens = 0
        self.reason = None

    def begin_load(self, found: Found, tokens: range) -> None:
        """The pool had the head of the hit, and the slowest tier has supplied its end."""
        self.began = time.monotonic()
        self.loaded_tokens = len(tokens)
        self.from_tiers.clear()
        size = found.sources[-1].chunk_tokens if found.sources else 0
        fetched = [one for answer in self.answers() for one in answer.fetched]
        stop = found.match.chunks * found.chain.chunk_tokens
        for tier, is_local, chunks in sorted(fetched, reverse=True):
            start = stop - chunks * size
            self.from_tiers[tier, is_local] += len(range(max(start, tokens.start), min(stop, tokens.stop)))
            stop = start

    def end_load(self) -> None:
        self.load_seconds += time.monotonic() - self.began

    def answers(self) -> list[Found]:
        answers = (lookup.answer.result() for lookup in self.lookups if lookup.answer.done())
        return list(filter(None, answers))

    def sources(self, tokens: int) -> dict[CacheHitSource, int]:
        """vLLM has no name of its own for a store on another machine."""
        sources = Counter({CacheHitSource.HOST: tokens - self.from_tiers.total()})
        for (_, is_local), count in self.from_tiers.items():
            sources[CacheHitSource.DISK if is_local else CacheHitSource.EXTERNAL_UNSPECIFIED] += count
        return dict(+sources)


class Accounts:
    def __init__(self, client: EngineClient, loadable_tokens: Callable[[int], int]) -> None:
        """`loadable_tokens` gives the longest hit that a prompt of so many tokens can have."""
        self._client = client
        self._loadable_tokens = loadable_tokens
        self._computing: dict[str, Progress] = {}

    def begin_computing(self, progress: Progress) -> None:
        # One that is preempted later has had its account.
        if not progress.request.num_output_tokens:
            progress.began = time.monotonic()
            self._computing[progress.request.request_id] = progress

    def close_answered(self) -> None:
        for progress in [one for one in self._computing.values() if one.request.num_output_tokens]:
            self.close(progress.request)

    def close(self, request: Request) -> None:
        """One that is aborted before its first token has none."""
        progress = self._computing.pop(request.request_id, None)
        if progress and request.num_output_tokens:
            self._client.account(self._account(progress))

    def _account(self, progress: Progress) -> Account:
        prompt, now, answers = progress.request.num_prompt_tokens, time.monotonic(), progress.answers()
        has_all = progress.engine_tokens + progress.loaded_tokens >= self._loadable_tokens(prompt)
        by_place = {tier: tokens for (tier, _), tokens in progress.from_tiers.items()}
        lookup_seconds = sum(answer.seconds for answer in answers)
        queue_seconds = progress.began - progress.arrived - lookup_seconds - progress.load_seconds
        cost = self._client.prefill.seconds(prompt)
        return Account(
            id=_given_id(progress.request.request_id),
            pins=[lookup.pin for lookup in progress.lookups],
            tenant=answers[0].chain.tenant if answers else None,
            prompt_tokens=prompt,
            engine_tokens=progress.engine_tokens,
            loaded_tokens=progress.loaded_tokens,
            tier_tokens=[by_place.get(tier, 0) for tier in range(max(by_place, default=-1) + 1)],
            reason="partial_chunk" if has_all else progress.reason,
            seconds=(max(0.0, queue_seconds), lookup_seconds, progress.load_seconds, now - progress.began),
            seconds_per_token=cost and cost / prompt,
        )


def _given_id(request_id: str) -> str:
    wrapped = _WRAPPED.fullmatch(request_id)
    return next(filter(None, wrapped.groups())) if wrapped else request_id
