"""The scheduler's half: it looks requests up, and tells the workers what to load and save.

A step waits about 5 ms at most for the sidecar, and a lookup that takes longer lets other requests by.
"""

import dataclasses
import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvsidecar import keys
from kvsidecar.engines._layer.audit import Audits
from kvsidecar.engines._layer.client import EngineClient
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines._layer.writers import Writers
from kvsidecar.engines.vllm import _hints, _nodes, _promises, _release, _writers
from kvsidecar.engines.vllm._accounts import Accounts, Progress
from kvsidecar.engines.vllm._audits import Auditor
from kvsidecar.engines.vllm._events import Position, Reporter
from kvsidecar.engines.vllm._formats import BlockIds, best_format
from kvsidecar.engines.vllm._held import HeldBlocks
from kvsidecar.engines.vllm._hits import Found
from kvsidecar.engines.vllm._identity import RunningEngine
from kvsidecar.engines.vllm._lookups import AT_ONCE, Asker, Lookup, Lookups
from kvsidecar.engines.vllm._messages import RankLayout, Step
from kvsidecar.engines.vllm._paging import Paging
from kvsidecar.engines.vllm._relay import Relay
from kvsidecar.engines.vllm._runs import Runs
from kvsidecar.engines.vllm._saves import Run, Saves
from kvsidecar.engines.vllm._settings import ConnectorSettings, name_of
from kvsidecar.engines.vllm._sidecars import Sidecars

logger = logging.getLogger("kvsidecar")


@dataclass
class _Tracked:
    request: Request
    progress: Progress
    lookup: Lookup | None = None
    """Kept for as long as its hit must stay pinned."""
    asked_after: Position = None
    found: Found | None = None
    adapter: str | None = None
    """The checksum that its keys have."""
    is_audited: bool | None = None
    """Whether its hit is computed and compared, once that is decided."""
    is_unanswered: bool = False
    """Whether vLLM was last told to wait for the lookup."""
    local_tokens: int = 0
    waits_for: Request | None = None
    """Another request, which is loading the chunk that comes after `waited_at` tokens."""
    waited_at: int = -1


