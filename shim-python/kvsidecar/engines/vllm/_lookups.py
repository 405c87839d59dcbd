"""Derives requests' keys and looks them up, on threads, since a lookup may have to wait for a tier."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import BoundedSemaphore
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvsidecar import Match, keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.vllm import _identity
from kvsidecar.engines.vllm._formats import Format, first_format
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import HAS_FIRST_FORMAT

# Seconds that one step of the engine may wait for all of its lookups together.
_PATIENCE = 0.005
# vLLM goes on down its queue past a request with no answer, so with no limit the whole queue would be pinned.
_AT_ONCE = 32


@dataclass
class Chain:
    """A request's keys so far."""

    format: Format
    root: bytes
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    """This many leading chunks need no saving, and neither does what goes with them."""
    may_save: bool = True

    def count_known(self, request: Request, tokens: int) -> int:
        """How many chunks of these leading tokens have all that their keys cover."""
        known = min(tokens, request.num_tokens - self.format.lookahead)
        return max(0, int(known) // self.format.paging.chunk_tokens)

    def extend(self, request: Request, chunks: int) -> None:
        size = self.format.paging.chunk_tokens
        for start in range(len(self.keys) * size, chunks * size, size):
            parent = self.keys[-1] if self.keys else self.root
            self.keys.append(
                _identity.chunk_key(parent, request, start, start + size + self.format.lookahead)
            )


@dataclass
class Found:
    chain: Chain
    match: Match
    source: Chain
    """What to load from: `chain`, unless the released shim has stored more in the first format."""
    chunks: int
    """How many of the source's chunks are pinned."""
    audited: bool | None = None
    """Whether the hit is audited, once that is decided."""


@dataclass
class Lookup:
    pin: str
    """Its own, so that the end of an earlier lookup's pin cannot overtake it."""
    answer: Future[Found | None]
    """None if the request cannot be cached."""
    asked_at: float


class _Terms(NamedTuple):
    pin: str
    recompute_seconds: float | None


class Lookups:
    def __init__(self, config: VllmConfig, client: EngineClient, paging: Paging) -> None:
        self.format = first_format(paging)
        self._client = client
        self._media_is_hashed = _identity.media_is_hashed(config)
        self.namespace: Namespace | None = None
        self.adapters = _identity.Adapters()
        self._lane = client.lane("lookup", _AT_ONCE)
        self._room = BoundedSemaphore(_AT_ONCE)
        self._unpins = client.lane("unpin")
        self._pins = map(str, count())
        self._patience = _PATIENCE

    def start(self, request: Request, local_tokens: int, earlier: Chain | None) -> Lookup | None:
        """Waits for the answer while this step has patience left. None if too many are under way."""
        pin = next(self._pins)
        now = time.monotonic()
        # What vLLM has itself costs nothing to compute.
        cost = self._client.prefill.seconds(max(1, self.most_tokens(request.num_tokens) - local_tokens))
        look_up = partial(self._look_up, request, request.num_tokens, earlier, _Terms(pin, cost))
        if not self._room.acquire(blocking=False):
            return None
        answer = self._lane.submit(look_up, failed=None)
        answer.add_done_callback(lambda _: self._room.release())
        if self._patience > 0:
            wait([answer], self._patience)
            self._patience -= time.monotonic() - now
        return Lookup(pin, answer, now)

    def next_step(self) -> None:
        self._patience = _PATIENCE

    def end(self, lookup: Lookup) -> None:
        """Unpins its hit, once there is one."""

        def unpin(answer: Future[Found | None]) -> None:
            found = answer.result()
            if found and found.chunks:
                self._unpins.submit(partial(self._client.unpin, lookup.pin), failed=None)

        lookup.answer.add_done_callback(unpin)

    def most_tokens(self, tokens: int) -> int:
        """The longest hit for a request. The engine needs the last token's logits, so it computes that."""
        paging = self.format.paging
        # Some kernels for recurrent states cannot end a prompt with a step of one token.
        computed = 2 if any(group.aligns_prefill for group in paging.groups) else 1
        return max(0, tokens - max(computed, self.format.lookahead)) // paging.alignment * paging.alignment

    def _look_up(self, request: Request, tokens: int, earlier: Chain | None, terms: _Terms) -> Found | None:
        if (root := self._root(request)) is None:
            return None
        chain = Chain(self.format, self.format.root(root))
        if earlier and earlier.root == chain.root:
            chain.keys = list(earlier.keys)
        chain.extend(request, chain.count_known(request, tokens))
        match = self._match(chain, tokens, terms)
        chain.stored = match.chunks
        if HAS_FIRST_FORMAT and chain.root != root and not self.format.paging.has_states:
            older = Chain(first_format(self.format.paging), root)
            older.extend(request, self.most_tokens(tokens) // self.format.paging.chunk_tokens)
            if (
                len(older.keys) > match.chunks
                and self._client.lookup(older.keys, recompute_seconds=terms.recompute_seconds) > match.chunks
            ):
                return Found(chain, match, older, self._client.lookup(older.keys, **terms._asdict()))
        return Found(chain, match, chain, match.chunks)

    def _match(self, chain: Chain, tokens: int, terms: _Terms) -> Match:
        # A chain's last chunk can be loaded in part, but a state or a window serves only where it was stored.
        usable = chain.keys[: self.most_tokens(tokens) // self.format.paging.chunk_tokens]
        if self.format.sides and usable:
            return self._client.match(usable, self.format.groups(usable), **terms._asdict())
        chunks = (
            self._client.lookup(chain.keys, **terms._asdict()) if chain.keys and not self.format.sides else 0
        )
        return Match(chunks, chunks, list(range(1, chunks)))

    def _root(self, request: Request) -> bytes | None:
        # A resumable request's tokens can be taken back.
        if request.resumable or (request.mm_features and not self._media_is_hashed):
            return None
        root = self.namespace.root() if self.namespace else None
        adapter = request.lora_request and self.adapters.fingerprint(request.lora_request)
        if root is None or (request.lora_request and adapter is None):
            return None
        return keys.derive(root, adapter, request.cache_salt)
