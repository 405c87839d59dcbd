"""A worker's half: it copies between its rank's blocks and the pool. It submits transfers and polls them.
It never waits for one, since other ranks wait for its steps.

It submits on the engine's thread, so each transfer comes after the kernels that have been launched by then.
Each step's transfers go with a check of the weights. A load counts only if that passes, and a save waits
until it has passed on the other ranks too. Steps that only decode share one check, since they are short.
"""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvsidecar import Transfer, _core, keys
from kvsidecar.client import Buffers
from kvsidecar.engines._layer import layouts, proofs
from kvsidecar.engines._layer.audit import Result
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.conversion import RankCache, Read
from kvsidecar.engines._layer.unseen import Unseen
from kvsidecar.engines._layer.watch import Check
from kvsidecar.engines.vllm import _layouts, _nodes, _replicas
from kvsidecar.engines.vllm._checks import Checks
from kvsidecar.engines.vllm._comparing import Comparer, Fresh
from kvsidecar.engines.vllm._formats import best_format
from kvsidecar.engines.vllm._messages import Audit, Chunks, RankLayout, Receipts, Step
from kvsidecar.engines.vllm._model import LoadedModel
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._settings import ConnectorSettings, name_of
from kvsidecar.layout import Layer, PagedKV

# As many as the scheduler has lookups under way.
_QUESTIONS = 32


class _Transfers:
    """Those of one load or save. The first is the chain's."""

    def __init__(self, client: EngineClient, check: Check | None = None) -> None:
        self._guard = client.guard
        self.check = check or Check([])
        self.transfers: list[Transfer] = []
        self.wanted = 0
        """The chunks that a load must fill, or those of the chain that this rank writes in a save."""

    def done(self) -> bool:
        return self.check.done() and all(transfer.done() for transfer in self.transfers)

    def wait(self) -> None:
        """The client's own timeouts bound it. What a transfer raises is dealt with where it is counted."""
        for transfer in self.transfers:
            with contextlib.suppress(Exception):
                transfer.wait()

    def counts(self) -> list[int]:
        return [self._count(transfer) for transfer in self.transfers]

    def _count(self, ended: Transfer) -> int:
        with self._guard:
            return ended.wait()
        return 0


@dataclass
class _Work:
    """A step's saves and audits."""

    saves: dict[int, list[Chunks]]
    audits: dict[int, Callable[[], Result]]
    copied: torch.cuda.Event | None


