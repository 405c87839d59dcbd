"""A request's keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.namespace import TokenChain, chunk_key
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
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    """This many leading chunks need no saving, and neither does what goes with them."""
    may_save: bool = True
    tokens: TokenChain = field(default_factory=TokenChain)
    extras: list[bytes | None] = field(default_factory=lambda: [None])
    """After each number of chunks, a digest of the media and the embeddings that have come so far."""

    def count_known(self, request: Request, tokens: int) -> int:
        """How many chunks of these leading tokens have all that their keys cover."""
        known = min(tokens, request.num_tokens - self.format.lookahead)
        return max(0, int(known) // self.format.paging.chunk_tokens)

    def may_store(self, tokens: int) -> bool:
        is_allowed = self.storable_tokens is None or tokens <= self.storable_tokens
        return self.may_save and is_allowed and all(item.is_sound() for item in self.media)

    def extend(self, request: Request, chunks: int) -> None:
        for chunk in range(len(self.keys), chunks):
            key, extra = self._key(request, chunk, (chunk + 1) * self.format.paging.chunk_tokens)
            self.keys.append(key)
            self.extras.append(extra)

    def tail(self, request: Request, tokens: int) -> Tail | None:
        """What these leading tokens have after their last whole chunk, which the chain must reach."""
        chunks, rest = divmod(tokens, self.format.paging.chunk_tokens)
        if not rest:
            return None
        key, _ = self._key(request, chunks, tokens)
        parent = self.keys[chunks - 1] if chunks else None
        return Tail(keys.derive(key, "tail"), parent, range(tokens - rest, tokens))

    def _key(self, request: Request, chunk: int, end: int) -> tuple[bytes, bytes | None]:
        start = chunk * self.format.paging.chunk_tokens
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
