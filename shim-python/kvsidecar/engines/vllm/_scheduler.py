"""The scheduler's half: it looks requests up, and tells the workers what to load and save.

A step waits 5 ms at most for the sidecar, and a lookup that takes longer lets other requests by. Only a reset
waits up to the timeout, so that it is on record when it returns.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvsidecar import _namespace
from kvsidecar.engines.vllm import _identity
from kvsidecar.engines.vllm._events import Position, Reporter
from kvsidecar.engines.vllm._lookups import Chain, Lookup, Lookups
from kvsidecar.engines.vllm._messages import RankLayout, Step, Transfer
from kvsidecar.engines.vllm._settings import Paging, Settings

# A request that waits for blocks asks again well before its pin expires.
_REFRESH = 10.0
# A request that ends in another way may have blocks that were never filled.
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Tracked:
    request: Request
    lookup: Lookup | None = None
    """Kept for as long as its hit must stay pinned."""
    asked_after: Position = None
    chain: Chain | None = None
    local_tokens: int = 0
    load_failed: bool = False


class _Save(NamedTuple):
    request: Request
    chain: Chain
    first: int
    transfer: Transfer


class Scheduler:
    def __init__(self, config: VllmConfig, settings: Settings, paging: Paging) -> None:
        self._config, self._settings, self._paging = config, settings, paging
        self._loads: bool = config.kv_transfer_config.is_kv_consumer
        self._saves: bool = config.kv_transfer_config.is_kv_producer
        self._client = _namespace.connect(
            config.model_config.model, settings.socket, timeout=settings.timeout, populate=False
        )
        self._lookups = Lookups(config, self._client, paging.chunk_tokens)
        self.reporter: Reporter | None = None
        self._requests: dict[str, _Tracked] = {}
        self._step = Step()
        self._last_saves: list[_Save] = []

    def learn_layouts(self, ranks: Mapping[tuple[int, int], RankLayout]) -> None:
        """vLLM calls this again on waking from sleep, which must not undo a reset."""
        if self._lookups.namespace is None:
            identity = _identity.engine_identity(self._config, self._settings, self._paging, ranks)
            self._lookups.namespace = _namespace.Namespace(self._client, identity)

    def learn_blocks(self, cache: KVCacheConfig, blocks: BlockPool) -> None:
        # A router must not send requests after chunks that this engine will never load.
        if blocks.enable_kv_cache_events and self._loads:
            self.reporter = Reporter(self._client, cache, self._paging, blocks)

    def match(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens past `local_tokens` can be loaded, or None if that is not known yet."""
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            tracked = self._requests[request.request_id] = _Tracked(request)
        tracked.local_tokens = local_tokens
        if tracked.load_failed:
            return 0
        lookup = tracked.lookup
        if lookup is None or (lookup.answer.done() and time.monotonic() > lookup.asked_at + _REFRESH):
            self._look_up(tracked)
        if tracked.lookup is None or not tracked.lookup.answer.done():
            return None
        tracked.chain, hits = tracked.lookup.answer.result()
        # The engine needs the last token's logits, so it must compute that one at least.
        most = (request.num_tokens - 1) // self._paging.alignment * self._paging.alignment
        return max(0, min(hits * self._paging.chunk_tokens, most) - local_tokens) if self._loads else 0

    def allocated(self, request: Request, block_ids: tuple[list[int], ...], external_tokens: int) -> None:
        tracked = self._requests.get(request.request_id)
        start = tracked.local_tokens if tracked else 0
        for table, size in zip(block_ids, self._paging.block_tokens, strict=True):
            self._step.reused_blocks.update(table[start // size :])
        if tracked is None:
            return
        chain, adapter = tracked.chain, request.lora_request
        if chain and start and adapter and self._lookups.adapters.was_replaced(adapter):
            chain.may_save = False
        if self.reporter and chain and tracked.lookup:
            self.reporter.hit(request, chain.keys, chain.stored, tracked.asked_after)
        if not external_tokens:
            self._unpin(tracked)
            return
        size, end = self._paging.chunk_tokens, start + external_tokens
        chunks = range(start // size, -(-end // size))
        tables = [self._paging.tables(block_ids, chunk, start, end) for chunk in chunks]
        # vLLM can put a load off until after a reset. Its request still waits for it, so it must fail.
        keys = chain.keys[chunks.start : chunks.stop] if chain else [bytes(32)] * len(chunks)
        self._step.loads[request.request_id] = Transfer(keys, tables)

    def plan(self, output: SchedulerOutput) -> Step:
        step, self._step = self._step, Step()
        running = output.scheduled_cached_reqs
        for request_id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables and request_id not in running.resumed_req_ids:
                step.reused_blocks.update(*tables)

        # These blocks were freed with their request, and may have a new owner already.
        saves = [
            last for last in self._last_saves if step.reused_blocks.isdisjoint(last.transfer.block_ids())
        ]
        self._last_saves = []
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._requests.get(request_id)
            if tracked and (
                tokens := self._unsaved(tracked, tracked.request.num_computed_tokens + scheduled)
            ):
                saves += self._save(
                    tracked, tokens, output.kv_connector_block_state.get_block_ids(request_id)
                )
        for request, chain, first, transfer in saves:
            step.saves.append(transfer)
            if self.reporter:
                transfer.receipt = self.reporter.saving(
                    request, chain.keys, first, first + len(transfer.keys)
                )

        step.is_idle = not output.num_scheduled_tokens and not any(
            tracked.request.status == RequestStatus.RUNNING for tracked in self._requests.values()
        )
        self._lookups.next_step()
        return step

    def hear(self, output: KVConnectorOutput) -> None:
        if self.reporter and output.kv_connector_worker_meta:
            self.reporter.saved(output.kv_connector_worker_meta)
        for request_id in output.finished_recving or ():
            if tracked := self._requests.get(request_id):
                self._unpin(tracked)
                if request_id in output.failed_recving:
                    tracked.load_failed = True
                    if tracked.chain:
                        tracked.chain.stored = 0

    def finished(self, request: Request, block_ids: tuple[list[int], ...]) -> None:
        if tracked := self._requests.pop(request.request_id, None):
            self._unpin(tracked)
            # With asynchronous scheduling, the last token was not known when its step was planned.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            if request.status in _COMPLETED and (tokens := self._unsaved(tracked, computed)):
                self._last_saves += self._save(tracked, tokens, block_ids)

    def reset(self) -> None:
        # The engine may be going to sleep, which discards the blocks that these would read.
        self._last_saves = []
        if self._settings.fixed_weights or self._lookups.namespace is None:
            return
        self._lookups.namespace.reset()
        for tracked in self._requests.values():
            self._unpin(tracked)
            tracked.chain = None
        if self.reporter:
            self.reporter.reset()

    def close(self) -> None:
        self._lookups.close()
        if self.reporter:
            self.reporter.close()
        self._client.close()

    def _look_up(self, tracked: _Tracked) -> None:
        if lookup := self._lookups.start(tracked.request, tracked.chain):
            self._unpin(tracked)
            tracked.lookup, tracked.asked_after = lookup, self.reporter.position if self.reporter else None

    def _unsaved(self, tracked: _Tracked, computed: int) -> int:
        """The request's final tokens if they make a chunk to save, else 0. Draft tokens are not final."""
        chain, tokens = tracked.chain, min(computed, tracked.request.num_tokens)
        if chain is None or not chain.may_save or not self._saves:
            return 0
        return int(tokens) if tokens // self._paging.chunk_tokens > chain.stored else 0

    def _save(self, tracked: _Tracked, tokens: int, block_ids: tuple[list[int], ...]) -> list[_Save]:
        chain, size = tracked.chain, self._paging.chunk_tokens
        assert chain is not None
        chain.extend(tracked.request, tokens, size)
        first, chain.stored = chain.stored, tokens // size
        tables = [self._paging.tables(block_ids, chunk, 0, tokens) for chunk in range(first, chain.stored)]
        save = Transfer(chain.keys[first : chain.stored], tables, chain.keys[first - 1] if first else None)
        # With a block gone from a sliding window the chain has a gap, and nothing after it could be hit.
        chain.may_save = -1 not in save.block_ids()
        return [_Save(tracked.request, chain, first, save)] if chain.may_save else []

    def _unpin(self, tracked: _Tracked) -> None:
        if tracked.lookup:
            self._lookups.end(tracked.lookup)
            tracked.lookup = None