class Worker:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: ConnectorSettings,
        paging: Paging,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        cached = [(table, group) for table, group in enumerate(paging.groups) if group.is_cacheable]
        layers = [(table, name, spec) for table, group in cached for name, spec in group.specs.items()]
        # A kernel may see each of the scheduler's blocks as several smaller ones.
        paged = [tensors[name].unflatten(0, (cache.num_blocks, -1)) for _, name, _ in layers]
        self._kv = PagedKV([Layer([one], table=layer[0]) for one, layer in zip(paged, layers, strict=True)])
        backends = sorted(backend.get_name() for backend in get_current_attn_backends(config))
        _check_supported(config, backends)
        width = config.parallel_config.tensor_parallel_size
        self.rank: int = get_pp_group().rank_in_group * width + get_tp_group().rank_in_group
        self._ranks = paging.ranks
        self._node = _nodes.Node(0, tuple(range(paging.ranks)))

        self._device = next(iter(tensors.values())).device
        self.model = LoadedModel.of_caller()
        self.client = EngineClient(config.model_config.model, settings)
        if self._device.type == "cuda":
            self.client.register(self._device.index, self.model.promised_bytes())
        sample = [self._kv.blocks(*tables) for tables in paging.sample(cache.num_blocks)]
        can_copy = self.client.choose_copy_method([blocks for blocks in sample if blocks.nbytes])
        self._comparer = Comparer(
            config, self.client, [(name, spec, tensors[name]) for _, name, spec in layers]
        )
        self._audit_lane = self.client.lane("audit")
        replicas = [_replicas.of_group(config, group) if group.is_cacheable else 1 for group in paging.groups]
        layout = [self._kv.layout, _states(paging)] if paging.has_states else self._kv.layout
        self._checks: Checks[_Work] = Checks(self.model, settings.timeout)
        self.model.before_taking = partial(self._checks.tell, may_wait=True)
        self._dtype: torch.dtype = config.model_config.dtype
        self._cache = RankCache([], self.rank)
        kinds: tuple[layouts.Kind, ...] | str = "its setting share is exact"
        if settings.share != "exact":
            kinds = self._describe(config, paging, tensors, replicas, settings.copy_method)
        self.model.layouts[name_of(config)] = RankLayout(
            layout=layout,
            backends=backends,
            replicas=replicas,
            can_copy=can_copy,
            can_audit=self._comparer.can_compare,
            sidecar=_nodes.sidecar_of(settings),
            kinds=kinds,
        )
        self._question_lane = self.client.lane("question", _QUESTIONS)
        self._answers: dict[int, Future[Any]] = {}
        self._loads: dict[str, _Transfers] = {}
        self._saves: dict[int, _Transfers | Future[Result]] = {}
        self._is_idle = False

    def begin_step(self, step: Step) -> None:
        self._is_idle = step.is_idle
        self._start_checked()

    def start_loads(self, step: Step) -> None:
        self._learn_node(step)
        if not step.loads:
            return
        check = self.model.check()
        for request_id, gets in step.loads.items():
            load = self._loads[request_id] = _Transfers(self.client, check)
            # A load that raises halfway must not pass for a whole one.
            load.wanted = -1
            counts = [self._start_load(one, load.transfers) for one in gets]
            load.wanted = sum(counts)

    def start_saves(self, step: Step) -> None:
        self._learn_node(step)
        if not step.saves and not step.audits:
            return
        # An audit's blocks are not held, so they are copied now.
        audits = {number: self._copy(audit) for number, audit in step.audits.items()}
        is_on_cuda = audits and self._device.type == "cuda"
        copied = torch.cuda.current_stream(self._device).record_event() if is_on_cuda else None
        numbers = [*step.saves, *audits]
        self._checks.hold(range(min(numbers), max(numbers) + 1), _Work(step.saves, audits, copied))
        if step.has_prompts:
            self._checks.start()
        self._start_checked()

    def start_answers(self, step: Step) -> None:
        self._learn_node(step)
        for number, question in step.questions.items():
            if self.rank in question.ranks:
                call = partial(question.call, self.client, self._node)
                self._answers[number] = self._question_lane.submit(call, failed=None)

    def take_answers(self) -> list[tuple[int, int, Any]]:
        ready = [number for number, answer in self._answers.items() if answer.done()]
        return [(number, self.rank, self._answers.pop(number).result()) for number in ready]

    def poll_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are still running, and those whose loads have just worked."""
        succeeded = set()
        for request_id, load in list(self._loads.items()):
            if load.done():
                del self._loads[request_id]
                if self.model.has_passed(load.check) and sum(load.counts()) == load.wanted:
                    succeeded.add(request_id)
        return set(self._loads), succeeded

    def abandon_loads(self) -> None:
        """Returns once no load writes to the engine's blocks."""
        for load in self._loads.values():
            load.wait()
        self._loads.clear()

    def receipts(self, awaited_saves: int) -> Receipts:
        self._start_checked()
        held = self._checks.first_held()
        receipts = Receipts({self.rank: awaited_saves if held is None else held})
        for number, save in list(self._saves.items()):
            # In order, so that no chunk is reported before its parent.
            if not save.done():
                receipts.ended_below[self.rank] = number
                break
            del self._saves[number]
            if isinstance(save, _Transfers):
                of_chain, *_ = [*save.counts(), 0]
                receipts.saved.append((number, of_chain if save.wanted else None))
            elif save.result().was_compared:
                receipts.audited.append((number, save.result().mismatch))
        return receipts

    def drain(self) -> None:
        """Returns once no save reads the engine's blocks."""
        self._start_checked(may_wait=True)
        for save in self._saves.values():
            if isinstance(save, _Transfers):
                save.wait()

    def _describe(
        self,
        config: VllmConfig,
        paging: Paging,
        tensors: Mapping[str, torch.Tensor],
        replicas: list[int],
        method: str | None,
    ) -> tuple[layouts.Kind, ...] | str:
        try:
            layers = _layouts.of_cache(config, paging, tensors, replicas)
            self._cache = RankCache([one for layer in layers for one in layer], self.rank)
            if not self.client.calibrate(self._cache.sample(), method=method):
                raise Unseen("its device cannot make strided copies")
            return _layouts.of_chunks(best_format(paging, replicas, 0), self._kv, layers)
        except Exception as error:
            return str(error) if isinstance(error, Unseen) else f"its cache cannot be described: {error!r}"

    def _buffers(self, chunks: Chunks) -> Buffers:
        """A rank with none of a chunk's layers has a byte in their place, so that the chunk can be whole."""
        buffers = self._kv.chunks(_core.Tables(len(chunks.keys), chunks.tables))
        return buffers if buffers.chunk_bytes else [bytearray(1) for _ in chunks.keys]

    def _learn_node(self, step: Step) -> None:
        self._node = next((node for node in step.nodes if self.rank in node.ranks), self._node)

    def _start_checked(self, may_wait: bool = False) -> None:
        if self._is_idle or self.model.is_due():
            self._checks.start()
        for work in self._checks.release(may_wait):
            self._start(work)

    def _start(self, step: _Work) -> None:
        for number in sorted([*step.saves, *step.audits]):
            if number in step.audits:
                compare = partial(_after, step.copied, step.audits[number])
                self._saves[number] = self._audit_lane.submit(compare, failed=Result(False))
                continue
            save = self._saves[number] = _Transfers(self.client)
            grown, *_ = step.saves[number]
            save.wanted = len(grown.keys) if self._writes(grown) else 0
            for chunks in filter(self._writes, step.saves[number]):
                save.transfers.append(self._save(chunks))

    def _writes(self, chunks: Chunks) -> bool:
        return bool(chunks.keys) and self._node.writes(self.rank, chunks.replicas)

    def _part(self, chunks: Chunks) -> int:
        return self._node.part(self.rank, chunks.replicas)

    def _start_load(self, source: Chunks | Read, transfers: list[Transfer]) -> int:
        """Returns how many chunks it must fill."""
        if isinstance(source, Chunks):
            transfers.append(self._load(source))
            return len(source.keys)
        gets = self._cache.gets(source)
        for get in gets:
            transfers.append(self.client.submit_get(get.keys, get.buffers, part=get.part))
        return sum(len(get.keys) for get in gets)

    def _load(self, chunks: Chunks) -> Transfer:
        buffers = self._buffers(chunks)
        return self.client.submit_get(self._node.keys(chunks.keys), buffers, part=self._part(chunks))

    def _save(self, chunks: Chunks) -> Transfer:
        return self.client.submit_put(
            self._node.keys(chunks.keys),
            self._buffers(chunks),
            parent=chunks.parent and self._node.keys([chunks.parent])[0],
            anchors=chunks.anchors and self._node.keys(chunks.anchors),
            part=self._part(chunks),
            parts=self._node.parts(chunks.replicas),
            # Each node's sidecar would decline other chunks, and a hit needs them all.
            optional=chunks.optional and len(self._node.ranks) == self._ranks,
            tenant=chunks.tenant,
        )

    def _copy(self, audit: Audit) -> Callable[[], Result]:
        """Returns what compares the copy."""
        if audit.samples:
            samples = [proofs.Sample(self._cache, *sample) for sample in audit.samples]
            return partial(proofs.compare, self.client, self._cache, samples, self._dtype)
        fresh = [
            Fresh(key, self._part(chunks), self._kv._gather(*chunks.tables_of(at)))
            for chunks in audit.chunks
            for at, key in enumerate(self._node.keys(chunks.keys))
        ]
        return partial(self._comparer.compare, fresh)


def _after(event: torch.cuda.Event | None, work: Callable[[], Result]) -> Result:
    if event is not None:
        event.synchronize()
    return work()


def _states(paging: Paging) -> keys.Value:
    """What the bytes of the recurrent states are, which their tensors do not tell."""
    specs = [spec for group in paging.groups if group.is_state for spec in group.specs.values()]
    return [get_conv_state_layout(), [[spec.shapes, list(map(str, spec.dtypes))] for spec in specs]]


def _check_supported(config: VllmConfig, backends: list[str]) -> None:
    """What only a worker can see. vLLM turns its own prefix cache off for both."""
    if "CPU_MLA" in backends:
        raise ValueError("kvsidecar cannot serve the CPU_MLA backend, which supports no cached prefix")
    layers = config.compilation_config.static_forward_context.values()
    if any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers):
        raise ValueError(
            "kvsidecar cannot serve this model's non-causal attention layers: start it without the connector"
        )
