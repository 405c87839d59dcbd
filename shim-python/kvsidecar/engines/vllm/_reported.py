"""The chunks that routers have been told of, and the events that tell them, in the form of vLLM's own.

Chunks that part after their first block share a block hash. So blocks are counted, and a router hears of each
once when it comes and once when it goes, and never before its parent.
"""

import pickle
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core import kv_cache_utils as hashing
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from kvsidecar.engines.vllm._paging import Paging

# Past this, new chunks go unreported until others leave the pool. It is about 300 MB of tables.
_MOST_BLOCKS = 1 << 20


class Reported:
    def __init__(self, paging: Paging, blocks: BlockPool) -> None:
        self._groups = paging.groups
        self._hash_tokens = blocks.hash_block_size
        self._lookahead = blocks.num_hash_lookahead_tokens
        self._chunk_tokens = paging.chunk_tokens
        self._most_chunks = _MOST_BLOCKS // sum(paging.chunk_tokens // size for size in paging.block_tokens)
        # Each chunk's block hashes in each KV cache group.
        self._chunks: dict[bytes, list[list[int | bytes]]] = {}
        # Each chunk's events, pickled, which takes an eighth of the memory.
        self._events: dict[bytes, bytes] = {}
        self._uses: list[Counter[int | bytes]] = [Counter() for _ in self._groups]

    def add(self, request: Request, keys: Sequence[bytes], first: int, end: int) -> list[KVCacheEvent]:
        """Reports `keys[first:end]`, where `keys` is the request's chain from its start."""
        if first and keys[first - 1] not in self._chunks:
            return []
        # With a draft model, a block has no hash until the tokens after it are known.
        end = min(end, len(request.block_hashes) * self._hash_tokens // self._chunk_tokens)
        chunks = [chunk for chunk in range(first, end) if keys[chunk] not in self._chunks]
        # Another writer's chunk that is longer than this engine's stands for several, and is not reported.
        if len({keys[chunk] for chunk in chunks}) < len(chunks):
            return []
        chunks = chunks[: self._most_chunks - len(self._chunks)]
        self._chunks.update((keys[chunk], []) for chunk in chunks)
        events = []
        whole: dict[int, list[BlockStored]] = {chunk: [] for chunk in chunks}
        for group, uses in enumerate(self._uses):
            if not self._groups[group].is_cacheable:
                for chunk in chunks:
                    self._chunks[keys[chunk]].append([])
                continue
            size = self._groups[group].block_tokens
            hashes = hashing.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
            per_chunk = self._chunk_tokens // size
            news = []
            for chunk in chunks:
                blocks = range(chunk * per_chunk, (chunk + 1) * per_chunk)
                names = [hashing.maybe_convert_block_hash(hashes[block]) for block in blocks]
                news += [block for block, name in zip(blocks, names, strict=True) if name not in uses]
                uses.update(names)
                self._chunks[keys[chunk]].append(names)
                whole[chunk].append(self._stored(request, group, hashes, blocks))
            events += [self._stored(request, group, hashes, run) for run in _runs(news)]
        self._events.update((keys[chunk], pickle.dumps(stored)) for chunk, stored in whole.items())
        return events

    def chunks(self) -> list[bytes]:
        """Each after its parent."""
        return list(self._chunks)

    def repeat(self, keys: Iterable[bytes]) -> list[KVCacheEvent]:
        """Reports these again. Each is withdrawn first, since some routers count a block's reports."""
        events = []
        for key in filter(self._events.__contains__, keys):
            for stored in pickle.loads(self._events[key]):
                events += [
                    BlockRemoved(stored.block_hashes[::-1], MEDIUM_CPU, group_idx=stored.group_idx),
                    stored,
                ]
        return events

    def remove(self, keys: Iterable[bytes]) -> list[KVCacheEvent]:
        gone: list[list[int | bytes]] = [[] for _ in self._groups]
        for key in keys:
            self._events.pop(key, None)
            for group, names in enumerate(self._chunks.pop(key, ())):
                uses = self._uses[group]
                for name in reversed(names):
                    uses[name] -= 1
                    if not uses[name]:
                        del uses[name]
                        gone[group].append(name)
        return _removed(gone)

    def clear(self) -> list[KVCacheEvent]:
        events = _removed([list(reversed(uses)) for uses in self._uses])
        self._chunks = {}
        self._events = {}
        self._uses = [Counter() for _ in self._groups]
        return events

    def _stored(self, request: Request, group: int, hashes: Sequence[bytes], blocks: range) -> BlockStored:
        adapter = request.lora_request
        tokens = request.all_token_ids
        size = self._groups[group].block_tokens
        name = hashing.maybe_convert_block_hash
        ends = [(block + 1) * size for block in blocks]
        return BlockStored(
            block_hashes=[name(hashes[block]) for block in blocks],
            parent_block_hash=name(hashes[blocks.start - 1]) if blocks.start else None,
            token_ids=tokens[blocks.start * size : blocks.stop * size],
            block_size=size,
            lora_id=adapter.adapter_id if adapter else None,
            medium=MEDIUM_CPU,
            lora_name=adapter.name if adapter else None,
            extra_keys=hashing.to_event_extra_keys(self._extra_keys(request, size, ends)),
            group_idx=group,
            kv_cache_spec_kind=self._groups[group].kind,
            kv_cache_spec_sliding_window=self._groups[group].window,
            session_id=request.session_id,
            lookahead_token_ids=[tokens[end : end + self._lookahead] for end in ends]
            if self._lookahead
            else None,
        )

    def _extra_keys(self, request: Request, size: int, ends: list[int]) -> list[Any]:
        """What went into each block's hash beside its tokens: an adapter, a salt, media."""
        return [
            hashing.generate_block_hash_extra_keys(request, end - size, end + self._lookahead, 0)[0]
            for end in ends
        ]


def _runs(numbers: list[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs


def _removed(groups: list[list[int | bytes]]) -> list[KVCacheEvent]:
    return [BlockRemoved(names, MEDIUM_CPU, group_idx=group) for group, names in enumerate(groups) if names]
