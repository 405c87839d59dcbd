"""Compares another writer's chunks with what a rank has computed itself, head by head."""

from collections.abc import Sequence

import torch

from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.audit import Comparison, Result, find_mismatch
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.conversion import Placement, RankCache, Read
from kvsidecar.engines._layer.layouts import Cached


class Sample:
    """A copy of the tokens that a read would fill. Making it does not wait for the device."""

    def __init__(self, cache: RankCache, read: Read, tokens: range) -> None:
        stored = {(field.layer, field.name) for field in read.kind.fields}
        tensors = [one for one in cache.tensors if one[:2] in stored]
        slots = {table: read.placements[table].slots(tokens) for table in {one.table for one in tensors}}
        self._fresh = []
        if all(-1 not in table for table in slots.values()):
            places = {table: torch.tensor(own, device=tensors[0].view.device) for table, own in slots.items()}
            for one in tensors:
                words, size = checksum.bits(one.view), one.view.shape[1]
                copy = words[places[one.table] // size, places[one.table] % size]
                self._fresh.append(one._replace(view=copy[None], table=0))
        self._rank = cache.rank
        self._read = read._replace(placements=[Placement(tokens.start, len(tokens), [0])])

    def comparisons(self, client: EngineClient) -> list[Comparison]:
        """There are none if the chunks have gone. It loads them as a hit would, only into other memory."""
        stored = [one._replace(view=torch.zeros(one.view.shape, dtype=one.view.dtype)) for one in self._fresh]
        for _, keys, part, buffers in RankCache(stored, self._rank).gets(self._read):
            if client.get_into(keys, buffers, part=part) < len(keys):
                return []
        return [
            Comparison(f"a head of the {own.name} of layer {own.layer}", *map(_by_head, (own, other)))
            for own, other in zip(self._fresh, stored, strict=True)
        ]


def compare(
    client: EngineClient, cache: RankCache, samples: Sequence[Sample], computed_in: torch.dtype
) -> Result:
    """Agreement counts only if it is in every layer."""
    comparisons = [one for sample in samples for one in sample.comparisons(client)]
    mismatch = find_mismatch(comparisons, computed_in)
    return Result(bool(mismatch) or len({one.layer for one in comparisons}) == len(cache.tensors), mismatch)


def _by_head(cached: Cached) -> torch.Tensor:
    return cached.view.cpu()[0].transpose(0, 1).flatten(1).view(getattr(torch, cached.dtype))
