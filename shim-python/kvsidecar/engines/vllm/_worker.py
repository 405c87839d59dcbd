"""A worker's half: it copies between its rank's blocks and the pool, on threads of its own."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar import _namespace
from kvsidecar.client import Buffer
from kvsidecar.engines.vllm._messages import RankLayout, Receipts, Step, Transfer
from kvsidecar.engines.vllm._settings import Paging, Settings
from kvsidecar.layout import Layer, PagedKV

logger = logging.getLogger("kvsidecar")

# An idle engine polls for a load with empty steps. Waiting is quicker, but a new request waits as long.
_IDLE_WAIT = 0.01
# How long a step waits for saves that are queued behind others, before it drops them to have their blocks.
_BACKLOG_WAIT = 0.05


class Worker:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: Settings,
        paging: Paging,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        # A kernel may see each of the scheduler's blocks as several smaller ones.
        self._kv = PagedKV(
            [
                Layer([tensors[name].unflatten(0, (cache.num_blocks, -1))], table=table)
                for table, group in enumerate(cache.kv_cache_groups)
                for name in group.layer_names
            ]
        )
        self.layout = RankLayout(
            self._kv.layout, sorted(backend.get_name() for backend in get_current_attn_backends(config))
        )
        if "CPU_MLA" in self.layout.backends:
            # vLLM turns its own prefix cache off for this one: after a prefix it computes other tokens.
            raise ValueError("kvsidecar cannot serve the CPU_MLA backend, which supports no cached prefix")
        shard, replica = divmod(get_tp_group().rank_in_group, paging.replicas)
        self._part, self._parts = get_pp_group().rank_in_group * paging.parts_per_stage + shard, paging.parts
        self._saves_its_part = replica == 0
        # In these cases vLLM writes to reused blocks before it lets a connector wait for its saves.
        partial_hits = (cache.cache_hit_alignment_tokens or paging.alignment) < paging.alignment
        self._engine_writes_early = cache.needs_kv_cache_zeroing or partial_hits

        device = next(iter(tensors.values())).device
        self._cuda_device: int | None = device.index if device.type == "cuda" else None
        self._client = _namespace.connect(
            config.model_config.model,
            settings.socket,
            timeout=settings.timeout,
            cuda_device=self._cuda_device,
        )
        self._loader = ThreadPoolExecutor(2, "kvsidecar-load")
        self._saver = ThreadPoolExecutor(1, "kvsidecar-save")
        self._loads: dict[str, tuple[Future[int], int]] = {}
        self._saves: dict[Future[int], set[int]] = {}
        self._receipts: dict[int, Future[int]] = {}
        self._is_idle = False

    def begin_step(self, step: Step) -> None:
        self._yield_blocks(step.reused_blocks)
        self._is_idle = step.is_idle
        # vLLM would start them after the forward pass, and their requests would run a step later.
        if not self._engine_writes_early:
            self.start_loads(step)

    def start_loads(self, step: Step) -> None:
        for request_id, transfer in step.loads.items():
            if request_id not in self._loads:
                self._loads[request_id] = self._submit(self._loader, self._load, transfer), len(transfer.keys)

    def start_saves(self, step: Step) -> None:
        if self._saves_its_part:
            for transfer in step.saves:
                save = self._submit(self._saver, self._save, transfer)
                self._saves[save] = transfer.block_ids()
                if transfer.receipt is not None:
                    self._receipts[transfer.receipt] = save
        if self._engine_writes_early:
            self.drain()

    def results(self) -> KVConnectorTransferResults:
        if self._is_idle and self._loads:
            wait([load for load, _ in self._loads.values()], _IDLE_WAIT, FIRST_COMPLETED)
        done, failed = set(), set()
        for request_id, (load, chunks) in list(self._loads.items()):
            if load.done():
                del self._loads[request_id]
                done.add(request_id)
                if load.result() < chunks:
                    failed.add(request_id)
        return KVConnectorTransferResults(finished_recving=done, failed_recving=failed)

    def receipts(self) -> Receipts | None:
        saved = []
        for receipt, save in list(self._receipts.items()):
            # In order, so that no chunk is reported before its parent.
            if not save.done():
                break
            del self._receipts[receipt]
            saved.append((receipt, 0 if save.cancelled() else save.result()))
        return Receipts(saved) if saved else None

    def drain(self) -> None:
        wait([save for save in self._saves if not save.cancelled()])

    def close(self) -> None:
        self._loader.shutdown()
        self._saver.shutdown()
        self._client.close()

    def _yield_blocks(self, reused: set[int]) -> None:
        """Returns once no save reads these. Dropping a save is a last resort, as it cuts its chain."""
        self._saves = {save: blocks for save, blocks in self._saves.items() if not save.done()}
        if in_the_way := [save for save, blocks in self._saves.items() if not blocks.isdisjoint(reused)]:
            oldest = next(iter(self._saves))
            wait(in_the_way, _BACKLOG_WAIT)
            wait([save for save in in_the_way if save is oldest or not save.cancel()])

    def _submit(
        self, threads: ThreadPoolExecutor, copy: Callable[[Transfer], int], transfer: Transfer
    ) -> Future[int]:
        """The copy is ordered after the kernels that the calling thread has launched."""
        stream = None if self._cuda_device is None else torch.cuda.current_stream(self._cuda_device)

        def run() -> int:
            try:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                return copy(transfer)
            except Exception:
                logger.exception("a copy between the engine and the pool failed")
                return 0

        return threads.submit(run)

    def _buffers(self, transfer: Transfer) -> list[Buffer]:
        return [self._kv.blocks(*tables) for tables in transfer.tables]

    def _load(self, transfer: Transfer) -> int:
        return self._client.get_into(transfer.keys, self._buffers(transfer), part=self._part)

    def _save(self, transfer: Transfer) -> int:
        buffers = self._buffers(transfer)
        return self._client.put(
            transfer.keys, buffers, parent=transfer.parent, part=self._part, parts=self._parts
        )
