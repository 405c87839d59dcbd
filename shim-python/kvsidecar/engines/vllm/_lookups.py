"""Derives requests' keys and looks them up, on threads, since a lookup may have to wait for a tier."""

import dataclasses
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import count
from threading import BoundedSemaphore
from typing import NamedTuple

from vllm.v1.request import Request

from kvsidecar import Match, keys
from kvsidecar.client import Asked
from kvsidecar.engines._layer.client import EngineClient, Track
from kvsidecar.engines._layer.family import Family
from kvsidecar.engines._layer.foreign import ForeignChain, ForeignWriter, cover
from kvsidecar.engines._layer.keeping import Keeping, wants_receipt
from kvsidecar.engines._layer.lane import Lane
from kvsidecar.engines._layer.namespace import Namespace, TokenChain, labelled
from kvsidecar.engines._layer.requests import named_tenant, storable_tokens
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines._older import OlderWriter
from kvsidecar.engines._older.vllm import OlderChain
from kvsidecar.engines.vllm import _promises
from kvsidecar.engines.vllm._chains import Chain
from kvsidecar.engines.vllm._formats import Format, Tail
from kvsidecar.engines.vllm._hits import Found, Source
from kvsidecar.engines.vllm._media import Media
from kvsidecar.engines.vllm._release import tokens_of
from kvsidecar.engines.vllm._sidecars import NO_MATCH, Find, Keep, Sidecars

# Seconds that one step of the engine may wait for all of its lookups together.
_PATIENCE = 0.005
# Its last wait is longer by the time to hash the request.
_TOKEN_SECONDS = 25e-9
# vLLM goes on down its queue past a request with no answer, so with no limit the whole queue would be pinned.
AT_ONCE = 32
# A request that waits for blocks asks again well before its pin expires.
_REFRESH = 10.0


@dataclass
class Lookup:
    pin: str
    """Its own, so that the end of an earlier lookup's pin cannot overtake it."""
    answer: Future[Found | None]
    """None if the request cannot be cached."""
    asked_at: float
    held: int
    """It did not ask for so many leading chunks."""

    def is_outdated(self, held: int) -> bool:
        """For an engine that now holds this many. One that is under way never is."""
        return self.answer.done() and (held < self.held or time.monotonic() > self.asked_at + _REFRESH)


class Asker(NamedTuple):
    """What the engine computes a request with, as its own thread knew it when the lookup began."""

    namespace: Namespace
    adapter: str | None
    writers: Writers | None
    family: Family


class _Terms(NamedTuple):
    pin: str | None
    """Without one it is only a peek."""
    recompute_seconds: float | None
    held: int


