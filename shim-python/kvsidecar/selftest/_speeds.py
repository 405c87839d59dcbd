"""The speed of whole transfers, with their round trips, beside a plain copy of as many bytes."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch

from kvsidecar import Client
from kvsidecar.selftest._rig import KIB, Cache, Rig, Speed, fresh_keys, require

_PIECES = [kib * KIB for kib in (4, 8, 16, 32, 64, 128, 256)]
_ROUNDS = 3
_DIRECTIONS = {"save": ["save"], "load": ["load"], "both": ["save", "load"]}


class _Plain:
    """One contiguous copy each way. On a device each has pinned memory and a stream of its own."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        on_host = [torch.ones(rig.batch_bytes, dtype=torch.uint8, pin_memory=rig.is_cuda) for _ in range(2)]
        on_device = [rig.noise(rig.batch_bytes) for _ in range(2)]
        self._ends = {"save": (on_host[0], on_device[0]), "load": (on_device[1], on_host[1])}
        self._streams = {way: torch.cuda.Stream() for way in self._ends} if rig.is_cuda else {}

    def copy(self, ways: list[str]) -> None:
        for way in ways:
            destination, source = self._ends[way]
            with torch.cuda.stream(self._streams[way]) if self._streams else contextlib.nullcontext():
                destination.copy_(source, non_blocking=True)
        self._rig.synchronize()


def _seconds(rig: Rig, work: Callable[[], object]) -> float:
    rig.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _transfer(client: Client, cache: Cache, ways: list[str], old: list[bytes], new: list[bytes]) -> None:
    transfers = [cache.save(client, new) if way == "save" else cache.load(client, old) for way in ways]
    counts = [transfer.wait() for transfer in transfers]
    require(set(counts) == {cache.chunks}, f"{counts} of {cache.chunks} chunks were moved")


def pieces(rig: Rig) -> str:
    plain = _Plain(rig)
    for method, client in rig.each_method(Cache(rig, 8 * KIB).sources):
        for piece_bytes in _PIECES:
            cache = Cache(rig, piece_bytes)
            ours: dict[str, list[float]] = {direction: [] for direction in _DIRECTIONS}
            theirs: dict[str, list[float]] = {direction: [] for direction in _DIRECTIONS}
            for _ in range(_ROUNDS):
                client.clear()
                first = fresh_keys(cache.chunks)
                for direction, ways in _DIRECTIONS.items():
                    new = first if direction == "save" else fresh_keys(cache.chunks)
                    gigabytes = len(ways) * rig.batch_bytes / 1e9
                    transfer = partial(_transfer, client, cache, ways, first, new)
                    ours[direction].append(gigabytes / _seconds(rig, transfer))
                    theirs[direction].append(gigabytes / _seconds(rig, partial(plain.copy, ways)))
                    if "load" in ways:
                        cache.check(cache.chunks)
            for direction in _DIRECTIONS:
                medians = statistics.median(ours[direction]), statistics.median(theirs[direction])
                rig.speeds.append(Speed(method, piece_bytes, direction, *medians))
    return "every byte is right, and the table has the speeds"


def matrix_product(rig: Rig) -> str:
    side, dtype = (4096, torch.float16) if rig.is_cuda else (256, torch.float32)
    matrix = torch.randn(side, side, device=rig.device, dtype=dtype)
    cache = Cache(rig, 8 * KIB)

    def products() -> float:
        start = time.perf_counter()
        for _ in range(10):
            product = torch.mm(matrix, matrix)
        # This waits for the products, and not for the transfers too.
        product[0, 0].item()
        return time.perf_counter() - start

    results = []
    for method, client in rig.each_method(cache.sources):
        keys = fresh_keys(cache.chunks)
        cache.save(client, keys).wait()
        alone = statistics.median(products() for _ in range(9))
        loads = [cache.load(client, keys) for _ in range(8)]
        beside = [products()]
        while not loads[-1].done():
            beside.append(products())
        cache.check(min(load.wait() for load in loads))
        results.append(f"{statistics.median(beside) / alone:.2f} times as long beside loads by {method}")
    return f"it takes {', '.join(results)}"


def table(rig: Rig) -> str:
    yardstick = "a pinned copy's" if rig.is_cuda else "that of torch's copy"
    lines = [
        f"\nGB/s for {rig.batch_bytes >> 20} MiB in shuffled pieces, then {yardstick}, and their ratio",
        f"{'method':8}{'piece':>8}" + "".join(f"{direction:>22}" for direction in _DIRECTIONS),
    ]
    for (method, piece_bytes), speeds in groupby(rig.speeds, lambda speed: speed[:2]):
        cells = "".join(f"{ours:10.1f}{plain:6.1f}{ours / plain:6.2f}" for *_, ours, plain in speeds)
        lines.append(f"{method:8}{piece_bytes // KIB:4} KiB{cells}")
    return "\n".join(lines)


CHECKS: dict[str, Callable[[Rig], str]] = {
    "pieces from 4 to 256 KiB": pieces,
    "a matrix product": matrix_product,
}
