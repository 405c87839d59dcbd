"""What the checks share: the device, the sidecar, clients, and a paged cache to copy."""

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvsidecar import Client, Transfer, _calibration, _core
from kvsidecar.client import Buffer
from kvsidecar.layout import Layer, PagedKV
from kvsidecar.selftest._sidecar import CannotRun, OwnSidecar

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
POOL_BYTES = {"cuda": 2 * GIB, "cpu": 256 * MIB}
_CHUNK_BYTES = 8 * MIB
_LAYERS = 32


class Skipped(Exception):
    """A check does not apply to this machine."""


class CheckFailed(Exception):
    pass


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def fresh_keys(count: int) -> list[bytes]:
    return [os.urandom(32) for _ in range(count)]


def describe_device(device: str) -> str:
    if device == "cpu":
        return f"the CPU, with torch {torch.__version__}"
    if torch.version.hip:
        raise CannotRun("this torch is for ROCm, which kvsidecar does not support")
    if not torch.cuda.is_available():
        raise CannotRun("torch finds no CUDA device: add --device cpu to test without one")
    return f"{torch.cuda.get_device_name()}, with torch {torch.__version__}"


class Speed(NamedTuple):
    method: str
    piece_bytes: int
    direction: str
    """One of "save", "load" and "both"."""
    gigabytes_per_second: float
    plain_gigabytes_per_second: float


class Rig:
    def __init__(self, device: str, sidecar: OwnSidecar) -> None:
        self.device = device
        self.is_cuda = device == "cuda"
        self.sidecar = sidecar
        self.batch_bytes = POOL_BYTES[device] // 4
        self.speeds: list[Speed] = []

    def need_cuda(self) -> None:
        if not self.is_cuda:
            raise Skipped("it needs a CUDA device")

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize()

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randint(1, 256, shape, dtype=torch.uint8, device=self.device)

    def client(self) -> Client:
        cuda_device = torch.cuda.current_device() if self.is_cuda else None
        return Client(self.sidecar.socket, strict=True, timeout=20, cuda_device=cuda_device)

    def client_for(self, sample: list[Buffer], method: str | None = None) -> Client:
        """One that has chosen its method as an engine's does."""
        client = self.client()
        if not client.calibrate(sample, method=method):
            client.close()
            raise CheckFailed(f"{method or 'each method'} failed its trial")
        return client

    @functools.cached_property
    def trials(self) -> list[_calibration.Trial]:
        with self.client() as client:
            return _calibration.run(client._connection, Cache(self, 8 * KIB).sources, None)

    def each_method(self, sample: list[Buffer]) -> Iterator[tuple[str, Client]]:
        """A client for each method that passed its trial. The CPU has one."""
        failed = {trial.method for trial in self.trials if trial.failure}
        methods = (
            [method for method in _core.COPY_METHODS if method not in failed] if self.is_cuda else [None]
        )
        require(bool(methods), "no method works")
        for method in methods:
            with self.client_for(sample, method) as client:
                yield method or "cpu", client


class Cache:
    """A batch of chunks in shuffled blocks, and a place for them to come back to."""

    def __init__(self, rig: Rig, piece_bytes: int) -> None:
        blocks = rig.batch_bytes // _LAYERS // piece_bytes
        self.chunks = rig.batch_bytes // _CHUNK_BYTES
        self._source = rig.noise(_LAYERS, blocks, piece_bytes)
        self._target = torch.zeros_like(self._source)
        self._tables = torch.randperm(blocks).view(self.chunks, -1).tolist()
        self.sources = self._buffers(self._source)
        self._targets = self._buffers(self._target)

    def save(self, client: Client, keys: list[bytes]) -> Transfer:
        return client.submit_put(keys, self.sources)

    def load(self, client: Client, keys: list[bytes]) -> Transfer:
        return client.submit_get(keys, self._targets)

    def check(self, chunks: int) -> None:
        """Requires that the leading chunks have come back, and empties their place."""
        ids = [block for table in self._tables[:chunks] for block in table]
        require(torch.equal(self._source[:, ids], self._target[:, ids]), "a chunk came back with other bytes")
        self._target.zero_()

    def _buffers(self, layers: torch.Tensor) -> list[Buffer]:
        kv = PagedKV([Layer([layer]) for layer in layers])
        return [kv.blocks(table) for table in self._tables]
