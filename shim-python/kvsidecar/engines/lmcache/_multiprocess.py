"""The connector for LMCache's server. A request's identity is its salt."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.request import Request

from kvsidecar.engines.lmcache import _groups, _marks, _needs, _release
from kvsidecar.engines.lmcache._identified import Identified
from kvsidecar.engines.lmcache._requests import Requests
from kvsidecar.engines.lmcache._settings import PREFIX, ConnectorSettings
from kvsidecar.engines.lmcache._stand_in import StandIn

LMCacheMPConnector: Any = _groups.import_connector(_release.MP_CONNECTOR)


class KVSidecarLMCacheMPConnector(Identified, LMCacheMPConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any) -> None:
        _release.RELEASE.check(_needs.MP_CONNECTOR_NEEDS)
        self._prepare(vllm_config)
        given = vllm_config.kv_transfer_config.kv_connector_extra_config
        settings = ConnectorSettings.read(given, prefix=PREFIX)
        model = vllm_config.model_config
        marked = StandIn(vllm_config, model_config=StandIn(model, model=model.model + _marks.MODEL_SUFFIX))
        super().__init__(marked, role, _groups.for_lmcache(kv_cache_config))
        if role == KVConnectorRole.SCHEDULER:
            self._requests = Requests(vllm_config, settings, self._guard, _mark, self._has_siblings)

    # The scheduler's calls.

    def on_new_request(self, request: Request) -> None:
        super().on_new_request(request)
        # The workers load an adapter only once its request is about to run.
        if not self._eager_prefetch or request.lora_request or self._requests.engine.is_doubted:
            return
        if stand_in := self._requests.show(request):
            LMCacheMPConnector.on_new_request(self, stand_in)

    def _request_id(self, transfer: Any) -> str:
        return str(transfer.request_id)

    # A worker's calls. What is refused ends as it does when LMCache's server is away.

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        adapter = self.worker_adapter
        for load in self._take_refused("RETRIEVE"):
            adapter.error_block_ids.update(load.op.flat_block_ids)
            adapter._failed_request_ids.add(load.request_id)
            adapter._dropped_retrieves.add(load.request_id)
        super().start_load_kv(forward_context, **kwargs)

    def wait_for_save(self) -> None:
        adapter = self.worker_adapter
        for store in self._take_refused("STORE"):
            if self.lazy_offload:
                adapter._completed_store_requests[store.request_id] = 1
                adapter._failed_store_requests.add(store.request_id)
        super().wait_for_save()

    def _take_refused(self, direction: str) -> list[Any]:
        metadata = self._get_connector_metadata()
        transfers = [one for one in metadata.requests if one.direction == direction]
        refused = self._refused(transfers, are_stores=direction == "STORE")
        dropped = set(map(id, refused))
        metadata.requests = [one for one in metadata.requests if id(one) not in dropped]
        return refused


def _mark(identity: bytes, tenant: str | None) -> tuple[str, dict[str, str]]:
    return _marks.salt(identity, tenant), {}
