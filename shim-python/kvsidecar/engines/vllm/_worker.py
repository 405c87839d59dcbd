"""A worker's half: it copies between its rank's blocks and the pool, on threads of its own."""

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar.client import Buffer
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.lane import Lane
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.vllm._messages import RankLayout, Receipts, Step, Transfer
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.layout import Layer, PagedKV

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
                for table, group in enumerate(paging.groups)
                for name in group.layers
            ]
        )
        self.layout = RankLayout(
            self._kv.layout, sorted(backend.get_name() for backend in get_current_attn_backends(config))
        )
        _check_supported(config, self.layout)
        shard, replica = divmod(get_tp_group().rank_in_group, paging.replicas)
        self._part = get_pp_group().rank_in_group * paging.parts_per_stage + shard
        self._parts = paging.parts
        self._saves_its_part = replica == 0
        # In these cases vLLM writes to reused blocks before it lets a connector wait for its saves.
        partial_hits = (cache.cache_hit_alignment_tokens or paging.alignment) < paging.alignment
        self._engine_writes_early = cache.needs_kv_cache_zeroing or partial_hits

        device = next(iter(tensors.values())).device
        self._cuda_device: int | None = device.index if device.type == "cuda" else None
        self.client = EngineClient(config.model_config.model, settings, cuda_device=self._cuda_device)
        self._loader = self.client.lane("load", 2)
        self._saver = self.client.lane("save")
        self._loads: dict[str, tuple[Future[int], int]] = {}
        self._saves: dict[Future[int], set[int]] = {}
        self._receipts: dict[int, Future[int]] = {}
        self._is_idle = False

    def begin_step(self, step: Step) -> None:
        self._yield_blocks(step)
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

    def poll_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are still running, and those whose loads have just worked."""
        if self._is_idle and self._loads:
            wait([load for load, _ in self._loads.values()], _IDLE_WAIT, FIRST_COMPLETED)
        succeeded = set()
        for request_id, (load, chunks) in list(self._loads.items()):
            if load.done():
                del self._loads[request_id]
                if load.result() == chunks:
                    succeeded.add(request_id)
        return set(self._loads), succeeded

    def abandon_loads(self) -> None:
        """Returns once no load writes to the engine's blocks."""
        self._loader.drain()
        self._loads.clear()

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
        """Returns once no save reads the engine's blocks."""
        self._saver.drain()

    def _yield_blocks(self, step: Step) -> None:
        """Returns once no save reads what the step reuses. A dropped save cuts its chain: a last resort."""
        self._saves = {save: blocks for save, blocks in self._saves.items() if not save.done()}
        in_the_way = [
            save
            for save, blocks in self._saves.items()
            if step.may_reuse_any_block or not blocks.isdisjoint(step.reused_blocks)
        ]
        if in_the_way:
            oldest = next(iter(self._saves))
            wait(in_the_way, _BACKLOG_WAIT)
            wait([save for save in in_the_way if save is oldest or not save.cancel()])

    def _submit(self, lane: Lane, copy: Callable[[Transfer], int], transfer: Transfer) -> Future[int]:
        """The copy is ordered after the kernels that the calling thread has launched."""
        stream = None if self._cuda_device is None else torch.cuda.current_stream(self._cuda_device)

        def run() -> int:
            if stream is not None:
                torch.cuda.set_stream(stream)
            return copy(transfer)

        return lane.submit(run, failed=0)

    def _buffers(self, transfer: Transfer) -> list[Buffer]:
        return [self._kv.blocks(*tables) for tables in transfer.tables]

    def _load(self, transfer: Transfer) -> int:
        return self.client.get_into(transfer.keys, self._buffers(transfer), part=self._part)

    def _save(self, transfer: Transfer) -> int:
        buffers = self._buffers(transfer)
        return self.client.put(
            transfer.keys, buffers, parent=transfer.parent, part=self._part, parts=self._parts
        )


def _check_supported(config: VllmConfig, layout: RankLayout) -> None:
    """What only a worker can see. vLLM turns its own prefix cache off for both."""
    if "CPU_MLA" in layout.backends:
        raise ValueError("kvsidecar cannot serve the CPU_MLA backend, which supports no cached prefix")
    layers = config.compilation_config.static_forward_context.values()
    if any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers):
        raise ValueError(
            "kvsidecar cannot serve this model's non-causal attention layers: start it without the connector"
        )
