"""The scheduler's half: it looks requests up, and tells the workers what to load and save.

A step waits 5 ms at most for the sidecar, and a lookup that takes longer lets other requests by. Only a reset
waits up to the timeout, so that it is on record when it returns.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.vllm import _identity
from kvsidecar.engines.vllm._events import Position, Reporter
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._lookups import Chain, Lookup, Lookups
from kvsidecar.engines.vllm._messages import Chunks, RankLayout, Step
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._settings import ConnectorSettings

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
    loading_tokens: int = 0
    waits_for: Request | None = None
    """Another request, which is loading the chunk that comes after `waited_at` tokens."""
    waited_at: int = -1


class Scheduler:
    held: HeldBlocks

    def __init__(self, config: VllmConfig, settings: ConnectorSettings, paging: Paging) -> None:
        self._config = config
        self._settings = settings
        self._paging = paging
        self._loads: bool = config.kv_transfer_config.is_kv_consumer
        self._saves: bool = config.kv_transfer_config.is_kv_producer
        self._shares_blocks: bool = config.cache_config.enable_prefix_caching
        self.client = EngineClient(config.model_config.model, settings, populate=False)
        self._lookups = Lookups(config, self.client, paging.chunk_tokens)
        self.reporter: Reporter | None = None
        self._requests: dict[str, _Tracked] = {}
        self._loading: list[tuple[Request, set[bytes]]] = []

    def learn_layouts(self, ranks: Mapping[tuple[int, int], RankLayout]) -> None:
        """vLLM calls this again on waking from sleep, which must not undo a reset."""
        # With no namespace, no request is cached.
        if self._lookups.namespace is None and all(rank.can_copy for rank in ranks.values()):
            identity = _identity.engine_identity(self._config, self._settings, self._paging, ranks)
            self._lookups.namespace = Namespace(self.client, identity)

    def learn_blocks(self, blocks: BlockPool) -> None:
        self.held = HeldBlocks(blocks, self._paging.parts)
        # A router must not send requests after chunks that this engine will never load.
        if blocks.enable_kv_cache_events and self._loads:
            self.reporter = Reporter(self.client, self._paging, blocks)

    def match(self, request: Request, local_tokens: int, may_load: bool) -> int | None:
        """How many tokens past `local_tokens` can be loaded, or None if that is not known yet."""
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            tracked = self._requests[request.request_id] = _Tracked(request)
        tracked.local_tokens = local_tokens
        if not may_load:
            return 0
        lookup = tracked.lookup
        if lookup is None or (lookup.answer.done() and time.monotonic() > lookup.asked_at + _REFRESH):
            self._look_up(tracked)
        if tracked.lookup is None or not tracked.lookup.answer.done():
            return None
        tracked.chain, hits = tracked.lookup.answer.result()
        # The engine needs the last token's logits, so it must compute that one at least.
        most = (request.num_tokens - 1) // self._paging.alignment * self._paging.alignment
        tokens = min(hits * self._paging.chunk_tokens, most) - local_tokens
        if tracked.chain is None or tokens <= 0 or not self._loads:
            return 0
        if self._waits_for_another(tracked, tracked.chain.keys[local_tokens // self._paging.chunk_tokens]):
            return None
        return int(tokens)

    def allocated(
        self, request: Request, block_ids: tuple[list[int], ...], external_tokens: int, step: Step
    ) -> None:
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            return
        start = tracked.local_tokens
        chain = tracked.chain
        adapter = request.lora_request
        if chain and start and adapter and self._lookups.adapters.was_replaced(adapter):
            chain.may_save = False
        if self.reporter and chain and tracked.lookup:
            self.reporter.hit(request, chain.keys, chain.stored, tracked.asked_after)
        # vLLM can put a load off until after a reset, which takes the chain away. The load then fails.
        if not external_tokens or chain is None:
            self._unpin(tracked)
            return
        size = self._paging.chunk_tokens
        end = start + external_tokens
        chunks = range(start // size, -(-end // size))
        keys = chain.keys[chunks.start : chunks.stop]
        tables = [self._paging.tables(block_ids, chunk, start, end) for chunk in chunks]
        step.loads[request.request_id] = Chunks(keys, tables)
        tracked.loading_tokens = external_tokens
        if self._shares_blocks:
            self._loading.append((request, set(keys)))

    def complete(self, step: Step, output: SchedulerOutput) -> None:
        """Adds the saves to a step that vLLM has finished scheduling."""
        self._lookups.next_step()
        self._loading = [load for load in self._loading if _awaits_load(load[0])]
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._requests.get(request_id)
            if tracked and (
                tokens := self._unsaved(tracked, tracked.request.num_computed_tokens + scheduled)
            ):
                self._save(tracked, tokens, output.kv_connector_block_state.get_block_ids(request_id), step)
        step.is_idle = not output.num_scheduled_tokens and not any(
            tracked.request.status == RequestStatus.RUNNING for tracked in self._requests.values()
        )

    def hear(self, output: KVConnectorOutput) -> set[str]:
        """Returns the requests whose loads have worked."""
        loaded = set()
        for request_id in output.finished_recving or ():
            if (tracked := self._requests.get(request_id)) is None:
                continue
            self._unpin(tracked)
            if request_id not in output.failed_recving:
                loaded.add(request_id)
                self.client.count_loaded(tracked.loading_tokens)
            elif tracked.chain:
                tracked.chain.stored = 0
        if self.reporter and output.kv_connector_worker_meta:
            self.reporter.saved(output.kv_connector_worker_meta)
        return loaded

    def finished(self, request: Request, block_ids: tuple[list[int], ...], step: Step) -> None:
        """With asynchronous scheduling, a request's last token was not known when its step was planned."""
        tracked = self._requests.get(request.request_id)
        if tracked is None or request.status not in _COMPLETED:
            return
        if tokens := self._unsaved(tracked, request.num_computed_tokens - request.num_in_flight_tokens):
            self._save(tracked, tokens, block_ids, step)

    def forget(self, request: Request) -> None:
        if tracked := self._requests.pop(request.request_id, None):
            self._unpin(tracked)

    def take_events(self) -> list[KVCacheEvent]:
        return self.reporter.take() if self.reporter else []

    def has_events_due(self) -> bool:
        """vLLM publishes events only in a step, and a save ends after its request's last one."""
        return self.reporter is not None and self.reporter.is_busy()

    def reset(self) -> None:
        if self._settings.fixed_weights or self._lookups.namespace is None:
            return
        self._lookups.namespace.reset()
        for tracked in self._requests.values():
            self._unpin(tracked)
            tracked.chain = None
        if self.reporter:
            self.reporter.reset()

    def _waits_for_another(self, tracked: _Tracked, next_key: bytes) -> bool:
        """Once another request has loaded a chunk, vLLM's own cache gives its blocks to all that want them.

        That fails for a sliding window, so a request that has gained nothing by one wait does not wait again.
        """
        if tracked.waited_at != tracked.local_tokens:
            loaders = (other for other, keys in self._loading if next_key in keys and _awaits_load(other))
            tracked.waits_for = next(loaders, None)
            tracked.waited_at = tracked.local_tokens if tracked.waits_for else -1
        return tracked.waits_for is not None and _awaits_load(tracked.waits_for)

    def _look_up(self, tracked: _Tracked) -> None:
        if lookup := self._lookups.start(tracked.request, tracked.chain):
            self._unpin(tracked)
            tracked.lookup = lookup
            tracked.asked_after = self.reporter.position if self.reporter else None

    def _unsaved(self, tracked: _Tracked, computed: int) -> int:
        """The request's final tokens if they make a chunk to save, else 0. Draft tokens are not final."""
        chain = tracked.chain
        tokens = min(computed, tracked.request.num_tokens)
        if chain is None or not chain.may_save or not self._saves:
            return 0
        return int(tokens) if tokens // self._paging.chunk_tokens > chain.stored else 0

    def _save(self, tracked: _Tracked, tokens: int, block_ids: tuple[list[int], ...], step: Step) -> None:
        chain = tracked.chain
        size = self._paging.chunk_tokens
        assert chain is not None
        chain.extend(tracked.request, tokens, size)
        first = chain.stored
        chain.stored = tokens // size
        tables = [self._paging.tables(block_ids, chunk, 0, tokens) for chunk in range(first, chain.stored)]
        save = Chunks(chain.keys[first : chain.stored], tables, chain.keys[first - 1] if first else None)
        blocks = save.block_ids()
        # With a block gone from a sliding window the chain has a gap, and nothing after it could be hit.
        chain.may_save = -1 not in blocks
        if not chain.may_save:
            return
        number = self.held.hold(blocks)
        step.saves[number] = save
        if self.reporter:
            self.reporter.saving(number, tracked.request, chain.keys, first, chain.stored)

    def _unpin(self, tracked: _Tracked) -> None:
        if tracked.lookup:
            self._lookups.end(tracked.lookup)
            tracked.lookup = None


def _awaits_load(request: Request) -> bool:
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
