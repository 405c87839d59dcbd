"""Notices weights that are rewritten directly, with no call that a module could see.

A check costs a few kernels, whatever the model's size. It compares where each tensor lies, and a sample of
words from all of them, which shows any training step, merge or reload at once. It also takes some pieces'
sums again, in turn, so that a change of a few values shows within a bounded time.
"""

import itertools
import operator
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kvsidecar.engines._layer import checksum

_SAMPLE_WORDS = 16_384
_LEAST_WORDS = 8
# The share of time that goes into taking sums again, and the most that one check spends on it.
_SWEEP_SHARE = 0.002
_MOST_SWEEP_SECONDS = 0.002
# The share of time for checks that can wait, with their part of the sweep.
_CHECK_SHARE = 0.005


class Place(NamedTuple):
    """Where a module keeps a tensor, which it may come to replace."""

    holder: Mapping[str, Any]
    key: str


def parameters(model: torch.nn.Module, prefix: str = "") -> dict[str, Place]:
    """A parameter that several modules share counts once."""
    places = {}
    for name, _ in model.named_parameters():
        path, _, key = name.rpartition(".")
        places[prefix + name] = Place(model.get_submodule(path)._parameters, key)
    return places


class Check:
    """Its work is on the devices' current streams, so it sees the weights as the next kernel would."""

    def __init__(self, differences: list[torch.Tensor], has_moved: bool = False) -> None:
        self._has_moved = has_moved
        self._differences = [one.to("cpu", non_blocking=True) for one in differences]
        devices = {one.device for one in differences if not one.is_cpu}
        self._events = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def done(self) -> bool:
        return all(event.query() for event in self._events)

    def passed(self) -> bool:
        """It waits for the devices."""
        for event in self._events:
            event.synchronize()
        return not self._has_moved and not any(self._differences)


class Watch:
    """The weights as they were when it was made, which reads them all. It keeps none of them alive.

    Never make one, or check one, while the engine's memory is released.
    """

    def __init__(self, places: Mapping[str, Place]) -> None:
        began = time.monotonic()
        self._places = places
        self._holders = [place.holder for place in places.values()]
        self._keys = [place.key for place in places.values()]
        self._owners: dict[str, str] = {}
        tensors: dict[str, torch.Tensor] = {}
        for name in places:
            parts = self._plain(name)
            tensors |= parts
            self._owners |= dict.fromkeys(parts, name)
        pieces = checksum.pieces(tensors)
        self.checksum = checksum.of_pieces(tensors, pieces)
        self._swept_at = time.monotonic()
        self._piece_seconds = (self._swept_at - began) / max(1, len(pieces))
        self._sweep = itertools.cycle(pieces)
        self._sweep_seconds = 0.0
        self._due_at = 0.0
        self._is_empty = not pieces
        # A wrapper's inner tensors can be replaced unnoticed, so their addresses are not safe to read.
        sampled = [one for name, one in tensors.items() if name in places and _can_sample(one)]
        devices = {one.device for one in sampled}
        self._samples = [_Sample([one for one in sampled if one.device == device]) for device in devices]
        self._addresses = self._find_addresses()

    def is_due(self) -> bool:
        """Whether there is time for a check that could wait."""
        return time.monotonic() >= self._due_at

    def check(self) -> Check:
        began = time.monotonic()
        spent = time.thread_time()
        if self._find_addresses() != self._addresses:
            return Check([], has_moved=True)
        check = Check([*(sample.differs() for sample in self._samples), *self._sweep_on()])
        self._due_at = began + (time.thread_time() - spent) / _CHECK_SHARE
        return check

    def _find_addresses(self) -> list[int] | None:
        # An engine's own classes of parameter would run Python for each call.
        with torch._C.DisableTorchFunctionSubclass():
            try:
                return list(map(torch.Tensor.data_ptr, map(operator.getitem, self._holders, self._keys)))
            except (KeyError, TypeError):
                return None

    def _sweep_on(self) -> list[torch.Tensor]:
        now = time.monotonic()
        earned = (now - self._swept_at) * _SWEEP_SHARE
        self._sweep_seconds = min(self._sweep_seconds + earned, _MOST_SWEEP_SECONDS)
        self._swept_at = now
        differences = []
        while self._sweep_seconds > 0 and not self._is_empty:
            self._sweep_seconds -= self._piece_seconds
            name, start, sums = next(self._sweep)
            data = checksum.memory(self._plain(self._owners[name])[name])
            differences.append((checksum.row_sums(data, start, sums.new_empty(0)) != sums).any())
        return differences

    def _plain(self, name: str) -> dict[str, torch.Tensor]:
        holder, key = self._places[name]
        return dict(checksum.plain_tensors({name: holder[key]}))


class _Sample:
    """Words from all over one device's tensors, which one kernel gathers by their addresses."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        generator = torch.Generator().manual_seed(0)
        total_bytes = sum(one.nbytes for one in tensors)
        chosen = []
        for tensor in tensors:
            words = tensor.nbytes // 4
            count = min(words, max(_LEAST_WORDS, _SAMPLE_WORDS * tensor.nbytes // total_bytes))
            # One from each equal stretch, at a random place, so that it meets every column.
            jitter = torch.randint(words // count, (count,), generator=generator, device="cpu")
            places = torch.arange(count, device="cpu") * words // count + jitter
            chosen.append(tensor.data_ptr() // 4 + places)
        addresses = torch.cat(chosen)
        first, last = int(addresses.min()), int(addresses.max())
        device = tensors[0].device
        # It spans the gaps between the tensors too, which are never read.
        span = torch._C._construct_storage_from_data_pointer(4 * first, device, 4 * (last - first + 1))
        self._memory = torch.empty(0, dtype=torch.int32, device=device).set_(span)
        self._places = (addresses - first).to(device)
        self._words = self._memory.take(self._places)

    def differs(self) -> torch.Tensor:
        return (self._memory.take(self._places) != self._words).any()


def _can_sample(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= 4 and tensor.data_ptr() % 4 == 0 and checksum.is_dense(tensor)
