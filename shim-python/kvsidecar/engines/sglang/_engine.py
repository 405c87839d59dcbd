"""Ties the connectors to the scheduler in whose process they run.

SGLang gives a connector neither its model nor its requests, and does not say when the weights change. So
the scheduler is found among the connector's callers, and some of its methods are wrapped. SGLang's own hook
registry cannot do that: it passes silently over any method that another plug-in has hooked.
"""

import functools
import re
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

from kvsidecar import keys
from kvsidecar.engines._layer import hooks
from kvsidecar.engines._layer.guard import Guard
from kvsidecar.engines._layer.ranks import Ranks
from kvsidecar.engines.sglang import _identity
from kvsidecar.engines.sglang._requests import Requests
from kvsidecar.engines.sglang._updates import Updates
from kvsidecar.engines.sglang._weights import Weights

# The classes of the calls that write the weights or take their memory away. Every rank gets each of them.
_WRITING = re.compile("UpdateWeights?From|WeightUpdate|MemoryOccupation|CheckWeights|Rpc")
# A trainer that writes the weights by itself makes one of these afterwards.
_FOLLOWING = re.compile("FlushCache|ContinueGeneration|UpdateWeightVersion")


class RunningEngine:
    """The connectors of one scheduler share it."""

    def __init__(self, scheduler: Any, guard: Guard, patience: float) -> None:
        self._scheduler = scheduler
        self._wrap = functools.partial(hooks.wrap, guard)
        runners = list(scheduler.tp_worker.weight_update_runners())
        if scheduler.draft_worker is not None:
            runners += scheduler.draft_worker.weight_update_runners()
        self.fields = _identity.of_models(runners, scheduler.processor)
        """What the identity takes from the models, beside their weights."""
        self.runner = scheduler.tp_worker.model_runner
        self.ranks = Ranks()
        self.requests = Requests(scheduler, _identity.option("page_size"))
        setup = keys.derive(b"", self.fields, _identity.of_variables()).hex()
        self.updates = Updates(Weights(runners, _identity.all_options()), self.ranks, setup, patience)
        self.was_running = not scheduler.is_initializing
        """Whether the first connector was attached after the engine's start."""

        self._wrap(scheduler, "_add_request_to_queue", before=self._admit)
        self._wrap(scheduler, "_prefetch_kvcache", before=self._admit)
        self._wrap(scheduler, "run_batch", before=self._note_step)
        self._wrap(scheduler, "process_input_requests", after=self._follow)
        for name in ("load_lora_adapter", "load_lora_adapter_from_tensors"):
            self._wrap(scheduler.tp_worker, name, after=self.requests.take_adapters)
        if self.was_running:
            self._wrap_parts()
            # Nothing is known of the pages that SGLang has. It attaches a backend only while it is idle.
            self.updates.note_unknown_kv()
            scheduler.flush_cache()
            self._follow()
        else:
            self._wrap(scheduler, "init_request_dispatcher", after=self._wrap_parts)
            self.updates.follow()
        with guard:
            self.requests.take_adapters()

    @classmethod
    def of_caller(cls, guard: Guard, patience: float) -> "RunningEngine | None":
        """Call it while SGLang is making a connector. None if no scheduler is among the callers."""
        scheduler = hooks.find_caller(lambda owner: hasattr(type(owner), "process_input_requests"))
        if scheduler is None:
            return None
        if "_kvsidecar_engine" not in vars(scheduler):
            vars(scheduler)["_kvsidecar_engine"] = cls(scheduler, guard, patience)
        engine: RunningEngine = vars(scheduler)["_kvsidecar_engine"]
        return engine

    def _wrap_parts(self) -> None:
        """The scheduler makes these after its connector."""
        scheduler = self._scheduler
        self._wrap(scheduler, "_request_dispatcher", before=self._note_call)
        # Afterwards, because a flush is what stops the writes that are under way.
        self._wrap(scheduler.tree_cache, "reset", after=self.updates.note_flush)

    def _note_call(self, call: object) -> None:
        name = type(call).__name__
        if _WRITING.search(name):
            self.updates.suspend()
            self.updates.calls += 1
        # In a pipeline, the first stage sends the others flushes of its own, to ask whether they are idle.
        elif _FOLLOWING.search(name) and not getattr(call, "pp_probe", False):
            self.updates.calls += 1

    def _admit(self, request: Any, *arguments: Any, **more: Any) -> None:
        self.requests.admit(request, self.updates.calls)
        # While SGLang's caches are empty, a rewrite that is found now costs no hit.
        if self.updates.has_kv:
            self._follow()
        else:
            self._check()

    def _note_step(self, batch: Any, *arguments: Any, **more: Any) -> None:
        try:
            self._follow()
            # Each save has a check of its own, so one between decode steps can wait.
            if batch.forward_mode.is_extend() or self.updates.is_due():
                self._check()
        finally:
            self.updates.note_step()

    def _check(self) -> None:
        self._follow()
        self.updates.check()
        self._follow()

    def _follow(self) -> None:
        updater = self._scheduler.weight_updater
        if GPU_MEMORY_TYPE_WEIGHTS not in updater.offload_tags and updater._session is None:
            self.updates.follow()
