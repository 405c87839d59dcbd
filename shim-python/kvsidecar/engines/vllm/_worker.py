"""A worker's half: it copies between its rank's blocks and the pool, on threads of its own."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar import _namespace
from kvsidecar.client import Buffer
from kvsidecar.engines.vllm._messages import RankLayout, Step, Transfer
from kvsidecar.engines.vllm._settings import Paging, Settings
from kvsidecar.layout import Layer, PagedKV

logger = logging.getLogger("kvsidecar")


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
        self._saves_within_step = cache.needs_kv_cache_zeroing or partial_hits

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
        self._loads: dict[str, Future[bool]] = {}
        self._saves: dict[Future[bool], set[int]] = {}

    def yield_blocks(self, step: Step) -> None:
        """Returns once no save reads a block that this step reuses. One that has not begun is dropped."""
        self._saves = {save: blocks for save, blocks in self._saves.items() if not save.done()}
        in_the_way = [
            save for save, blocks in self._saves.items() if not blocks.isdisjoint(step.reused_blocks)
        ]
        wait([save for save in in_the_way if not save.cancel()])

    def start_loads(self, step: Step) -> None:
        for request_id, transfer in step.loads.items():
            self._loads[request_id] = self._submit(self._loader, self._load, transfer)

    def start_saves(self, step: Step) -> None:
        if self._saves_its_part:
            for transfer in step.saves:
                self._saves[self._submit(self._saver, self._save, transfer)] = transfer.block_ids()
        if self._saves_within_step:
            self.drain()

    def results(self) -> KVConnectorTransferResults:
        done = {request_id for request_id, load in self._loads.items() if load.done()}
        failed = {request_id for request_id in done if not self._loads.pop(request_id).result()}
        return KVConnectorTransferResults(finished_recving=done, failed_recving=failed)

    def drain(self) -> None:
        wait([save for save in self._saves if not save.cancelled()])

    def close(self) -> None:
        self._loader.shutdown()
        self._saver.shutdown()
        self._client.close()

    def _submit(
        self, threads: ThreadPoolExecutor, copy: Callable[[Transfer], int], transfer: Transfer
    ) -> Future[bool]:
        """The copy is ordered after the kernels that the calling thread has launched."""
        stream = None if self._cuda_device is None else torch.cuda.current_stream(self._cuda_device)

        def run() -> bool:
            try:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                return copy(transfer) == len(transfer.keys)
            except Exception:
                logger.exception("a copy between the engine and the pool failed")
                return False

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
