"""A request's keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.client import Track
from kvsidecar.engines._layer.namespace import TokenChain, keys_of_prefixes, tail_key
from kvsidecar.engines.vllm._formats import Format, Tail
from kvsidecar.engines.vllm._media import Item
from kvsidecar.engines.vllm._release import tokens_of


@dataclass
class Chain:
    """Those so far, under the engine's own identity."""

    format: Format
    root: bytes
    tenant: str | None
    media: Sequence[Item]
    storable_tokens: int | None
    """The request's own limit on what is saved of it."""
    tokens: TokenChain
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    """This many leading chunks need no saving."""
    served: int = 0
    """The longest prefix whose states and windows are stored too."""
    kept: Sequence[bytes] = ()
    """The keys under which a lookup found the leading chunks, which may be other writers'."""
    may_save: bool = True
    extras: list[bytes | None] = field(default_factory=lambda: [None])
    """After each number of chunks, a digest of the media and the embeddings that have come so far."""

    writer = None

    @property
    def chunk_tokens(self) -> int:
        return self.format.paging.chunk_tokens

    def forget_stored(self) -> None:
        self.kept, self.stored, self.served = (), 0, 0

    def pool_keys(self) -> Sequence[bytes]:
        """Each chunk's key as the pool has it, or will."""
        return [*self.kept, *self.keys[len(self.kept) :]] if self.kept else self.keys

    def track(self, tokens: range) -> Track:
        return self.format.track(self.keys, tokens.stop)

    def all_keys(self) -> list[bytes]:
        return self.format.all_keys(self.keys)

    def count_known(self, request: Request, tokens: int) -> int:
        """How many chunks of these leading tokens have all that their keys cover."""
        known = min(tokens, request.num_tokens - self.format.lookahead)
        return max(0, int(known) // self.chunk_tokens)

    def may_store(self, tokens: int) -> bool:
        is_allowed = self.storable_tokens is None or tokens <= self.storable_tokens
        return self.may_save and is_allowed and all(item.is_sound() for item in self.media)

    def extend(self, request: Request, chunks: int) -> None:
        first, size = len(self.keys), self.chunk_tokens
        if chunks <= first:
            return
        ends = range(
            (first + 1) * size + self.format.lookahead, (chunks + 1) * size + self.format.lookahead, size
        )
        digests = self.tokens.digests(tokens_of(request), ends)
        # Between two chunks that have other inputs than tokens, all have the same extra.
        for start, stop in pairwise([first, *self._with_inputs(request, range(first + 1, chunks)), chunks]):
            extra = self._extra(request, start, ends[start - first])
            self.keys += keys_of_prefixes(self.root, digests[start - first : stop - first], extra)
            self.extras += [extra] * (stop - start)

    def tail(self, request: Request, tokens: int) -> Tail | None:
        """What these leading tokens have after their last whole chunk, which the chain must reach."""
        chunks, rest = divmod(tokens, self.chunk_tokens)
        if not rest:
            return None
        end = tokens + self.format.lookahead
        digest = self.tokens.digest(tokens_of(request), end)
        (key,) = keys_of_prefixes(self.root, [digest], self._extra(request, chunks, end))
        parent = self.pool_keys()[chunks - 1] if chunks else None
        return Tail(tail_key(key), parent, range(tokens - rest, tokens))

    def _with_inputs(self, request: Request, chunks: range) -> list[int]:
        """Those of the chunks whose keys may cover some media or embeddings."""
        if not chunks:
            return []
        spans = [item.tokens for item in self.media]
        if request.prompt_embeds is not None:
            spans.append(range(len(request.prompt_embeds)))
        size, lookahead = self.chunk_tokens, self.format.lookahead
        covering = (range((span.start - lookahead) // size, span.stop // size + 1) for span in spans)
        return sorted({chunk for some in covering for chunk in some if chunk in chunks})

    def _extra(self, request: Request, chunk: int, end: int) -> bytes | None:
        """For a key that covers the tokens before `end`."""
        start = chunk * self.chunk_tokens
        inputs: list[keys.Value] = [
            [item.digest, item.tokens.start, len(item.tokens)]
            for item in self.media
            if item.tokens.start < end and start < item.tokens.stop
        ]
        if request.prompt_embeds is not None and start < len(request.prompt_embeds):
            mixed = request.prompt_is_token_ids
            inputs.append([checksum.digest(request.prompt_embeds[start:end]), mixed and mixed[start:end]])
        return keys.derive(self.extras[chunk] or b"", inputs) if inputs else self.extras[chunk]
