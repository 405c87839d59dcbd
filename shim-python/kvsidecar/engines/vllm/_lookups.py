"""Derives requests' keys and looks them up, on threads, since a lookup may have to wait for a tier."""

import dataclasses
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from threading import BoundedSemaphore
from typing import NamedTuple

from vllm.v1.request import Request

from kvsidecar import Match, keys
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.requests import named_tenant, storable_tokens
from kvsidecar.engines._older import Writer, Writers
from kvsidecar.engines._older import vllm as older_keys
from kvsidecar.engines._older.vllm import OlderChain
from kvsidecar.engines.vllm._chains import Chain
from kvsidecar.engines.vllm._formats import Tail, first_format
from kvsidecar.engines.vllm._media import Media
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._promises import Promises
from kvsidecar.engines.vllm._relay import Relay
from kvsidecar.engines.vllm._sidecars import Find, Sidecars

# Seconds that one step of the engine may wait for all of its lookups together.
_PATIENCE = 0.005
# vLLM goes on down its queue past a request with no answer, so with no limit the whole queue would be pinned.
_AT_ONCE = 32


@dataclass
class Found:
    chain: Chain
    source: Chain | OlderChain
    """What to load from: `chain`, unless an older writer has more."""
    match: Match
    """The source's, whose chunks are pinned."""
    older: list[OlderChain] = field(default_factory=list)
    is_promised: bool = False
    tail: Tail | None = None
    """It follows those chunks, and is pinned too."""

    @property
    def writer(self) -> Writer | None:
        """None for the engine's own chunks."""
        return self.source.writer if isinstance(self.source, OlderChain) else None

    @property
    def tokens(self) -> int:
        chunk_tokens = self.chain.format.paging.chunk_tokens
        return self.tail.tokens.stop if self.tail else self.match.chunks * chunk_tokens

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


class Asker(NamedTuple):
    """What the engine computes a request with, as its own thread knew it when the lookup began."""

    namespace: Namespace
    adapter: str | None
    writers: Writers | None


class _LookupOptions(NamedTuple):
    pin: str
    recompute_seconds: float | None
    local_tokens: int


class Lookups:
    def __init__(
        self, client: EngineClient, paging: Paging, media: Media, promises: Promises, relay: Relay
    ) -> None:
        self.format = first_format(paging)
        self._client = client
        self._media = media
        self._promises = promises
        self._lane = client.lane("lookup", _AT_ONCE)
        self._room = BoundedSemaphore(_AT_ONCE)
        # After the lane, so that it closes later and can still end the pins of the last lookups.
        self.sidecars = Sidecars(client, relay)
        self._pins = map(str, count())
        self._patience = _PATIENCE

    def start(
        self, request: Request, asker: Asker, local_tokens: int, earlier: Found | None
    ) -> Lookup | None:
        """Waits for the answer while this step has patience left. None if too many are under way."""
        pin = next(self._pins)
        now = time.monotonic()
        # What vLLM has itself costs nothing to compute.
        cost = self._client.prefill.seconds(max(1, self.most_tokens(request.num_tokens) - local_tokens))
        options = _LookupOptions(pin, cost, local_tokens)
        look_up = partial(self._look_up, request, request.num_tokens, asker, earlier, options)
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
            if found and found.match.chunks:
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
        self, request: Request, tokens: int, asker: Asker, earlier: Found | None, options: _LookupOptions
    ) -> Found | None:
        if (chain := self._chain(request, asker, earlier)) is None:
            return None
        chain.extend(request, chain.count_known(request, tokens))
        promised = self._promised_tokens(request, chain, options.local_tokens)
        if promised:
            return self._take_promised(request, chain, promised, options.pin, may_wait=earlier is None)

        older = [one for one in earlier.older if one.writer.is_right is not False] if earlier else []
        if asker.writers and not older:
            older = older_keys.chains(asker.writers, request, chain.tenant, self.format)
        for one in older:
            one.extend(request, tokens)
        sources: list[Chain | OlderChain] = [chain, *older]
        # A chain's last chunk can be loaded in part, but a state or a window serves only where it was stored.
        usable = self.most_tokens(tokens) // self.format.paging.chunk_tokens
        asked = [source.keys[: usable if source.format.sides else None] for source in sources]
        chains = [(own, source.format.groups(own)) for source, own in zip(sources, asked, strict=True)]
        matches = self.sidecars.find(Find(chains, options.pin, options.recompute_seconds, chain.tenant))
        chain.stored = matches[0].chunks
        source, match = max(zip(sources, matches, strict=True), key=lambda pair: pair[1].chunks)
        return Found(chain, source, match, older)

    def _chain(self, request: Request, asker: Asker, earlier: Found | None) -> Chain | None:
        """With the keys that an earlier lookup has derived. None if the request cannot be cached."""
        if earlier:
            chain = earlier.chain
            return dataclasses.replace(chain, keys=list(chain.keys), extras=list(chain.extras), may_save=True)
        media = self._media.identify(request)
        # A resumable request's tokens can be taken back.
        if media is None or request.resumable:
            return None
        # A name that cannot be used raises, so that the request is not cached under another.
        tenant = named_tenant(request.kv_transfer_params)
        root = self.format.root(keys.derive(asker.namespace.root(tenant), asker.adapter, request.cache_salt))
        return Chain(
            self.format, root, tenant, media, storable_tokens(request.kv_transfer_params, request.kv_hints)
        )

    def _find(
        self, chain: list[bytes], tenant: str | None, pin: str | None, has_groups: bool = True
    ) -> Match:
        groups = self.format.groups(chain) if has_groups else []
        return self.sidecars.find(Find([(chain, groups)], pin, None, tenant))[0]

    def _promised_tokens(self, request: Request, chain: Chain, local_tokens: int) -> int:
        """0 unless a prefiller has promised more than vLLM has itself."""
        tokens = min(self._promises.tokens(request, chain.root), self.most_tokens(request.num_prompt_tokens))
        is_usable = tokens > local_tokens and tokens % self.format.paging.alignment == 0
        return tokens if is_usable and not request.num_output_tokens else 0

    def _take_promised(self, request: Request, chain: Chain, tokens: int, pin: str, may_wait: bool) -> Found:
        whole = chain.keys[: tokens // self.format.paging.chunk_tokens]
        tail = chain.tail(request, tokens)

        def count_tail(pin: str | None) -> int:
            return self._find([tail.key], chain.tenant, pin, has_groups=False).chunks if tail else 1

        def count_missing() -> int:
            match = self._find(whole, chain.tenant, None)
            return len(whole) - match.leading + 2 if match.chunks < len(whole) else 1 - count_tail(None)

        if may_wait:
            self._promises.wait(request, count_missing)
        match = self._find(whole, chain.tenant, pin)
        chain.stored = match.chunks
        has_tail = match.chunks == len(whole) and count_tail(_tail_pin(pin))
        return Found(chain, chain, match, is_promised=True, tail=tail if has_tail else None)


def _tail_pin(pin: str) -> str:
    return f"{pin}/tail"
