"""Mooncake Store through its batched calls on registered memory, in its two ways to stay on one machine.

Embedded, the store's memory belongs to the engine's own process. With the shared-memory client it belongs
to a `mooncake_client`, which maps the engine's memory and does the copying.
"""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.peers import POOL, Call, Connect, Peer, wait_for
from bench.timing import require
from bench.workload import MIB, Bytes, Cache, engine_memory, fill
from rigs.harness import free_port, running
from rigs.stores.mooncake import program

EMBEDDED = "Mooncake, embedded"
SETTINGS = {"MC_STORE_MEMCPY": "1", "MC_STORE_CLIENT_METRIC": "0", "MC_LOG_LEVEL": "ERROR"}
SETTINGS |= {"GLOG_minloglevel": "2"}


class Mooncake(Peer):
    def __init__(self) -> None:
        self.store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        self.registered: dict[int, Bytes] = {}

    def allocate(self, nbytes: int) -> Bytes:
        return engine_memory(nbytes)

    def memory(self, nbytes: int) -> Bytes:
        if nbytes not in self.registered:
            memory = self.registered[nbytes] = self.allocate(nbytes)
            require(self.store.register_buffer(memory.ctypes.data, nbytes) == 0, "Mooncake refused a buffer")
        return self.registered[nbytes]

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        call = self._transfer("batch_put_from", keys, cache)
        return lambda: int(call().count(0))

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        call = self._transfer("batch_get_into", keys, cache)
        return lambda: int(call().count(cache.shape.chunk_bytes))

    def lookup(self, keys: list[bytes]) -> Call:
        names = [key.hex() for key in keys]
        return lambda: int(self.store.batch_is_exist(names).count(1))

    def forget(self, keys: list[bytes]) -> None:
        self.store.batch_remove([key.hex() for key in keys], True)

    def close(self) -> None:
        self.store.close()

    def _transfer(self, method: str, keys: list[bytes], cache: Cache) -> functools.partial[Any]:
        names, size = [key.hex() for key in keys], cache.shape.piece_bytes
        if cache.shape.is_paged:
            sizes = [[size] * len(chunk) for chunk in cache.addresses]
            return functools.partial(
                getattr(self.store, f"{method}_multi_buffers"), names, cache.addresses, sizes
            )
        addresses = [address for (address,) in cache.addresses]
        return functools.partial(getattr(self.store, method), names, addresses, [size] * len(keys))


class Embedded(Mooncake):
    def __init__(self, master: int) -> None:
        super().__init__()
        code = self.store.setup("127.0.0.1", "P2PHANDSHAKE", POOL, 16 * MIB, "tcp", "", f"127.0.0.1:{master}")
        require(code == 0, f"Mooncake did not start: {code}")


class SharedMemory(Mooncake):
    def __init__(self, holder: int) -> None:
        super().__init__()
        wait_for(holder)
        code = self.store.setup_dummy(2 * MIB, 2 * MIB, f"127.0.0.1:{holder}")
        require(code == 0, f"Mooncake's shared-memory client did not start: {code}")

    def allocate(self, nbytes: int) -> Bytes:
        address = self.store.alloc_from_mem_pool(nbytes)
        require(address, "Mooncake gave no shared memory")
        return fill(np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address)))


@contextlib.contextmanager
def master(directory: Path) -> Iterator[int]:
    port = free_port()
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", "--enable_metric_reporting=false"]
    flags += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
    with running([program("mooncake_master"), *flags], directory / "mooncake.log"):
        wait_for(port)
        yield port


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    # Its library reads some of these as it loads, here and in the processes that this one starts.
    os.environ.update(SETTINGS)
    # A master each, so that no chunk is placed in the other's memory and goes over TCP.
    with master(directory) as one, master(directory) as other:
        port = free_port()
        flags = ["--host=127.0.0.1", f"--port={port}", "--metadata_server=P2PHANDSHAKE"]
        flags += [f"--master_server_address=127.0.0.1:{other}", f"--global_segment_size={POOL >> 20}MB"]
        flags += [f"--threads={len(os.sched_getaffinity(0))}"]
        with running([program("mooncake_client"), *flags], directory / "mooncake.log"):
            yield {
                EMBEDDED: functools.partial(Embedded, one),
                "Mooncake, shared memory": functools.partial(SharedMemory, port),
            }
