"""Derives requests' keys and looks them up, on threads, since a lookup may have to wait for a tier."""

import math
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
from kvsidecar.engines._layer.requests import named_tenant
from kvsidecar.engines.vllm import _identity
from kvsidecar.engines.vllm._formats import Format, Tail, first_format
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._promises import Promises
from kvsidecar.engines.vllm._relay import Relay
from kvsidecar.engines.vllm._sidecars import Find, Sidecars

# Seconds that one step of the engine may wait for all of its lookups together.
_PATIENCE = 0.005
# vLLM goes on down its queue past a request with no answer, so with no limit the whole queue would be pinned.
_AT_ONCE = 32


@dataclass
class Chain:
    """A request's keys so far."""

    format: Format
    root: bytes
    tenant: str | None = None
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    """This many leading chunks need no saving, and neither does what goes with them."""
    may_save: bool = True
    older: "Chain | None" = None
    """Its keys of version 1, once those have been looked for."""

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

    def tail(self, request: Request, tokens: int) -> Tail | None:
        """What these leading tokens have after their last whole chunk, which the chain must reach."""
        chunks, rest = divmod(tokens, self.format.paging.chunk_tokens)
        if not rest:
            return None
        parent = self.keys[chunks - 1] if chunks else None
        link = _identity.chunk_key(
            parent or self.root, request, tokens - rest, tokens + self.format.lookahead
        )
        return Tail(keys.derive(link, "tail"), parent, range(tokens - rest, tokens))


