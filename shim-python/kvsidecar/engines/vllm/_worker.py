"""A worker's half: it copies between its rank's blocks and the pool. It submits transfers and polls them.

It submits on the engine's thread, so each transfer comes after the kernels that have been launched by then.
"""

import contextlib
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar import Transfer
from kvsidecar.client import Buffer
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.vllm._messages import Chunks, RankLayout, Receipts, Step
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.layout import Layer, PagedKV

# An idle engine polls for a load with empty steps. Waiting is quicker, but a new request waits as long.
_IDLE_WAIT = 0.01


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
        backends = sorted(backend.get_name() for backend in get_current_attn_backends(config))
        _check_supported(config, backends)
        shard, replica = divmod(get_tp_group().rank_in_group, paging.replicas)
        self.part: int = get_pp_group().rank_in_group * paging.parts_per_stage + shard
        self.saves_its_part: bool = replica == 0
        self._parts = paging.parts
        # In these cases vLLM writes to new blocks as a step begins, which must not undo a load.
        partial_hits = (cache.cache_hit_alignment_tokens or paging.alignment) < paging.alignment
        self._engine_writes_early = cache.needs_kv_cache_zeroing or partial_hits

        device = next(iter(tensors.values())).device
        cuda_device = device.index if device.type == "cuda" else None
        self.client = EngineClient(config.model_config.model, settings, cuda_device=cuda_device)
        can_copy = self.client.choose_copy_method(self._buffers(paging.sample(cache.num_blocks)))
        self.layout = RankLayout(self._kv.layout, backends, can_copy)
        self._loads: dict[str, tuple[Transfer, int]] = {}
        self._saves: dict[int, Transfer] = {}
        self._is_idle = False

    def begin_step(self, step: Step) -> None:
        self._is_idle = step.is_idle
        # vLLM would start them after the forward pass, and their requests would run a step later.
        if not self._engine_writes_early:
            self.start_loads(step)

    def start_loads(self, step: Step) -> None:
        for request_id, chunks in step.loads.items():
            if request_id not in self._loads:
                self._loads[request_id] = self._load(chunks), len(chunks.keys)

    def start_saves(self, step: Step) -> None:
        if self.saves_its_part:
            for number, chunks in step.saves.items():
                self._saves[number] = self._save(chunks)

    def poll_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are still running, and those whose loads have just worked."""
        if self._is_idle and self._loads:
            oldest, _ = next(iter(self._loads.values()))
            _wait(oldest, _IDLE_WAIT)
        succeeded = set()
        for request_id, (load, chunks) in list(self._loads.items()):
            if load.done():
                del self._loads[request_id]
                if self._count(load) == chunks:
                    succeeded.add(request_id)
        return set(self._loads), succeeded

    def abandon_loads(self) -> None:
        """Returns once no load writes to the engine's blocks."""
        for load, _ in self._loads.values():
            _wait(load)
        self._loads.clear()

    def receipts(self, awaited_saves: int) -> Receipts:
        saved: list[tuple[int, int]] = []
        for number, save in list(self._saves.items()):
            # In order, so that no chunk is reported before its parent.
            if not save.done():
                return Receipts({self.part: number}, saved)
            del self._saves[number]
            saved.append((number, self._count(save)))
        return Receipts({self.part: awaited_saves}, saved)

    def drain(self) -> None:
        """Returns once no save reads the engine's blocks."""
        for save in self._saves.values():
            _wait(save)

    def _buffers(self, tables: list[list[list[int]]]) -> list[Buffer]:
        return [self._kv.blocks(*chunk) for chunk in tables]

    def _load(self, chunks: Chunks) -> Transfer:
        return self.client.submit_get(chunks.keys, self._buffers(chunks.tables), part=self.part)

    def _save(self, chunks: Chunks) -> Transfer:
        buffers = self._buffers(chunks.tables)
        return self.client.submit_put(
            chunks.keys, buffers, parent=chunks.parent, part=self.part, parts=self._parts
        )

    def _count(self, ended: Transfer) -> int:
        with self.client.guard:
            return ended.wait()
        return 0


def _wait(transfer: Transfer, timeout: float | None = None) -> None:
    """The client's own timeouts bound it. What the transfer raises is dealt with where it is counted."""
    with contextlib.suppress(Exception):
        transfer.wait(timeout)


def _check_supported(config: VllmConfig, backends: list[str]) -> None:
    """What only a worker can see. vLLM turns its own prefix cache off for both."""
    if "CPU_MLA" in backends:
        raise ValueError("kvsidecar cannot serve the CPU_MLA backend, which supports no cached prefix")
    layers = config.compilation_config.static_forward_context.values()
    if any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers):
        raise ValueError(
            "kvsidecar cannot serve this model's non-causal attention layers: start it without the connector"
        )