class Scheduler:
    """Make it while vLLM is making its scheduler, once that has its blocks."""

    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        settings: ConnectorSettings,
        paging: Paging,
        blocks: BlockPool,
        has_siblings: bool,
    ) -> None:
        self._paging = paging
        self._loads: bool = config.kv_transfer_config.is_kv_consumer
        self._is_producer: bool = config.kv_transfer_config.is_kv_producer
        self._has_siblings = has_siblings
        self._shares_blocks: bool = config.cache_config.enable_prefix_caching
        client = self.client = EngineClient(config.model_config.model, settings, populate=False)
        client.served_name = config.model_config.served_model_name
        self._audits = Audits(client, settings.audit)
        self.engine = RunningEngine(
            config, client.guard, self._follow_change, settings.fixed_weights, has_siblings
        )
        ranks: list[RankLayout] = self.engine.layouts(name_of(config))
        replicas = [math.gcd(*group) for group in zip(*(rank.replicas for rank in ranks), strict=True)]
        format = best_format(paging, replicas, _release.lookahead(config))
        self._can_copy = all(rank.can_copy for rank in ranks)
        self._can_audit = _writers.can_compare(format, ranks)
        if settings.audit and not self._can_audit:
            logger.info("hits are not audited, since this model's KV cannot be compared with a recomputation")

        self.relay = Relay()
        # It closes before the sidecars' lane, which can then still end the pins of the last lookups.
        lane = client.lane("lookup", AT_ONCE)
        nodes = _nodes.by_sidecar([rank.sidecar for rank in ranks])
        sidecars = Sidecars(client, self.relay, nodes, _nodes.sidecar_of(settings))
        self.nodes = sidecars.nodes
        self._promises = _promises.Promises(client, settings.promise_timeout)
        self._lookups = Lookups(client, format, self.engine.media, self._promises, sidecars, lane)
        identity = keys.Identity(
            model="",
            revision=settings.weights_version,
            dtype=str(config.model_config.dtype),
            layout=[[rank.layout, rank.backends] for rank in ranks],
            chunk_tokens=paging.chunk_tokens,
            split=[paging.block_tokens, paging.shared_by, [node.ranks for node in self.nodes]],
            extra=self.engine.fields | {"share": settings.share},
        )
        self._namespace = Namespace(client, identity)
        self._writers: Writers | None
        self._writers, self.family = _writers.find(
            client, config, settings, self._namespace, format, ranks, sidecars
        )

        self.held = HeldBlocks(blocks, paging.ranks)
        self._auditor = Auditor(sidecars, self._audits, self.held, self.engine.own_cache)
        retention = cache.prefix_cache_retention_interval
        self.saves = Saves(paging, self.held, self._auditor, self._is_producer, retention)
        self.runs = Runs(self.saves, client.prefill)
        self._accounts = Accounts(client, self._lookups.loadable_tokens)
        # A router must not send requests after chunks that this engine will never load.
        if blocks.enable_kv_cache_events and self._loads and sidecars.own == self.nodes[0]:
            self.saves.reporter = Reporter(client, paging, blocks, settings.repeat_events)
        elif blocks.enable_kv_cache_events and self._loads:
            logger.warning(
                "KV events leave the pool out, since the scheduler and the first rank have different sidecars"
            )

        self.next_step = Step()
        self._requests: dict[str, _Tracked] = {}
        self._to_compute_whole: list[Request] = []
        self._hint_lane = client.lane("hints")
        self._loading: list[tuple[Request, set[bytes]]] = []

    @property
    def reporter(self) -> Reporter | None:
        return self.saves.reporter

    def close(self) -> None:
        self._promises.is_closed = True
        self.relay.close()

    def match(self, request: Request, local_tokens: int, may_load: bool) -> int | None:
        """How many tokens past `local_tokens` can be loaded, or None if that is not known yet."""
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            tracked = self._requests[request.request_id] = _Tracked(request, Progress.of(request))
        tracked.local_tokens = local_tokens
        tracked.is_unanswered = False
        progress = tracked.progress
        progress.begin_matching(local_tokens)
        if reason := self._why_unasked(request, may_load):
            progress.reason = reason
            return 0
        if request.lora_request and self._needs_adapter(tracked):
            adapter, must_ask_again = self.engine.adapter(request)
            if adapter != tracked.adapter:
                self._forget_hit(tracked)
                tracked.adapter = adapter
            if adapter is None:
                progress.reason = "not_cacheable"
                return 0
            if must_ask_again:
                return None
        loads = self._loads and bool(tracked.is_audited or not _release.refuses_loads(request))
        progress.reason = None if loads else "not_loadable"
        size = self._paging.chunk_tokens
        # An audit compares all of a hit. Otherwise only what can be loaded is asked for.
        held = 0 if tracked.is_audited else (local_tokens if loads else request.num_tokens) // size
        if tracked.lookup is None or tracked.lookup.is_outdated(held):
            self._look_up(tracked, held)
        if tracked.lookup is None or not tracked.lookup.answer.done() or tracked.lookup.held > held:
            tracked.is_unanswered = True
            return None
        found = tracked.found = tracked.lookup.answer.result()
        if found is None:
            progress.reason = "not_cacheable"
            return 0

        end = min(found.tokens, self._lookups.most_tokens(request.num_tokens)) if loads else 0
        has_hit = end > local_tokens
        if has_hit and self._waits_for_another(tracked, found.key_at(local_tokens)):
            return None
        # vLLM ends a step there, and so has a state to give.
        stop = found.match.leading * size if found.match.leading > found.match.chunks else 0
        if has_hit and self._is_audited(tracked, found):
            if found.held:
                return None
            # vLLM's own blocks may have been loaded from the chunks under test.
            if local_tokens:
                self._to_compute_whole.append(request)
                return None
            stop = found.match.chunks * size
            end = 0
            progress.reason = "audited"
        if found.chain.format.sides and stop > local_tokens:
            request.shared_prefix_boundary = stop
        return max(0, end - local_tokens)

    def allocated(self, request: Request, blocks: BlockIds, external_tokens: int, step: Step) -> None:
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            return
        start = tracked.local_tokens
        found = tracked.found
        self.runs.end(request.request_id)
        if not external_tokens:
            self._accounts.begin_computing(tracked.progress)
        # vLLM does not wait for a request that it computes whole, such as one for its prompt's logprobs.
        if tracked.is_unanswered:
            found = tracked.found = self._lookups.unasked(request, self._asker(tracked))
        # vLLM can put a load off until the weights have changed, which takes the chain away. It then fails.
        if found is None:
            self._unpin(tracked)
            return
        if self.reporter and tracked.lookup:
            # Held chunks count as stored even if only a tier has them.
            since = None if found.held else tracked.asked_after
            self.reporter.hit(request, found.chain.pool_keys(), found.chain.served, since)
        if not external_tokens:
            self._unpin(tracked)
            self.runs.begin(self._new_run(tracked, found))
            return
        tokens = range(start, start + external_tokens)
        step.loads[request.request_id] = found.load(blocks, tokens)
        tracked.progress.begin_load(found, tokens)
        if self._shares_blocks:
            self._loading.append((request, found.keys_of(tokens)))

    def complete(self, step: Step, output: SchedulerOutput) -> None:
        """Adds the saves and the audits to a step that vLLM has finished scheduling."""
        self._lookups.next_step()
        while self._to_compute_whole:
            _release.compute_whole(self._to_compute_whole.pop())
        self._loading = [load for load in self._loading if _awaits_load(load[0])]
        self.runs.plan(step, output)
        step.is_idle = not output.num_scheduled_tokens and not any(
            tracked.request.status == RequestStatus.RUNNING for tracked in self._requests.values()
        )

    def hear(self, output: KVConnectorOutput) -> set[str]:
        """Returns the requests whose loads have worked."""
        self.runs.time_prefills()
        self._accounts.close_answered()
        loaded = set()
        for request_id in output.finished_recving or ():
            if (tracked := self._requests.get(request_id)) is None:
                continue
            self._unpin(tracked)
            tracked.progress.end_load()
            if request_id not in output.failed_recving:
                loaded.add(request_id)
                self.client.count_loaded(tracked.progress.loaded_tokens)
            elif tracked.found:
                tracked.found.chain.forget_stored()
        if receipts := output.kv_connector_worker_meta:
            self._auditor.hear(receipts)
            if self.reporter:
                self.reporter.saved(receipts)
        return loaded

    def finished(self, request: Request, blocks: BlockIds, step: Step) -> dict[str, Any] | None:
        """Returns what the reply is to say: how much is kept, and what a decoder is to get."""
        if (run := self.runs.get(request.request_id)) is None:
            return None
        self.runs.time_prefill(request)
        self.saves.finish(run, blocks, step)
        self._hint(run)
        # vLLM lets only one connector answer.
        if self._has_siblings:
            return None
        found = self._requests[request.request_id].found
        reply: dict[str, Any] = dict(found.receipt or {}) if found else {}
        if _promises.is_wanted(request):
            tokens = run.stored_tokens if self.client.is_connected() else 0
            reply |= _promises.make(request, run.chain.root, tokens, run.chain.tenant)
        return reply or None

    def forget(self, request: Request) -> None:
        self.runs.end(request.request_id)
        if tracked := self._requests.pop(request.request_id, None):
            self._unpin(tracked)
        self._accounts.close(request)

    def sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        """Where the tokens of a load that has just been planned come from."""
        tracked = self._requests.get(request.request_id)
        return tracked.progress.sources(tokens) if tracked else {}

    def take_events(self) -> list[KVCacheEvent]:
        return self.reporter.take() if self.reporter else []

    def has_events_due(self) -> bool:
        """vLLM publishes events only in a step, and a save ends after its request's last one."""
        return self.reporter is not None and self.reporter.is_busy()

    def reset(self) -> None:
        if self.reporter:
            self.reporter.reset()

    def _follow_change(self) -> None:
        """A request that has begun saves nothing more, and one that waits is looked up again."""
        self.next_step.saves.clear()
        for request_id, tracked in self._requests.items():
            self._forget_hit(tracked)
            self.runs.end(request_id)
        self.reset()
        identity = self._namespace.identity
        if identity.extra["weights"] != self.engine.fields["weights"]:
            self._writers = None
            identity = dataclasses.replace(identity, extra={**identity.extra, **self.engine.fields})
            self._namespace = Namespace(self.client, identity)

    def _why_unasked(self, request: Request, may_load: bool) -> str | None:
        if not may_load:
            return "load_failed"
        if not self._can_copy or self.engine.is_doubted:
            return "not_cacheable"
        return "other_connector" if self.engine.is_siblings(request) else None

    def _needs_adapter(self, tracked: _Tracked) -> bool:
        """The workers load it for a request's first lookup, and again for a hit if they have let it go."""
        if tracked.adapter is None:
            return True
        lookup = tracked.lookup
        found = lookup.answer.result() if lookup and lookup.answer.done() else None
        return bool(found and found.tokens) and not self.engine.holds(
            tracked.request.lora_request, tracked.adapter
        )

    def _waits_for_another(self, tracked: _Tracked, next_key: bytes) -> bool:
        """Once another request has loaded a chunk, vLLM's own cache gives its blocks to all that want them.

        That fails for a sliding window, so a request that has gained nothing by one wait does not wait again.
        """
        if tracked.waited_at != tracked.local_tokens:
            loaders = (other for other, keys in self._loading if next_key in keys and _awaits_load(other))
            tracked.waits_for = next(loaders, None)
            tracked.waited_at = tracked.local_tokens if tracked.waits_for else -1
        return tracked.waits_for is not None and _awaits_load(tracked.waits_for)

    def _is_audited(self, tracked: _Tracked, found: Found) -> bool:
        """Then nothing is loaded. The hit of a writer that has not been proved always is, as its proof."""
        if found.unproved():
            tracked.is_audited = True
        # A decoder must not compute its whole prompt.
        elif not self._can_audit or found.promised_by:
            return False
        if tracked.is_audited is None:
            tracked.is_audited = self._audits.choose()
        return tracked.is_audited

    def _asker(self, tracked: _Tracked) -> Asker:
        return Asker(self._namespace, tracked.adapter, self._writers, self.family)

    def _look_up(self, tracked: _Tracked, held: int) -> None:
        earlier = tracked.lookup.answer.result() if tracked.lookup else tracked.found
        if lookup := self._lookups.start(
            tracked.request, self._asker(tracked), tracked.local_tokens, held, earlier
        ):
            self._unpin(tracked)
            tracked.lookup = lookup
            tracked.progress.lookups.append(lookup)
            tracked.asked_after = self.reporter.position if self.reporter else None

    def _new_run(self, tracked: _Tracked, found: Found) -> Run:
        request = tracked.request
        most_tokens = self._lookups.most_tokens(request.num_prompt_tokens)
        is_prefiller = self._is_producer and _promises.is_wanted(request)
        # A request is audited once, however often it is preempted.
        audited = found if tracked.is_audited and found.match.chunks and not found.held else None
        tracked.is_audited = False
        return Run(
            request=request,
            chain=found.chain,
            local_tokens=tracked.local_tokens,
            hit=found.chain.served,
            prompt_end=most_tokens // self._paging.chunk_tokens,
            audited=audited,
            passed=min(found.chain.stored, found.chain.served, found.match.chunks - bool(audited)),
            admitted_tokens=request.num_tokens,
            owed_tokens=most_tokens if is_prefiller and not self._has_siblings else 0,
        )

    def _hint(self, run: Run) -> None:
        """It names the prompt's last chunk, since those of the answer may not have been put yet."""
        if prompt := run.chain.pool_keys()[: run.prompt_end]:
            hint = partial(self.client.hint, prompt[-1], _hints.outlook(run.request), run.request.session_id)
            self._hint_lane.submit(hint, failed=None)

    def _forget_hit(self, tracked: _Tracked) -> None:
        self._unpin(tracked)
        tracked.found = None
        tracked.is_unanswered = False

    def _unpin(self, tracked: _Tracked) -> None:
        if tracked.lookup:
            self._lookups.end(tracked.lookup)
            tracked.lookup = None


def _awaits_load(request: Request) -> bool:
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
