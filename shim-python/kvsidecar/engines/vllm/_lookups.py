"""Derives requests' keys and looks them up, on threads, since a lookup may have to wait for a tier."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import BoundedSemaphore

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.vllm import _identity

# Seconds that one step of the engine may wait for all of its lookups together.
_PATIENCE = 0.005
# vLLM goes on down its queue past a request with no answer, so with no limit the whole queue would be pinned.
_AT_ONCE = 32


@dataclass
class Chain:
    """A request's keys so far, of which the first `stored` need no saving."""

    root: bytes
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    may_save: bool = True

    def extend(self, request: Request, tokens: int, chunk_tokens: int) -> None:
        for start in range(len(self.keys) * chunk_tokens, tokens - chunk_tokens + 1, chunk_tokens):
            parent = self.keys[-1] if self.keys else self.root
            self.keys.append(_identity.chunk_key(parent, request, start, start + chunk_tokens))


_UNCACHED: tuple[Chain | None, int] = (None, 0)


@dataclass
class Lookup:
    pin: str
    """Its own, so that the end of an earlier lookup's pin cannot overtake it."""
    answer: Future[tuple[Chain | None, int]]
    """The chain, or None if the request cannot be cached, and how many chunks are pinned."""
    asked_at: float


class Lookups:
    def __init__(self, config: VllmConfig, client: EngineClient, chunk_tokens: int) -> None:
        self._client = client
        self._chunk_tokens = chunk_tokens
        self._media_is_hashed = _identity.media_is_hashed(config)
        self.namespace: Namespace | None = None
        self.adapters = _identity.Adapters()
        self._lane = client.lane("lookup", _AT_ONCE)
        self._room = BoundedSemaphore(_AT_ONCE)
        self._unpins = client.lane("unpin")
        self._pins = map(str, count())
        self._patience = _PATIENCE

    def start(self, request: Request, earlier: Chain | None) -> Lookup | None:
        """Waits for the answer while this step has patience left. None if too many are under way."""
        pin = next(self._pins)
        now = time.monotonic()
        look_up = partial(self._look_up, request, request.num_tokens, earlier, pin)
        if not self._room.acquire(blocking=False):
            return None
        answer = self._lane.submit(look_up, failed=_UNCACHED)
        answer.add_done_callback(lambda _: self._room.release())
        if self._patience > 0:
            wait([answer], self._patience)
            self._patience -= time.monotonic() - now
        return Lookup(pin, answer, now)

    def next_step(self) -> None:
        self._patience = _PATIENCE

    def end(self, lookup: Lookup) -> None:
        """Unpins its hit, once there is one."""

        def unpin(answer: Future[tuple[Chain | None, int]]) -> None:
            if answer.result()[1]:
                self._unpins.submit(partial(self._client.unpin, lookup.pin), failed=None)

        lookup.answer.add_done_callback(unpin)

    def _look_up(
        self, request: Request, tokens: int, earlier: Chain | None, pin: str
    ) -> tuple[Chain | None, int]:
        if (root := self._root(request)) is None:
            return _UNCACHED
        chain = Chain(root, list(earlier.keys) if earlier and earlier.root == root else [])
        chain.extend(request, tokens, self._chunk_tokens)
        chain.stored = self._client.lookup(chain.keys, pin=pin) if chain.keys else 0
        return chain, chain.stored

    def _root(self, request: Request) -> bytes | None:
        # A resumable request's tokens can be taken back.
        if request.resumable or (request.mm_features and not self._media_is_hashed):
            return None
        root = self.namespace.root() if self.namespace else None
        adapter = request.lora_request and self.adapters.fingerprint(request.lora_request)
        if root is None or (request.lora_request and adapter is None):
            return None
        return keys.derive(root, adapter, request.cache_salt)
