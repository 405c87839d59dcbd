"""Routes vLLM's calls to the scheduler's half or to a worker's."""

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

from kvsidecar.engines.vllm._messages import RankLayout, Receipts, Step
from kvsidecar.engines.vllm._scheduler import Scheduler
from kvsidecar.engines.vllm._settings import Paging, Settings
from kvsidecar.engines.vllm._worker import Worker


class KVSidecarConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads run between steps, so that a failed one can be recomputed; saves run beside the next step."""

    _cache_hit_source = CacheHitSource.HOST
    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # vLLM's default would end the user's request when a load fails. Its scheduler reads this next.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._settings = Settings.read(vllm_config)
        self._paging = Paging(vllm_config, kv_cache_config, self._settings)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(vllm_config, self._settings, self._paging)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in ("_scheduler", "_worker"):
            if hasattr(self, half):
                getattr(self, half).close()

    # The scheduler's calls.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], RankLayout]) -> None:
        self._scheduler.learn_layouts(metadata)

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._scheduler.learn_blocks(self._kv_cache_config, gpu_block_pool)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        self._scheduler.finished(request, block_ids)
        return False, None

    def take_events(self) -> list[KVCacheEvent]:
        reporter = self._scheduler.reporter
        return reporter.take() if reporter else []

    def has_pending_push_work(self) -> bool:
        """vLLM publishes events only in a step, and a save ends after its request's last one."""
        reporter = self._scheduler.reporter
        return reporter is not None and reporter.is_busy()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = Worker(
            self._vllm_config, self._kv_cache_config, self._settings, self._paging, kv_caches
        )

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def get_handshake_metadata(self) -> RankLayout:
        return self._worker.layout

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only after its load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        """All layers are saved together, after the forward pass."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results()

    def build_connector_worker_meta(self) -> Receipts | None:
        return self._worker.receipts()
