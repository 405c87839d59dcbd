"""The blocks that saves are reading. The scheduler holds them until every rank's save has ended."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from vllm.v1.core.block_pool import BlockPool

# vLLM holds or frees this many blocks in under half a millisecond.
_AT_ONCE = 2048


class HeldBlocks:
    """Saves are numbered in order, and each rank says below which number its saves have ended. So a receipt
    that is lost, or a save that is never started, holds its blocks only until the next receipt.
    """

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self.ranks = ranks
        self._by_save: dict[int, list[Any]] = {}
        self._kept: dict[Hashable, list[Any]] = {}
        self._ended_below = dict.fromkeys(range(ranks), 0)
        self._planned = 0
        # vLLM refuses to reset its cache while a block is held, and tells no connector before it tries.
        self._reset_pool = pool.reset_prefix_cache
        pool.reset_prefix_cache = self._reset_and_keep

    def hold(self, block_ids: Sequence[int]) -> int:
        """Returns the save's number."""
        self._by_save[self._planned] = self._touch(block_ids)
        self._planned += 1
        return self._planned - 1

    def keep(self, name: Hashable, block_ids: Sequence[int]) -> None:
        """Holds blocks that a save may need later, until `drop`."""
        self._kept[name] = self._touch(block_ids)

    def drop(self, name: Hashable) -> None:
        self._pool.free_blocks(reversed(self._kept.pop(name)))

    @property
    def planned(self) -> int:
        return self._planned

    @property
    def ended(self) -> int:
        """Each save whose number is below this has ended on every rank."""
        return min(self._ended_below.values())

    def release(self, ended_below: Mapping[int, int]) -> None:
        self._ended_below |= ended_below
        ended = self.ended
        # A chain's end comes first, as that is what vLLM evicts first.
        for number in sorted((number for number in self._by_save if number < ended), reverse=True):
            _in_turns(self._pool.free_blocks, self._by_save.pop(number)[::-1])

    def awaited_saves(self) -> int:
        """How many saves have ever been planned, or 0 if no receipt is due."""
        return self._planned if self._by_save else 0

    def will_free_some(self) -> bool:
        """Whether there is a block that only a save holds."""
        return any(block.ref_cnt == 1 for blocks in self._by_save.values() for block in blocks)

    def _touch(self, block_ids: Sequence[int]) -> list[Any]:
        blocks = [self._pool.blocks[block_id] for block_id in block_ids]
        _in_turns(self._pool.touch, blocks)
        return blocks

    def _reset_and_keep(self, *arguments: Any, **options: Any) -> Any:
        """The reset forgets what the blocks are, and leaves their bytes for the saves."""
        held = [block for blocks in [*self._by_save.values(), *self._kept.values()] for block in blocks]
        self._pool.free_blocks(held)
        try:
            return self._reset_pool(*arguments, **options)
        finally:
            self._pool.touch(held)


def _in_turns(work: Callable[[list[Any]], object], blocks: list[Any]) -> None:
    """The engine's other threads get the GIL before each part of a long list."""
    for start in range(0, len(blocks), _AT_ONCE):
        if len(blocks) > _AT_ONCE:
            time.sleep(0)
        work(blocks[start : start + _AT_ONCE])
