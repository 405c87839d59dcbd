"""Keeps apart in vLLM's own prefix cache what its block hashes do not tell apart.

A request's hashes are masked. Unlike a salt, a mask does not show in KV events, where a salt makes a router
forget the whole replica. And nothing that a request can send gives it another's mask.
"""

import secrets
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import Request, RequestStatus

from kvsidecar import keys


class _MaskedHasher:
    def __init__(self, plain: Callable[[Request], list[bytes]], block_tokens: int) -> None:
        self._plain = plain
        self._block_tokens = block_tokens
        self.masks: dict[str, int] = {}
        self.mask = 0

    def __call__(self, request: Request) -> list[bytes]:
        hashes = request.block_hashes
        if (len(hashes) + 1) * self._block_tokens > request.num_tokens:
            return []
        # vLLM goes on from the last hash.
        hashes[-1:] = _flip(hashes[-1:], self.mask)
        try:
            return _flip(self._plain(request), self.mask)
        finally:
            hashes[-1:] = _flip(hashes[-1:], self.mask)


class OwnCache:
    def __init__(self, scheduler: SchedulerInterface) -> None:
        self._scheduler: Any = scheduler

    def set_apart(self, request: Request, kind: str, name: str | None) -> bool:
        """From now on it shares blocks only with requests that have this name of that kind.

        Returns whether its hashes have changed.
        """
        hasher = request._block_hasher
        if hasher is None or (name is None and not isinstance(hasher, _MaskedHasher)):
            return False
        if not isinstance(hasher, _MaskedHasher):
            block_tokens = self._scheduler.kv_cache_manager.block_pool.hash_block_size
            hasher = request._block_hasher = _MaskedHasher(hasher, block_tokens)
        mask = 0 if name is None else int.from_bytes(keys.derive(b"", kind, name), "little")
        change = mask ^ hasher.masks.get(kind, 0)
        if change:
            hasher.masks[kind] = mask
            hasher.mask ^= change
            request.block_hashes[:] = _flip(request.block_hashes, change)
        return bool(change)

    def set_alone(self, request: Request) -> None:
        self.set_apart(request, "alone", secrets.token_hex(16))

    def forget_all(self) -> None:
        """No later request builds on KV that is there now, nor on what running requests add to it."""
        for request in self._scheduler.requests.values():
            if request.num_computed_tokens or request.status == RequestStatus.RUNNING:
                self.set_alone(request)
        pool = self._scheduler.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})


def _flip(hashes: list[bytes], mask: int) -> list[bytes]:
    if not hashes:
        return []
    size = len(hashes[0])
    mask %= 1 << 8 * size
    return [(int.from_bytes(one, "little") ^ mask).to_bytes(size, "little") for one in hashes]