@dataclass
class Found:
    chain: Chain
    match: Match
    source: Chain
    """What to load from: `chain`, unless more is stored under keys of version 1."""
    chunks: int
    """How many of the source's chunks are pinned."""
    audited: bool | None = None
    """Whether the hit is audited, once that is decided."""
    tail: Tail | None = None
    """It follows those chunks, and is pinned too."""

    @property
    def tokens(self) -> int:
        return self.tail.tokens.stop if self.tail else self.chunks * self.chain.format.paging.chunk_tokens

    def key_at(self, token: int) -> bytes:
        if self.tail and token in self.tail.tokens:
            return self.tail.key
        return self.source.keys[token // self.chain.format.paging.chunk_tokens]


@dataclass
class Lookup:
    pin: str
    """Its own, so that the end of an earlier lookup's pin cannot overtake it."""
    answer: Future[Found | None]
    """None if the request cannot be cached."""
    asked_at: float


class _LookupOptions(NamedTuple):
    pin: str
    recompute_seconds: float | None
    local_tokens: int


class Lookups:
    def __init__(
        self, config: VllmConfig, client: EngineClient, paging: Paging, promises: Promises, relay: Relay
    ) -> None:
        self.format = first_format(paging)
        self._client = client
        self._promises = promises
        self._media_is_hashed = _identity.media_is_hashed(config)
        self.namespace: Namespace | None = None
        self.adapters = _identity.Adapters()
        self._lane = client.lane("lookup", _AT_ONCE)
        self._room = BoundedSemaphore(_AT_ONCE)
        # After the lane, so that it closes later and can still end the pins of the last lookups.
        self.sidecars = Sidecars(client, relay)
        self._pins = map(str, count())
        self._patience = _PATIENCE

    def start(self, request: Request, local_tokens: int, earlier: Chain | None) -> Lookup | None:
        """Waits for the answer while this step has patience left. None if too many are under way."""
        pin = next(self._pins)
        now = time.monotonic()
        # What vLLM has itself costs nothing to compute.
        cost = self._client.prefill.seconds(max(1, self.most_tokens(request.num_tokens) - local_tokens))
        look_up = partial(
            self._look_up, request, request.num_tokens, earlier, _LookupOptions(pin, cost, local_tokens)
        )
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
                self.sidecars.unpin(lookup.pin)
            if found and found.tail:
                self.sidecars.unpin(_tail_pin(lookup.pin))

        lookup.answer.add_done_callback(unpin)

    def most_tokens(self, tokens: int) -> int:
        """The longest hit for a request. The engine needs the last token's logits, so it computes that."""
        paging = self.format.paging
        # Some kernels for recurrent states cannot end a prompt with a step of one token.
        computed = 2 if any(group.aligns_prefill for group in paging.groups) else 1
        return max(0, tokens - max(computed, self.format.lookahead)) // paging.alignment * paging.alignment

    def _look_up(
        self, request: Request, tokens: int, earlier: Chain | None, options: _LookupOptions
    ) -> Found | None:
        # A name that cannot be used raises, so that the request is not cached under another.
        tenant = named_tenant(request.kv_transfer_params)
        self._client._connection.check_tenant(tenant or "")
        if (root := self._root(request, tenant)) is None:
            return None
        chain = Chain(self.format, self.format.root(root), tenant)
        if earlier and earlier.root == chain.root:
            chain.keys = list(earlier.keys)
            chain.older = earlier.older
        chain.extend(request, chain.count_known(request, tokens))
        promised = self._promised_tokens(request, chain, options.local_tokens)
        if promised:
            return self._take_promised(request, chain, promised, options.pin, may_wait=earlier is None)
        # A chain's last chunk can be loaded in part, but a state or a window serves only where it was stored.
        usable = self.most_tokens(tokens) // self.format.paging.chunk_tokens if self.format.sides else None
        match = self._find(chain.keys[:usable], tenant, options.pin, options.recompute_seconds)
        chain.stored = match.chunks
        if older := self._older(request, tokens, chain, options):
            chunks = self.sidecars.find(Find(older.keys, (), options.pin, options.recompute_seconds)).chunks
            return Found(chain, match, older, chunks)
        return Found(chain, match, chain, match.chunks)

    def _find(
        self, chain: list[bytes], tenant: str | None, pin: str | None, recompute_seconds: float | None = None
    ) -> Match:
        return self.sidecars.find(Find(chain, self.format.groups(chain), pin, recompute_seconds, tenant))

    def _older(self, request: Request, tokens: int, chain: Chain, options: _LookupOptions) -> Chain | None:
        """The request's keys of version 1, if more is stored under those."""
        paging = self.format.paging
        root = self._scoped(self.namespace.older_root(chain.tenant), request) if self.namespace else None
        chunks = math.ceil(self.most_tokens(tokens) / paging.chunk_tokens)
        chunks = min(chunks, tokens // paging.chunk_tokens)
        if root is None or root == chain.root or chunks <= chain.stored:
            return None
        older = chain.older = chain.older or Chain(first_format(paging), root)
        older.extend(request, chunks)
        stored = self.sidecars.find(Find(older.keys, (), None, options.recompute_seconds)).chunks
        return older if stored > chain.stored else None

    def _promised_tokens(self, request: Request, chain: Chain, local_tokens: int) -> int:
        """0 unless a prefiller has promised more than vLLM has itself."""
        tokens = min(self._promises.tokens(request, chain.root), self.most_tokens(request.num_prompt_tokens))
        is_usable = tokens > local_tokens and tokens % self.format.paging.alignment == 0
        return tokens if is_usable and not request.num_output_tokens else 0

    def _take_promised(self, request: Request, chain: Chain, tokens: int, pin: str, may_wait: bool) -> Found:
        whole = chain.keys[: tokens // self.format.paging.chunk_tokens]
        tail = chain.tail(request, tokens)

        def count_tail(pin: str | None) -> int:
            return self.sidecars.find(Find([tail.key], (), pin, None, chain.tenant)).chunks if tail else 1

        def count_missing() -> int:
            match = self._find(whole, chain.tenant, None)
            return len(whole) - match.leading + 2 if match.chunks < len(whole) else 1 - count_tail(None)

        if may_wait:
            self._promises.wait(request, count_missing)
        match = self._find(whole, chain.tenant, pin)
        chain.stored = match.chunks
        has_tail = match.chunks == len(whole) and count_tail(_tail_pin(pin))
        # An audit would compute a whole chunk again.
        return Found(chain, match, chain, match.chunks, audited=False, tail=tail if has_tail else None)

    def _root(self, request: Request, tenant: str | None) -> bytes | None:
        # A resumable request's tokens can be taken back.
        if request.resumable or (request.mm_features and not self._media_is_hashed):
            return None
        return self._scoped(self.namespace.root(tenant), request) if self.namespace else None

    def _scoped(self, root: bytes | None, request: Request) -> bytes | None:
        adapter = request.lora_request and self.adapters.fingerprint(request.lora_request)
        if root is None or (request.lora_request and adapter is None):
            return None
        return keys.derive(root, adapter, request.cache_salt)


def _tail_pin(pin: str) -> str:
    return f"{pin}/tail"
