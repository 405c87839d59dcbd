"""The exact identity of a running vLLM, for every connector of ours in its scheduler's process.

vLLM tells no connector that its weights change. But a call reaches the workers only through the executor, so
any call there that is not known to be harmless has the weights read again before the next step, and so does a
reset. What is rewritten with no call at all, the workers' checks find: one when an idle engine gets a
request, and those that go with loads and saves.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import Request

from kvsidecar import keys
from kvsidecar.engines._layer import hooks, options
from kvsidecar.engines._layer.guard import Guard
from kvsidecar.engines._layer.requests import named_tenant
from kvsidecar.engines._layer.unseen import is_private, private
from kvsidecar.engines.vllm import _harmless, _model
from kvsidecar.engines.vllm._media import Media
from kvsidecar.engines.vllm._own_cache import OwnCache
from kvsidecar.engines.vllm._promises import has_remote_prefill
from kvsidecar.engines.vllm._release import RELEASE

_HARMLESS_CALLS = {
    *("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch", "probe_forward"),
    *("check_health", "get_kv_connector_handshake_metadata", "get_supported_tasks", "list_loras", "pin_lora"),
    *("profile", "reset_mm_cache", "shutdown"),
}


class RunningEngine:
    """Make it while vLLM is making its scheduler. Only the engine's thread may call it.

    `on_change` is called once KV from before can be neither loaded nor saved. `fields` are new by then.
    """

    def __init__(
        self,
        config: VllmConfig,
        guard: Guard,
        on_change: Callable[[], None],
        has_fixed_weights: bool,
        has_siblings: bool,
    ) -> None:
        scheduler = hooks.find_caller(lambda owner: isinstance(owner, SchedulerInterface))
        self._executor = hooks.find_caller(lambda owner: hasattr(owner, "model_executor")).model_executor
        self._scheduler = scheduler
        self._ask = self._executor.collective_rpc
        self._guard = guard
        self._on_change = on_change
        self._has_fixed_weights = has_fixed_weights
        self._has_siblings = has_siblings
        self.media = Media(config)
        self.own_cache = OwnCache(scheduler)
        self._adapters = _Adapters()
        self._was_idle = False
        self.is_doubted = False
        """While the engine sleeps this stays true, and nothing may be loaded or saved."""
        self.fields = of_config(config) | _merge(self._ask(_model.describe))
        """All that decides the KV of a request with no adapter."""
        self.fields["weights"], _ = self._take_weights()
        self._first_weights = self.fields["weights"]
        self._adapts_encoder = bool(config.lora_config and config.lora_config.enable_tower_connector_lora)
        hooks.wrap(guard, self._executor, "collective_rpc", before=self._note_call)
        hooks.wrap(guard, scheduler, "schedule", before=self._follow)
        hooks.wrap(guard, scheduler, "reset_prefix_cache", after=self._note_reset)

    def admit(self, request: Request) -> None:
        """Call it for each new request, before vLLM looks into its own cache."""
        self._was_idle |= not self._scheduler.running
        self._set_apart_by_weights(request)
        try:
            self.own_cache.set_apart(request, "tenant", named_tenant(request.kv_transfer_params))
        except ValueError:
            self.own_cache.set_alone(request)
        if self.is_siblings(request):
            self.own_cache.set_apart(request, "source", "a prefiller")

    def is_siblings(self, request: Request) -> bool:
        """Whether another connector brings its prompt from a prefiller, whose weights we cannot see."""
        if "_kvsidecar_is_siblings" not in vars(request):
            # That connector changes the request's parameters once it has begun.
            request._kvsidecar_is_siblings = self._has_siblings and has_remote_prefill(request)
        return bool(request._kvsidecar_is_siblings)

    def layouts(self, settings: str) -> list[Any]:
        """What each rank has kept for the connector with these settings."""
        return list(self._ask(_model.layout, args=(settings,)))

    def adapter(self, request: Request) -> tuple[str | None, bool]:
        """The checksum of a request's adapter, which the workers load if they must, or None if they cannot.

        With it comes whether the request's hit in vLLM's own cache is void, so that vLLM must ask again.
        """
        adapter: LoRARequest = request.lora_request
        checksum = None if adapter.load_inplace else self._adapters.held.get(adapter.lora_int_id)
        if checksum is None:
            ranks = self._ask(_model.load_adapter, args=(adapter,))
            if None in ranks:
                return None, False
            checksum = keys.derive(b"", ranks).hex()
            if self._adapters.learn(adapter, checksum):
                self._change()
            if self._adapts_encoder and self._adapters.mask(adapter, checksum):
                self.media.set_stale(True)
        return checksum, self.own_cache.set_apart(request, "adapter", self._adapters.mask(adapter, checksum))

    def holds(self, adapter: LoRARequest, checksum: str | None) -> bool:
        """Whether every worker still has that adapter, as far as their last steps have told."""
        return self._adapters.held.get(adapter.lora_int_id) == checksum

    def hear(self, report: _model.Report) -> None:
        self.is_doubted |= report.has_changed
        for number in report.unloaded_adapters:
            self._adapters.held.pop(number, None)

    def _note_call(self, method: object = None, *arguments: Any, **more: Any) -> None:
        if method in ("add_lora", "remove_lora"):
            self._adapters.held.clear()
        elif method == "reset_encoder_cache":
            self._follow()
            self.media.set_stale(False)
        elif method not in _HARMLESS_CALLS and not self._has_fixed_weights:
            self.is_doubted = True

    def _note_reset(self) -> None:
        """The time goes to the reset, and not to the next request."""
        self.is_doubted |= not self._has_fixed_weights
        self._follow()

    def _follow(self, *arguments: Any, **more: Any) -> None:
        if not (self.is_doubted or self._was_idle) or self._executor.is_sleeping:
            return
        self._was_idle = False
        if not self.is_doubted:
            with self._guard:
                if all(self._ask(_model.is_unchanged)):
                    return
        self.is_doubted = True
        weights, has_changed = self._take_weights()
        has_changed |= weights != self.fields["weights"]
        self.fields["weights"] = weights
        self._adapters.held.clear()
        if has_changed:
            self.media.set_stale(True)
            self._change()
        self.is_doubted = False

    def _change(self) -> None:
        self.own_cache.forget_all()
        for request in self._scheduler.requests.values():
            self._set_apart_by_weights(request)
        self._on_change()

    def _set_apart_by_weights(self, request: Request) -> None:
        """vLLM's own offloading goes by the same hashes, and would load what other weights computed."""
        weights = self.fields["weights"]
        self.own_cache.set_apart(request, "weights", None if weights == self._first_weights else str(weights))

    def _take_weights(self) -> tuple[str, bool]:
        with self._guard:
            ranks = self._ask(_model.take_weights)
            checksums = [checksum for checksum, _ in ranks]
            weights = next(filter(is_private, checksums), keys.derive(b"", checksums).hex())
            return weights, any(has_changed for _, has_changed in ranks)
        return private("its workers did not say what weights they have"), True


