"""kvsidecar with its defaults. Its pool is full from the start, so every put evicts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import kvsidecar
from bench.peers import POOL, Call, Connect, Peer
from bench.timing import fresh_keys
from bench.workload import MIB, Cache
from kvsidecar.layout import Layer, PagedKV
from rigs.harness import Sidecar, eventually

ONE_THREAD = "kvsidecar, one thread"


class Client(Peer):
    def __init__(self, socket: str, **options: Any) -> None:
        self.client = kvsidecar.Client(socket, strict=True, timeout=30, **options)

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        buffers = describe(cache)
        return lambda: self.client.put(keys, buffers())

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        buffers = describe(cache)
        return lambda: self.client.get_into(keys, buffers())

    def lookup(self, keys: list[bytes]) -> Call:
        return lambda: self.client.lookup(keys)

    def close(self) -> None:
        self.client.close()


def describe(cache: Cache) -> Callable[[], list[Any]]:
    """Turning block tables into addresses is part of the timed call."""
    if not cache.shape.is_paged:
        return list(cache.array[0]).copy
    import torch

    layers = torch.from_numpy(cache.array).unflatten(0, (-1, 2))
    kv = PagedKV([Layer([layer], block_dim=1) for layer in layers])
    return lambda: [kv.blocks(table) for table in cache.tables]


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    with Sidecar(size=POOL) as sidecar:
        with sidecar.start().client() as client:
            eventually(lambda: client.stats()["capacity_bytes"] == POOL, 120)
            for _ in range(POOL // (64 * MIB)):
                client.put(fresh_keys(64), [bytes(MIB)] * 64)
        connect = functools.partial(Client, sidecar.socket)
        yield {"kvsidecar": connect, ONE_THREAD: functools.partial(connect, copy_threads=1)}
