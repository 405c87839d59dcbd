"""The scheduler's half: it looks requests up, and tells the workers what to load and save.

It never waits for the sidecar longer than `_PATIENCE`. A lookup that takes longer lets other requests by.
"""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvsidecar import _namespace, keys
from kvsidecar.engines.vllm import _identity
from kvsidecar.engines.vllm._messages import RankLayout, Step, Transfer
from kvsidecar.engines.vllm._settings import Paging, Settings

logger = logging.getLogger("kvsidecar")

_PATIENCE = 0.005
# A request that waits for blocks asks again well before its pin expires.
_REFRESH = 10.0
# A request that ends in another way may have blocks that were never filled.
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Chain:
    """A request's keys so far, of which the first `stored` need no saving."""

    root: bytes
    keys: list[bytes] = field(default_factory=list)
    stored: int = 0
    may_save: bool = True

    def extend(self, request: Request, tokens: int, chunk_tokens: int) -> None:
        for start in range(len(self.keys) * chunk_tokens, tokens - chunk_tokens + 1, chunk_tokens):
            parent = self.keys[-1] if self.keys else self.root
            self.keys.append(_identity.chunk_key(parent, request, start, start + chunk_tokens))


@dataclass
class _Tracked:
    request: Request
    pin: str
    pinned: bool = False
    lookup: Future[_Chain | None] | None = None
    asked_at: float = 0.0
    chain: _Chain | None = None
    local_tokens: int = 0
    load_failed: bool = False


class Scheduler:
    def __init__(self, config: VllmConfig, settings: Settings, paging: Paging) -> None:
        self._config, self._settings, self._paging = config, settings, paging
        self._client = _namespace.connect(
            config.model_config.model, settings.socket, timeout=settings.timeout, populate=False
        )
        self._namespace: _namespace.Namespace | None = None
        # One thread, so that an unpin never overtakes its lookup.
        self._thread = ThreadPoolExecutor(1, "kvsidecar-lookup")
        self._adapters = _identity.Adapters()
        self._requests: dict[str, _Tracked] = {}
        self._pins = map(str, count())
        self._step = Step()
        self._last_saves: list[Transfer] = []

    def learn_layouts(self, ranks: Mapping[tuple[int, int], RankLayout]) -> None:
        """vLLM calls this again on waking from sleep, which must not undo a reset."""
        if self._namespace is None:
            identity = _identity.engine_identity(self._config, self._settings, self._paging, ranks)
            self._namespace = _namespace.Namespace(self._client, identity)

    def match(self, request: Request, local_tokens: int) -> int | None:
        """How many tokens past `local_tokens` can be loaded, or None if that is not known yet."""
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            tracked = self._requests[request.request_id] = _Tracked(request, next(self._pins))
        tracked.local_tokens = local_tokens
        if tracked.load_failed:
            return 0
        if tracked.lookup is None or (
            tracked.lookup.done() and time.monotonic() > tracked.asked_at + _REFRESH
        ):
            tracked.lookup = self._thread.submit(self._look_up, request, request.num_tokens, tracked.pin)
            tracked.asked_at, tracked.pinned = time.monotonic(), True
            wait([tracked.lookup], _PATIENCE)
        if not tracked.lookup.done():
            return None
        tracked.chain = tracked.lookup.result()
        if tracked.chain is None or not self._config.kv_transfer_config.is_kv_consumer:
            return 0
        # The engine needs the last token's logits, so it must compute that one at least.
        most = (request.num_tokens - 1) // self._paging.alignment * self._paging.alignment
        return max(0, min(tracked.chain.stored * self._paging.chunk_tokens, most) - local_tokens)

    def allocated(self, request: Request, block_ids: tuple[list[int], ...], external_tokens: int) -> None:
        tracked = self._requests.get(request.request_id)
        start = tracked.local_tokens if tracked else 0
        for table, size in zip(block_ids, self._paging.block_tokens, strict=True):
            self._step.reused_blocks.update(table[start // size :])
        if tracked is None:
            return
        tracked.lookup, chain = None, tracked.chain
        if chain and start and request.lora_request and self._adapters.was_replaced(request.lora_request):
            chain.may_save = False
        if chain is None or not external_tokens:
            self._unpin(tracked)
            return
        size, end = self._paging.chunk_tokens, start + external_tokens
        chunks = range(start // size, -(-end // size))
        tables = [self._paging.tables(block_ids, chunk, start, end) for chunk in chunks]
        self._step.loads[request.request_id] = Transfer(chain.keys[chunks.start : chunks.stop], tables)

    def plan(self, output: SchedulerOutput) -> Step:
        step, self._step = self._step, Step()
        running = output.scheduled_cached_reqs
        for request_id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables and request_id not in running.resumed_req_ids:
                step.reused_blocks.update(*tables)

        # These blocks were freed with their request, and may have a new owner already.
        step.saves = [save for save in self._last_saves if step.reused_blocks.isdisjoint(save.block_ids())]
        self._last_saves = []
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._requests.get(request_id)
            if tracked and (
                tokens := self._unsaved(tracked, tracked.request.num_computed_tokens + scheduled)
            ):
                step.saves += self._save(
                    tracked, tokens, output.kv_connector_block_state.get_block_ids(request_id)
                )
        return step

    def loaded(self, output: KVConnectorOutput) -> None:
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
        if self._settings.fixed_weights or self._namespace is None:
            return
        self._namespace.reset()
        for tracked in self._requests.values():
            tracked.lookup = tracked.chain = None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._client.close()

    def _look_up(self, request: Request, tokens: int, pin: str) -> _Chain | None:
        """None if the request cannot be cached."""
        try:
            # A resumable request's tokens can be taken back.
            if request.resumable or (request.mm_features and not _identity.media_is_hashed(self._config)):
                return None
            root = self._namespace.root() if self._namespace else None
            adapter = request.lora_request and self._adapters.fingerprint(request.lora_request)
            if root is None or (request.lora_request and adapter is None):
                return None
            chain = _Chain(keys.derive(root, adapter, request.cache_salt))
            chain.extend(request, tokens, self._paging.chunk_tokens)
            chain.stored = self._client.lookup(chain.keys, pin=pin) if chain.keys else 0
            return chain
        except Exception:
            logger.exception("a lookup failed, so its request is computed in full")
            return None

    def _unsaved(self, tracked: _Tracked, computed: int) -> int:
        """The request's final tokens if they make a chunk to save, else 0. Draft tokens are not final."""
        chain, tokens = tracked.chain, min(computed, tracked.request.num_tokens)
        if chain is None or not chain.may_save or not self._config.kv_transfer_config.is_kv_producer:
            return 0
        return int(tokens) if tokens // self._paging.chunk_tokens > chain.stored else 0

    def _save(self, tracked: _Tracked, tokens: int, block_ids: tuple[list[int], ...]) -> list[Transfer]:
        chain, size = tracked.chain, self._paging.chunk_tokens
        assert chain is not None
        chain.extend(tracked.request, tokens, size)
        first, chain.stored = chain.stored, tokens // size
        tables = [self._paging.tables(block_ids, chunk, 0, tokens) for chunk in range(first, chain.stored)]
        save = Transfer(chain.keys[first : chain.stored], tables, chain.keys[first - 1] if first else None)
        # With a block gone from a sliding window the chain has a gap, and nothing after it could be hit.
        chain.may_save = -1 not in save.block_ids()
        return [save] if chain.may_save else []

    def _unpin(self, tracked: _Tracked) -> None:
        if tracked.pinned:
            tracked.pinned = False
            self._thread.submit(self._client.unpin, tracked.pin)
