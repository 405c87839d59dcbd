"""What both connectors add to LMCache's: an identity for each request, and a check before each transfer.

The scheduler marks the loads and stores that it knows to be void. A worker also refuses them all if its
weights are no longer those that the scheduler has identified, and tells the scheduler so.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorWorkerMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvsidecar.engines._layer.guard import Guard
from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.lmcache import _release
from kvsidecar.engines.lmcache._requests import REFUSED, Requests
from kvsidecar.engines.lmcache._stand_in import StandIn
from kvsidecar.engines.vllm import _embeddings, _siblings
from kvsidecar.engines.vllm._checks import Checks
from kvsidecar.engines.vllm._model import LoadedModel, Report
from kvsidecar.engines.vllm._needs import NEEDS as VLLM_NEEDS
from kvsidecar.engines.vllm._release import RELEASE as VLLM_RELEASE


@dataclass
class Reports(KVConnectorWorkerMetadata):
    """What the workers have noticed, beside what LMCache's own workers send."""

    reports: list[Report]
    lmcaches: Any

    def aggregate(self, other: "Reports") -> "Reports":
        if self.lmcaches is None or other.lmcaches is None:
            return Reports(self.reports + other.reports, self.lmcaches or other.lmcaches)
        return Reports(self.reports + other.reports, self.lmcaches.aggregate(other.lmcaches))


class Identified(KVConnectorBase_V1):
    """It comes before LMCache's connector among a class's bases. The scheduler's half sets `_requests`."""

    _requests: Requests
    _model: LoadedModel

    def _prepare(self, config: VllmConfig) -> None:
        VLLM_RELEASE.check(VLLM_NEEDS)
        _embeddings.restore(config)
        self._has_siblings = _siblings.join(config)
        # A connector has no sidecar to count in, since LMCache's server may be on another machine.
        self._guard = Guard(lambda: None)
        self._steps = itertools.count()

    def shutdown(self) -> None:
        if hasattr(self, "_requests"):
            self._requests.close()
        super().shutdown()

    # The scheduler's calls.

    def on_new_request(self, request: Request) -> None:
        with self._guard:
            self._requests.engine.admit(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        stand_in = self._requests.show(request)
        if stand_in is None:
            return None, False
        tokens, is_async = super().get_num_new_matched_tokens(stand_in, num_computed_tokens)
        if tokens and not self._requests.may_load(request):
            self._forgo_hit(request)
            return 0, False
        return tokens, is_async

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        running = scheduler_output.scheduled_cached_reqs
        shown = StandIn(
            scheduler_output,
            scheduled_new_reqs=[self._show_new(one) for one in scheduler_output.scheduled_new_reqs],
            scheduled_cached_reqs=StandIn(running, resumed_req_ids=_release.resumed_requests(running)),
        )
        metadata = super().build_connector_meta(shown)
        for transfer in metadata.requests:
            configs = transfer.request_configs or {}
            if not self._requests.allows(self._request_id(transfer), configs):
                transfer.request_configs = configs | {REFUSED: True}
        metadata.kvsidecar_step = next(self._steps)
        return metadata

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if heard := connector_output.kv_connector_worker_meta:
            for report in heard.reports:
                self._requests.engine.hear(report)
            connector_output = copy.copy(connector_output)
            connector_output.kv_connector_worker_meta = heard.lmcaches
        super().update_connector_output(connector_output)

    def request_finished(self, request: Request, block_ids: list[int]) -> Any:
        self._requests.forget(request)
        return super().request_finished(request, block_ids)

    def _show_new(self, scheduled: Any) -> StandIn:
        request = self._requests.shown(scheduled.req_id)
        if request is None:
            return StandIn(scheduled, sampling_params=None)
        return StandIn(
            scheduled,
            sampling_params=request.sampling_params,
            mm_features=request.mm_features,
            prompt_token_ids=request.prompt_token_ids,
        )

    def _forgo_hit(self, request: Request) -> None:
        """LMCache has found a hit, of which vLLM is told nothing."""

    def _request_id(self, transfer: Any) -> str:
        raise NotImplementedError

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._model = LoadedModel.of_caller()
        self._checks: Checks[bool] = Checks(self._model, Settings().timeout)
        super().register_kv_caches(kv_caches)

    def build_connector_worker_meta(self) -> Reports | None:
        reports = []
        with self._guard:
            reports = list(filter(None, [self._model.report()]))
        lmcaches = super().build_connector_worker_meta()
        return Reports(reports, lmcaches) if reports or lmcaches is not None else None

    def _refused(self, transfers: Sequence[Any], are_stores: bool = False) -> list[Any]:
        """Those of a step's loads or stores that must not go ahead. It waits for the device."""
        if transfers:
            with self._guard:
                if self._passes_everywhere() if are_stores else self._model.has_passed(self._model.check()):
                    return [one for one in transfers if REFUSED in one.request_configs]
        return list(transfers)

    def _passes_everywhere(self) -> bool:
        step = self._get_connector_metadata().kvsidecar_step
        self._checks.hold(range(step, step + 1), True)
        return any(list(self._checks.release(may_wait=True)))
