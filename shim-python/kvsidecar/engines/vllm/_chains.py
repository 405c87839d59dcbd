"""A request's keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.client import Track
from kvsidecar.engines._layer.namespace import TokenChain, chunk_key, tail_key
from kvsidecar.engines.vllm._formats import Format, Tail
from kvsidecar.engines.vllm._media import Item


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
    """This many leading chunks need no saving, and neither does what goes with them."""
    kept: Sequence[bytes] = ()
    """The keys under which a lookup found the leading chunks, which may be other writers'."""
    may_save: bool = True
    extras: list[bytes | None] = field(default_factory=lambda: [None])
    """After each number of chunks, a digest of the media and the embeddings that have come so far."""

    writer = None

    @property
    def chunk_tokens(self) -> int:
        return self.format.paging.chunk_tokens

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
        for chunk in range(len(self.keys), chunks):
            key, extra = self._key(request, chunk, (chunk + 1) * self.chunk_tokens)
            self.keys.append(key)
            self.extras.append(extra)

    def tail(self, request: Request, tokens: int) -> Tail | None:
        """What these leading tokens have after their last whole chunk, which the chain must reach."""
        chunks, rest = divmod(tokens, self.chunk_tokens)
        if not rest:
            return None
        key, _ = self._key(request, chunks, tokens)
        parent = self.pool_keys()[chunks - 1] if chunks else None
        return Tail(tail_key(key), parent, range(tokens - rest, tokens))

    def _key(self, request: Request, chunk: int, end: int) -> tuple[bytes, bytes | None]:
        start = chunk * self.chunk_tokens
        end += self.format.lookahead
        inputs: list[keys.Value] = [
            [item.digest, item.tokens.start, len(item.tokens)]
            for item in self.media
            if item.tokens.start < end and start < item.tokens.stop
        ]
        if request.prompt_embeds is not None and start < len(request.prompt_embeds):
            mixed = request.prompt_is_token_ids
            inputs.append([checksum.digest(request.prompt_embeds[start:end]), mixed and mixed[start:end]])
        extra = keys.derive(self.extras[chunk] or b"", inputs) if inputs else self.extras[chunk]
        return chunk_key(self.root, self.tokens.digest(request.all_token_ids, end), extra), extra
