"""A writer of another kind, whose layout is known, and a prompt's keys under it."""

from collections.abc import Sequence

from kvsidecar import Group
from kvsidecar.engines._layer import namespace
from kvsidecar.engines._layer.client import Leg, Track
from kvsidecar.engines._layer.conversion import Placement, Read
from kvsidecar.engines._layer.layouts import Layout
from kvsidecar.engines._layer.namespace import TokenChain, keys_of_prefixes
from kvsidecar.engines._layer.writers import Writer


class ForeignWriter(Writer):
    def __init__(self, name: str, identity: bytes, layout: Layout) -> None:
        super().__init__(name)
        self._identity = identity
        self.layout = layout

    def root(self, tenants: Sequence[str]) -> bytes:
        return namespace.root_of(self._identity, tenants)


class ForeignChain:
    """For plain text, with no adapter."""

    def __init__(self, writer: ForeignWriter, root: bytes, salt: str | None) -> None:
        self.writer = writer
        self.chunk_tokens = writer.layout.chunk_tokens
        self._roots = [namespace.labelled(root, bytes.fromhex(label)) for label in writer.layout.labels]
        self.root = self._roots[0]
        self._digests = TokenChain(salt, writer.layout.link_tokens)
        self._keys: list[list[bytes]] = [[] for _ in self._roots]
        self.keys = self._keys[0]

    def extend(self, tokens: Sequence[int], count: int) -> None:
        """Derives the keys of the whole chunks in the first `count` tokens."""
        size = self.chunk_tokens
        digests = self._digests.digests(tokens, range((len(self.keys) + 1) * size, count + 1, size))
        for root, keys in zip(self._roots, self._keys, strict=True):
            keys += keys_of_prefixes(root, digests)

    def track(self, tokens: range) -> Track:
        """What to ask for, to get these tokens."""
        chunks = self._chunks(tokens)
        first, *others = (keys[chunks] for keys in self._keys)
        sides = enumerate(self.writer.layout.kinds[1:])
        groups = [Group(namespace.side_keys(first, side), kind.last) for side, kind in sides]
        return Track(
            first, [*map(Group, others), *groups], chunks.start * self.chunk_tokens, self.chunk_tokens
        )

    def all_keys(self) -> list[bytes]:
        keys, groups, *_ = self.track(range(len(self.keys) * self.chunk_tokens))
        return [*keys, *(key for group in groups for key in group.keys)]

    def of_chain(self, tokens: range, placements: Sequence[Placement]) -> Read:
        """The layers that need all of a prefix, for these tokens."""
        chunks, size = self._chunks(tokens), self.chunk_tokens
        starts = range(chunks.start * size, chunks.stop * size, size)
        return Read(self.writer.layout.kinds[0], [keys[chunks] for keys in self._keys], starts, placements)

    def of_end(self, tokens: range, placements: Sequence[Placement]) -> list[Read]:
        """The layers that need only the end of a prefix, for one that ends with these tokens."""
        reads, size = [], self.chunk_tokens
        for side, kind in enumerate(self.writer.layout.kinds[1:]):
            needed = Group((), kind.last).needed(tokens.stop // size)
            chunks = [chunk for chunk in needed if (chunk + 1) * size + kind.stop > tokens.start]
            keys = namespace.side_keys([self.keys[chunk] for chunk in chunks], side)
            reads.append(
                Read(kind, [keys], [(chunk + 1) * size + kind.start for chunk in chunks], placements)
            )
        return [read for read in reads if read.starts]

    def samples(self, spans: Sequence[range], placements: Sequence[Placement]) -> list[tuple[Read, range]]:
        """What a proof compares: these tokens, and the last chunk of each kind that ends where they do."""
        samples = [(self.of_chain(span, placements), span) for span in spans]
        for read in self.of_end(range(spans[-1].stop), placements):
            start = read.starts[-1]
            last = read._replace(keys=[read.keys[0][-1:]], starts=[start])
            samples.append((last, range(start, start + read.kind.stop - read.kind.start)))
        return samples

    def of_tail(self, key: bytes, start: int, placements: Sequence[Placement]) -> Read:
        return Read(self.writer.layout.kinds[0], [[key]], [start], placements)

    def tail_key(self, tokens: Sequence[int], end: int) -> bytes:
        """That of the blocks after the last whole chunk, which a prefiller stores as one more."""
        (key,) = keys_of_prefixes(self.root, [self._digests.digest(tokens, end)])
        return namespace.tail_key(key)

    def _chunks(self, tokens: range) -> slice:
        return slice(
            tokens.start // self.chunk_tokens, min(-(-tokens.stop // self.chunk_tokens), len(self.keys))
        )


def cover(legs: Sequence[Leg], units: range, held: int = 0) -> list[int]:
    """Each unit's track, up to the first unit that none has whole. `units` has their first tokens.

    The caller holds so many units itself. The first track stands in for those of them that none has.
    """
    tracks: list[int] = []
    for track, tokens in legs:
        first = -((units.start - tokens.start) // units.step)
        tracks += [0] * (min(first, held) - len(tracks))
        if first <= len(tracks):
            tracks += [track] * (min(len(units), (tokens.stop - units.start) // units.step) - len(tracks))
    return tracks + [0] * (held - len(tracks))