class Lookups:
    def __init__(
        self,
        client: EngineClient,
        format: Format,
        media: Media,
        promises: _promises.Promises,
        sidecars: Sidecars,
        lane: Lane,
    ) -> None:
        self.format = format
        self._client = client
        self._media = media
        self._promises = promises
        self.sidecars = sidecars
        self._lane = lane
        self._room = BoundedSemaphore(AT_ONCE)
        self._pins = map(str, count())
        self._patience = _PATIENCE

    def start(
        self, request: Request, asker: Asker, local_tokens: int, held: int, earlier: Found | None
    ) -> Lookup | None:
        """Waits for the answer while this step has patience left. None if too many are under way.

        It does not ask for the first `held` chunks, but only whether they are stored.
        """
        pin = next(self._pins)
        now = time.monotonic()
        # What vLLM has itself costs nothing to compute, unless it is promised to a decoder.
        free_tokens = 0 if _promises.is_wanted(request) else local_tokens
        cost = self._client.prefill.seconds(max(1, self.most_tokens(request.num_tokens) - free_tokens))
        terms = _Terms(pin, cost, held)
        look_up = partial(
            self._look_up, request, range(local_tokens, request.num_tokens), asker, earlier, terms
        )
        if not self._room.acquire(blocking=False):
            return None
        answer = self._lane.submit(look_up, failed=None)
        answer.add_done_callback(lambda _: self._room.release())
        if self._patience > 0:
            wait([answer], self._patience + request.num_tokens * _TOKEN_SECONDS)
            self._patience -= time.monotonic() - now
        return Lookup(pin, answer, now, held)

    def unasked(self, request: Request, asker: Asker) -> Found | None:
        """What a lookup gives that finds nothing, for a request that runs before its own is answered."""
        chain = self._chain(request, asker, None)
        return Found(chain, NO_MATCH, []) if chain else None

    def next_step(self) -> None:
        self._patience = _PATIENCE

    def end(self, lookup: Lookup) -> None:
        """Unpins its hit, once there is one."""

        def unpin(answer: Future[Found | None]) -> None:
            found = answer.result()
            if found and (found.match.chunks or found.others):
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

    def loadable_tokens(self, tokens: int) -> int:
        """The longest hit that whole chunks can give a request."""
        size, most = self.format.paging.chunk_tokens, self.most_tokens(tokens)
        return most // size * size if self.format.sides else min(most, tokens // size * size)

    def _look_up(
        self, request: Request, lacking: range, asker: Asker, earlier: Found | None, terms: _Terms
    ) -> Found | None:
        """`lacking` is the request's tokens after those that the engine has."""
        began = time.monotonic()
        if (chain := self._chain(request, asker, earlier)) is None:
            return None
        chain.extend(request, chain.count_known(request, lacking.stop))
        keeping = Keeping()
        receipt = earlier.receipt if earlier else None
        with self._client.guard:
            keeping = Keeping.of(request.kv_transfer_params, request.kv_hints, request.session_id)
            if not earlier and (keeping.kept or keeping.ended):
                receipt = self._keep(request, chain, keeping)
        # What is kept is the engine's own chain, which another writer's hit would leave unstored.
        asker = asker._replace(writers=None) if keeping.kept else asker
        found = self._search(request, lacking, chain, asker, earlier, terms)
        found.receipt = receipt
        found.seconds = time.monotonic() - began
        return found

    def _keep(self, request: Request, chain: Chain, keeping: Keeping) -> dict[str, int] | None:
        """It comes before the saves, so that each chunk is held as soon as it is stored."""
        size, prompt = chain.chunk_tokens, request.num_prompt_tokens
        chunks = self.most_tokens(prompt) // size if self.format.sides else chain.count_known(request, prompt)
        if chain.storable_tokens is not None:
            chunks = min(chunks, chain.storable_tokens // size)
        held = self.sidecars.keep(Keep(keeping, Asked(*chain.track(range(chunks * size))[:2]), chain.tenant))
        receipt = {"kept_tokens": held * size, "keepable_tokens": chunks * size}
        return receipt if wants_receipt(request.kv_transfer_params) else None

    def _search(
        self,
        request: Request,
        lacking: range,
        chain: Chain,
        asker: Asker,
        earlier: Found | None,
        terms: _Terms,
    ) -> Found:
        tokens = lacking.stop
        others = self._others(request, tokens, chain, asker.writers, earlier.others if earlier else [])
        promised = min(_promises.promised_tokens(request), request.num_prompt_tokens)
        if promised > lacking.start and not request.num_output_tokens:
            if not any(_promises.is_from(request, one.root) for one in [chain, *others]):
                asker.family.refresh()
                others = self._others(request, tokens, chain, asker.writers, others)
            for source in [one for one in [chain, *others] if _promises.is_from(request, one.root)]:
                return self._take_promised(request, chain, others, source, promised, terms, not earlier)
            self._promises.warn_of_stranger()
        # A chain's last chunk can be loaded in part, but a state or a window serves only where it was stored.
        size = chain.chunk_tokens
        asked = self.most_tokens(tokens) // size if self.format.sides else len(chain.keys)
        return self._find(chain, others, asked * size, terms)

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
        root = labelled(asker.namespace.root(tenant), self.format.label)
        root = keys.derive(root, asker.adapter) if asker.adapter else root
        limit = storable_tokens(request.kv_transfer_params, request.kv_hints)
        return Chain(self.format, root, tenant, media, limit, TokenChain(request.cache_salt))

    def _others(
        self, request: Request, tokens: int, chain: Chain, writers: Writers | None, known: list[Source]
    ) -> list[Source]:
        """A proof is of plain text, so no other request is looked for under other writers."""
        if not writers or request.lora_request or request.mm_features or request.prompt_embeds is not None:
            return []
        others: list[Source] = []
        for writer, root in writers.of_request(chain.tenant):
            other = next((one for one in known if one.writer is writer), None)
            if isinstance(writer, ForeignWriter):
                other = other or ForeignChain(writer, root, request.cache_salt)
            elif isinstance(writer, OlderWriter):
                other = other or OlderChain(writer, root, request.cache_salt, self.format)
            assert isinstance(other, ForeignChain | OlderChain)
            other.extend(tokens_of(request), tokens)
            others.append(other)
        return others

    def _find(self, chain: Chain, others: list[Source], tokens: int, terms: _Terms) -> Found:
        sources, size = [chain, *others], chain.chunk_tokens
        tracks = [source.track(range(tokens)) for source in sources]
        pin, cost, held = terms._replace(held=min(terms.held, len(tracks[0].keys)))
        if any(isinstance(one, ForeignChain) for one in others) and not self.format.sides:
            course = self._client.relay(tracks, pin, cost, chain.tenant, peek=pin is None, held=held)
            taken = [sources[track] for track in cover(course.legs, range(0, tokens, size), held)]
            found = Found(chain, Match(len(taken), len(taken), []), taken, held, others, course.fetched)
            chain.kept = found.kept_keys()[: course.leading]
            chain.stored = chain.served = len(chain.kept)
            return found
        asked = [
            Asked(*track[:2], min(held * size // track.chunk_tokens, len(track.keys))) for track in tracks
        ]
        matches, fetched = self.sidecars.find(Find(asked, pin, cost, chain.tenant))
        chain.kept, chain.stored, chain.served = (), matches[0].leading, matches[0].chunks

        def in_own_chunks(chunks: int, track: Track) -> int:
            return max(held, min(chunks * track.chunk_tokens, tokens) // size)

        matches = [
            Match(in_own_chunks(match.chunks, track), in_own_chunks(match.leading, track), [])
            for track, match in zip(tracks, matches, strict=True)
        ]
        source, match = max(zip(sources, matches, strict=True), key=lambda pair: pair[1].chunks)
        return Found(chain, match, [source] * match.chunks, held, others, fetched)

    def _take_promised(
        self,
        request: Request,
        chain: Chain,
        others: list[Source],
        source: Source,
        promised: int,
        terms: _Terms,
        may_wait: bool,
    ) -> Found:
        size, alignment = chain.chunk_tokens, self.format.paging.alignment
        usable = min(promised // alignment * alignment, self.most_tokens(request.num_prompt_tokens))
        whole = min(usable, promised // source.chunk_tokens * source.chunk_tokens) // size
        tail = None
        if source is chain:
            tail = chain.tail(request, usable)
        elif isinstance(source, ForeignChain) and source.chunk_tokens == size and not self.format.sides:
            key = source.tail_key(tokens_of(request), promised)
            tail = (
                Tail(key, None, range(whole * size, usable))
                if usable % size and promised // size == whole
                else None
            )

        def count_tail(pin: str | None) -> int:
            if tail is None:
                return 1
            (match,), _ = self.sidecars.find(Find([Asked([tail.key])], pin, None, chain.tenant))
            return match.chunks

        def count_missing() -> int:
            match = self._find(chain, others, whole * size, _Terms(None, None, terms.held)).match
            return whole - match.leading + 2 if match.chunks < whole else 1 - count_tail(None)

        if may_wait:
            self._promises.wait(request, count_missing)
        found = self._find(chain, others, whole * size, terms._replace(recompute_seconds=None))
        found.promised_by = source
        found.tail = tail if found.match.chunks == whole and count_tail(_tail_pin(terms.pin)) else None
        return found


def _tail_pin(pin: str | None) -> str:
    return f"{pin}/tail"
