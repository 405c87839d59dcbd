"""The blocks that saves are reading. The scheduler holds them until every rank's save has ended."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockPool


class HeldBlocks:
    """Saves are numbered in order, and each rank says below which number its saves have ended. So a receipt
    that is lost, or a save that is never started, holds its blocks only until the next receipt.
    """

    def __init__(self, pool: BlockPool, parts: int) -> None:
        self._pool = pool
        self._by_save: dict[int, list[Any]] = {}
        self._ended_below = dict.fromkeys(range(parts), 0)
        self._planned = 0
        # vLLM refuses to reset its cache while a block is held, and tells no connector before it tries.
        self._reset_pool = pool.reset_prefix_cache
        pool.reset_prefix_cache = self._reset_and_keep

    def hold(self, block_ids: Sequence[int]) -> int:
        """Returns the save's number."""
        blocks = [self._pool.blocks[block_id] for block_id in block_ids]
        self._pool.touch(blocks)
        self._by_save[self._planned] = blocks
        self._planned += 1
        return self._planned - 1

    def release(self, ended_below: Mapping[int, int]) -> None:
        self._ended_below |= ended_below
        ended = min(self._ended_below.values())
        # A chain's end comes first, as that is what vLLM evicts first.
        for number in sorted((number for number in self._by_save if number < ended), reverse=True):
            self._pool.free_blocks(reversed(self._by_save.pop(number)))

    def awaited_saves(self) -> int:
        """How many saves have ever been planned, or 0 if no receipt is due."""
        return self._planned if self._by_save else 0

    def will_free_some(self) -> bool:
        """Whether there is a block that only a save holds."""
        return any(block.ref_cnt == 1 for blocks in self._by_save.values() for block in blocks)

    def _reset_and_keep(self, *arguments: Any, **options: Any) -> Any:
        """The reset forgets what the blocks are, and leaves their bytes for the saves."""
        held = [block for blocks in self._by_save.values() for block in blocks]
        self._pool.free_blocks(held)
        try:
            return self._reset_pool(*arguments, **options)
        finally:
            self._pool.touch(held)
