"""Routes vLLM's calls to the scheduler's half or to a worker's, and keeps the engine right if a half raises.

Three things must hold whatever fails. A request that waits for a load hears how it ended, once nothing writes
to its blocks. A save's blocks are held for as long as it reads them, and no longer. Once the weights have
changed, nothing older is loaded or saved. The little state that those need is kept apart from the halves'
work.
"""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines.vllm import _embeddings, _siblings
from kvsidecar.engines.vllm._capabilities import Capabilities
from kvsidecar.engines.vllm._messages import Receipts, Step
from kvsidecar.engines.vllm._needs import NEEDS
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._release import GROUP_NEEDS, RELEASE
from kvsidecar.engines.vllm._scheduler import Scheduler
from kvsidecar.engines.vllm._settings import ConnectorSettings
from kvsidecar.engines.vllm._worker import Worker


class KVSidecarConnector(Capabilities, KVConnectorBase_V1, SupportsHMA):
    """Loads run between steps, so that a failed one can be recomputed; saves run beside later steps."""

    _client: EngineClient
    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        RELEASE.check(NEEDS | GROUP_NEEDS)
        super().__init__(vllm_config, role, kv_cache_config)
        _embeddings.restore(vllm_config)
        self._has_siblings = _siblings.join(vllm_config)
        self._settings = ConnectorSettings.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._paging = Paging(vllm_config, kv_cache_config, self._settings.chunk_tokens)

        # Requests whose last load is not known to have worked. They get no other.
        self._unloadable: set[str] = set()
        # A worker's: the requests that have yet to hear how their load ended.
        self._awaited: set[str] = set()
        self._awaited_saves = 0

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._finish_saves()
        # A worker that was refused has none.
        if hasattr(self, "_client"):
            with self._client.guard:
                if hasattr(self, "_scheduler"):
                    self._scheduler.close()
                self._client.close()

    # Calls at start-up, where an exception refuses the engine.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = Worker(
            self._vllm_config, self._kv_cache_config, self._settings, self._paging, kv_caches
        )
        self._client = self._worker.client

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        config, cache = self._vllm_config, self._kv_cache_config
        self._scheduler = Scheduler(
            config, cache, self._settings, self._paging, gpu_block_pool, self._has_siblings
        )
        self._client = self._scheduler.client
        self._client.announce("vLLM's connector", RELEASE)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: object) -> None:
        """It is a sibling's. The scheduler's half asks the workers itself."""

    # The scheduler's calls.

    def on_new_request(self, request: Request) -> None:
        with self._client.guard:
            self._scheduler.engine.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        may_load = request.request_id not in self._unloadable
        with self._client.guard:
            tokens = self._scheduler.match(request, num_computed_tokens, may_load)
            return tokens, bool(tokens)
        self._forget(request)
        return 0, False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        step = self._scheduler.next_step
        if num_external_tokens:
            step.awaited.add(request.request_id)
            self._unloadable.add(request.request_id)
        with self._client.guard:
            self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens, step)
            return
        self._forget(request)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        with self._client.guard:
            return self._scheduler.sources(request, num_external_tokens)
        return {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        step = self._scheduler.next_step
        self._scheduler.next_step = Step()
        step.nodes = self._scheduler.nodes
        with self._client.guard:
            step.questions = self._scheduler.relay.take()
        with self._client.guard:
            self._scheduler.runs.end_preempted(scheduler_output)
        with self._client.guard:
            if self._scheduler.engine.is_doubted:
                step.saves.clear()
            else:
                self._scheduler.complete(step, scheduler_output)
        with self._client.guard:
            step.awaited_saves = self._scheduler.held.awaited_saves()
        return step

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        with self._client.guard:
            if receipts := connector_output.kv_connector_worker_meta:
                for report in receipts.reports:
                    self._scheduler.engine.hear(report)
                self._scheduler.held.release(receipts.ended_below)
                self._scheduler.relay.hear(receipts.answers)
        with self._client.guard:
            self._unloadable -= self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        promise = None
        with self._client.guard:
            promise = self._scheduler.finished(request, block_ids, self._scheduler.next_step)
        self._forget(request)
        self._unloadable.discard(request.request_id)
        return False, promise

    def take_events(self) -> list[KVCacheEvent]:
        with self._client.guard:
            return self._scheduler.take_events()
        # Events that are never taken would keep an idle engine stepping.
        self._scheduler.saves.reporter = None
        return []

    def has_pending_block_frees(self) -> bool:
        """A request that is short of blocks then waits for a save to end, and none is preempted."""
        with self._client.guard:
            return self._scheduler.held.will_free_some()
        return False

    def has_pending_push_work(self) -> bool:
        """Receipts, answers and events come only with steps."""
        with self._client.guard:
            awaits_workers = self._scheduler.held.awaited_saves() > 0 or self._scheduler.relay.is_busy()
            return awaits_workers or self._scheduler.has_events_due()
        return False

    def reset_cache(self) -> bool:
        # The engine may be going to sleep, which discards the blocks that these would read.
        self._scheduler.next_step.saves.clear()
        with self._client.guard:
            self._scheduler.reset()
        return True

    def _forget(self, request: Request) -> None:
        with self._client.guard:
            self._scheduler.forget(request)

    # A worker's calls.

    def unregister_kv_caches(self) -> None:
        """The engine is going to sleep, and may capture its graphs anew when it wakes."""
        self._finish_saves()
        with self._client.guard:
            self._client.pause_registration()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        with self._client.guard:
            self._worker.begin_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """It comes after vLLM's own writes to new blocks, and before the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._awaited |= connector_metadata.awaited
        with self._client.guard:
            self._worker.start_loads(connector_metadata)
        with self._client.guard:
            self._worker.start_answers(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads have started by now. Here they would wait for the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only after its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """All layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        """It only starts them, since the scheduler holds their blocks."""
        step = self._get_connector_metadata()
        with self._client.guard:
            self._worker.start_saves(step)
        self._awaited_saves = step.awaited_saves

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        running, succeeded = self._poll_loads()
        ended = self._awaited - running
        self._awaited -= ended
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=ended - succeeded)

    def build_connector_worker_meta(self) -> Receipts | None:
        receipts = self._receipts() if self._awaited_saves else Receipts({})
        with self._client.guard:
            receipts.answers = self._worker.take_answers()
        with self._client.guard:
            receipts.reports = list(filter(None, [self._worker.model.report()]))
        return receipts if receipts.ended_below or receipts.answers or receipts.reports else None

    def _receipts(self) -> Receipts:
        with self._client.guard:
            return self._worker.receipts(self._awaited_saves)
        self._finish_saves()
        return Receipts({self._worker.rank: self._awaited_saves})

    def _poll_loads(self) -> tuple[set[str], set[str]]:
        with self._client.guard:
            return self._worker.poll_loads()
        with self._client.guard:
            self._worker.abandon_loads()
        return set(), set()

    def _finish_saves(self) -> None:
        with self._client.guard:
            self._worker.drain()
