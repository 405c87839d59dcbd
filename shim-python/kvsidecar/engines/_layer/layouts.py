"""Where a writer's chunks have each key and value, in terms that any engine can read.

Chunks stay in their writer's own order and split over ranks. Only a reader of another kind needs this.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from kvsidecar.engines._layer.unseen import Unseen

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# A long prompt would have more keys than a lookup takes.
_LEAST_CHUNK_TOKENS = 16


class Cached(NamedTuple):
    """A layer's keys, values or latents in one rank's memory."""

    layer: int
    name: str
    view: "Tensor"
    """Its dimensions are blocks, tokens, heads and a head's values, in whatever order they lie."""
    dtype: str
    scale: float = 1.0
    copies: int = 1
    """How many ranks in a row hold the same heads."""
    table: int = 0

    @property
    def strides(self) -> list[int]:
        """In bytes."""
        return [stride * self.view.element_size() for stride in self.view.stride()]


class Field(NamedTuple):
    """The same in a stored shard."""

    layer: int
    name: str
    dtype: str
    scale: float
    copies: int
    """How many shards in a row hold the same heads."""
    block_tokens: int
    heads: int
    width: int
    offset: int
    strides: tuple[int, ...]


class Kind(NamedTuple):
    """Chunks that have the same layers. A shard is what one rank stores of such a chunk."""

    fields: tuple[Field, ...]
    shards: int
    shard_bytes: int
    start: int
    stop: int
    """These two bound the tokens that it has, counted from the end of its place in the chain."""
    last: int | None = None
    """A prefix needs only this many, at its end."""

    def reach(self, chunk_tokens: int) -> float:
        """How many of a prefix's last tokens a hit has."""
        return (self.last - 1) * chunk_tokens - self.start if self.last else float("inf")


class Layout(NamedTuple):
    kinds: tuple[Kind, ...]
    """The first makes the chain, and the others are anchored to it."""
    labels: tuple[str, ...]
    """What its keys have beside its root: one if shards are the parts of a chunk, or else one for each."""
    chunk_tokens: int
    link_tokens: int
    """Of its `TokenChain`."""

    @classmethod
    def of_json(cls, data: Sequence[Any]) -> "Layout":
        kinds, labels, *sizes = data
        fields = [tuple(Field(*one[:-1], tuple(one[-1])) for one in kind[0]) for kind in kinds]  # type: ignore[call-arg]
        made = tuple(Kind(own, *kind[1:]) for own, kind in zip(fields, kinds, strict=True))
        return cls(made, tuple(labels), *sizes)

    def obstacle(self, theirs: "Layout") -> str | None:
        """Why an engine with this layout cannot read chunks with that one, if it cannot."""
        if min(self.chunk_tokens, theirs.chunk_tokens) < _LEAST_CHUNK_TOKENS:
            return f"one of them has pages of fewer than {_LEAST_CHUNK_TOKENS} tokens"
        if len(theirs.kinds) > 1 and theirs.chunk_tokens != self.chunk_tokens:
            return "the model has sliding windows, and their chunk_tokens differ"
        wanted, offered = self._contents(), theirs._contents()
        if wanted.keys() != offered.keys():
            return "they cache different layers"
        for (layer, name), (form, reach) in wanted.items():
            other, stored = offered[layer, name]
            for what in [what for what in form if form[what] != other[what]]:
                return (
                    f"the {what} of the {name} of layer {layer} is {form[what]} here, and {other[what]} there"
                )
            if stored < reach:
                return f"the other keeps only the last {stored} tokens of layer {layer}"
        return None

    def _contents(self) -> dict[tuple[int, str], tuple[dict[str, object], float]]:
        contents: dict[tuple[int, str], tuple[dict[str, object], float]] = {}
        for kind in self.kinds:
            for one in kind.fields:
                shape = (kind.shards // one.copies * one.heads, one.width)
                _, reach = contents.get((one.layer, one.name), (None, 0))
                form: dict[str, object] = {"dtype": one.dtype, "shape": shape, "scale": one.scale}
                contents[one.layer, one.name] = form, max(reach, kind.reach(self.chunk_tokens))
        return contents


def stored_as(
    cached: Cached, tokens: int, pieces: Sequence[tuple[int, int]], offset: int = 0, shared_by: int = 1
) -> Field:
    """Finds where a tensor's first `tokens` are in a shard, and raises `Unseen` unless that is regular.

    From `offset` on, the shard is `pieces` of memory, each an address and a length. `shared_by` is how many
    ranks have one shard.
    """
    if DTYPES.get(cached.dtype) != cached.view.element_size():
        raise Unseen(f"its KV cache has the dtype {cached.dtype}")
    _, block_tokens, heads, width = cached.view.shape
    shape = (tokens // block_tokens, block_tokens, heads, width)
    places = [numpy.arange(size) for size in shape[:3]] + [numpy.unique([0, min(1, width - 1), width - 1])]
    grid = numpy.ix_(*places)
    addresses = sum(index * stride for index, stride in zip(grid, cached.strides, strict=True))
    starts = numpy.array([address - cached.view.data_ptr() for address, _ in pieces])
    lengths = numpy.array([length for _, length in pieces])
    order = numpy.argsort(starts)
    piece = order[numpy.searchsorted(starts[order], addresses, side="right") - 1]
    within = addresses - starts[piece]
    found = offset + (numpy.cumsum(lengths) - lengths)[piece] + within

    first = int(found[0, 0, 0, 0])
    steps = [numpy.moveaxis(found, axis, -1)[0, 0, 0] for axis in range(4)]
    strides = tuple(int(step[1]) - first if len(step) > 1 else 0 for step in steps)
    regular = first + sum(index * stride for index, stride in zip(grid, strides, strict=True))
    if min(strides) < 0 or (found != regular).any() or ((within < 0) | (within >= lengths[piece])).any():
        raise Unseen(f"its chunks have the {cached.name} of layer {cached.layer} in no regular order")
    layer, name, _, dtype, scale, copies, _ = cached
    return Field(layer, name, dtype, scale, copies // shared_by, block_tokens, heads, width, first, strides)