class _Adapters:
    """The checksums of the adapters that requests have had."""

    def __init__(self) -> None:
        self.held: dict[int, str] = {}
        """By their ids, those that every worker has."""
        self._latest: dict[int, str] = {}
        self._first: dict[tuple[str, str], str] = {}

    def learn(self, adapter: LoRARequest, checksum: str) -> bool:
        """Returns whether its id stood for other weights, with which requests may still be running."""
        was_other = self._latest.get(adapter.lora_int_id, checksum) != checksum
        self.held[adapter.lora_int_id] = self._latest[adapter.lora_int_id] = checksum
        return was_other

    def mask(self, adapter: LoRARequest, checksum: str) -> str | None:
        """vLLM's own cache knows an adapter by its name and path, which are enough for the first weights."""
        first = self._first.setdefault((adapter.lora_name, adapter.lora_path), checksum)
        return None if checksum == first else checksum


def of_config(config: VllmConfig) -> dict[str, keys.Value]:
    """The part of the identity that needs no worker."""
    model = config.model_config
    fields = options.of_config(config, _harmless.OPTIONS)
    processor = getattr(model, "hf_image_processor_config", None)
    fields |= options.of_values({"config": model.hf_config, "processor": processor or None})
    if options.depends_on_length(fields["config"]):
        fields["max_model_len"] = model.max_model_len
    return fields | {"engine": f"vLLM {RELEASE.installed}"}


def _merge(ranks: list[dict[str, keys.Value]]) -> dict[str, keys.Value]:
    """What all ranks have alike stands once."""
    merged: dict[str, keys.Value] = {}
    for name in {name for rank in ranks for name in rank}:
        values = [rank.get(name) for rank in ranks]
        merged[name] = values[0] if values.count(values[0]) == len(values) else values
    return merged
