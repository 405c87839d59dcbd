"""LMCache's server with its pool in shared memory, through the classes that its vLLM connector uses.

It takes tokens and hashes them itself. So that it has no more to do than the others, a key is sent as eight
tokens, which is the server's chunk size here. The lookup that must come before a get is not timed.
"""

import contextlib
import dataclasses
import functools
import os
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.peers import POOL, Call, Connect, Peer, wait_for
from bench.workload import Cache, Shape
from rigs.harness import free_port, running

NAME = "LMCache's server"
KEY_TOKENS, BLOCK_TOKENS, HEAD_SIZE, TIMEOUT = 8, 16, 128, 60
SETTINGS = {"LMCACHE_LOG_LEVEL": "ERROR"}


class LMCache(Peer):
    def __init__(self, port: int) -> None:
        os.environ.update(SETTINGS)
        import zmq
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        wait_for(port)
        self.client = RequestClientFactory.create(f"tcp://127.0.0.1:{port}", context=zmq.Context.instance())
        self.workers: dict[Shape, Any] = {}
        self.model = ""
        self.unsettled: Any = None

    def put(self, keys: list[bytes], cache: Cache) -> Call:
        worker, instance = self._worker(cache)
        key, shm, chunks = self._key(keys, worker_id=0), worker.engine_driven_context, tensors(cache)
        if cache.shape.is_paged:
            return paged(worker.submit_store, key, cache)

        def put() -> int:
            slots, _ = shm.prepare_store(key, instance)
            for slot, chunk in zip(slots, chunks, strict=True):
                slot.view(-1).copy_(chunk)
            return len(slots) if shm.commit_store(key, instance, slots) else 0

        return put

    def get(self, keys: list[bytes], cache: Cache) -> Call:
        worker, instance = self._worker(cache)
        self.lookup(keys)()
        key = dataclasses.replace(self.unsettled, worker_id=0)
        # The get gives back the lookup's locks.
        self.unsettled = dataclasses.replace(key, end=0)
        shm, chunks = worker.engine_driven_context, tensors(cache)
        if cache.shape.is_paged:
            return paged(worker.submit_retrieve, key, cache)

        def get() -> int:
            slots = shm.prepare_retrieve(key, instance, len(chunks))
            for slot, chunk in zip(slots, chunks, strict=True):
                chunk.copy_(slot.view(-1))
            return len(slots) if shm.commit_retrieve(key, instance) else 0

        return get

    def lookup(self, keys: list[bytes]) -> Call:
        key = self.unsettled = self._key(keys, worker_id=None)

        def lookup() -> int:
            self.client.lookup(key, 1).result(TIMEOUT)
            return int(self.client.wait_prefetch_status(key.request_id, float(TIMEOUT)).result(TIMEOUT))

        return lookup

    def settle(self) -> None:
        self.client.free_lookup_locks(self.unsettled, 1).result(TIMEOUT)
        self.client.end_session(self.unsettled.request_id).result(TIMEOUT)

    def forget(self, keys: list[bytes]) -> None:
        self.client.clear(True).result(TIMEOUT)

    def close(self) -> None:
        self.client.close()

    def _worker(self, cache: Cache) -> Any:
        """A registered worker and its number. Each shape is a model of its own."""
        from lmcache.v1.multiprocess.transfer_context.worker_transfer import EngineDrivenTransferContext

        self.model = f"chunks-of-{cache.shape.chunk_bytes}"
        if cache.shape not in self.workers:
            instance = uuid.uuid4().int >> 96
            worker = EngineDrivenTransferContext(instance, self.client)
            worker.register(layers(cache), self.model, 1, cache.shape.blocks, TIMEOUT)
            self.workers[cache.shape] = worker, instance
        return self.workers[cache.shape]

    def _key(self, keys: list[bytes], worker_id: int | None) -> Any:
        from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey

        tokens = list(struct.unpack(f"{KEY_TOKENS * len(keys)}I", b"".join(keys)))
        request = uuid.uuid4().hex
        return IPCCacheServerKey.from_token_ids(self.model, 1, worker_id, tokens, 0, len(tokens), request)


def tensors(cache: Cache) -> Any:
    import torch

    return list(torch.from_numpy(cache.array[0]).view(torch.bfloat16))


def layers(cache: Cache) -> dict[str, Any]:
    """As vLLM has them on a CPU: K or V, block, head, token, value. Whole chunks are only registered so."""
    import torch

    shape, memory = cache.shape, torch.from_numpy(cache.array).view(torch.bfloat16)
    memory = memory.view(
        max(1, shape.planes // 2), 2, shape.chunks * shape.blocks, -1, BLOCK_TOKENS, HEAD_SIZE
    )
    return {f"layer{number}": layer for number, layer in enumerate(memory)}


def paged(submit: Any, key: Any, cache: Cache) -> Call:
    kv, ids = layers(cache), [[block for table in cache.tables for block in table]]
    return lambda: (
        cache.shape.chunks * bool(submit("", key, kv, ids, None, cache.shape.blocks).result(TIMEOUT))
    )


@contextlib.contextmanager
def serve(directory: Path) -> Iterator[dict[str, Connect]]:
    port, name = free_port(), f"kvsidecar-bench-{uuid.uuid4().hex}"
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {free_port()}"
    flags += f" --l1-size-gb {POOL >> 30} --no-l1-use-lazy --eviction-policy LRU --chunk-size {KEY_TOKENS}"
    flags += f" --supported-transfer-mode engine_driven --shm-name {name} --disable-observability"
    try:
        with running(["lmcache", "server", *flags.split()], directory / "lmcache.log", **SETTINGS):
            yield {NAME: functools.partial(LMCache, port)}
    finally:
        for segment in Path("/dev/shm").glob(f"*{name}"):
            segment.unlink()
