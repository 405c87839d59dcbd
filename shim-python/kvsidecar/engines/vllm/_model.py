"""What one worker computes with. The scheduler's process asks for it through vLLM's executor."""

import contextlib
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest

from kvsidecar import keys
from kvsidecar.engines._layer import code, hooks, options
from kvsidecar.engines._layer.unseen import Unseen, private
from kvsidecar.engines._layer.watch import Check
from kvsidecar.engines.vllm import _harmless, _packing, _release
from kvsidecar.engines.vllm._adapters import Adapters
from kvsidecar.engines.vllm._weights import Weights, models_of

logger = logging.getLogger("kvsidecar")


@dataclass
class Report:
    """What a worker has noticed in its steps."""

    has_changed: bool
    unloaded_adapters: set[int]


class LoadedModel:
    """Once it has found a change, every check fails until the scheduler has taken the weights again."""

    def __init__(self, runner: Any) -> None:
        self._runner = weakref.proxy(runner)
        self._weights = Weights(runner.vllm_config, self._runner)
        self._adapters = Adapters(self._runner)
        self._has_changed = False
        self.before_taking: Callable[[], None] = lambda: None
        """Ends the checks that a connector has put off, which would else be of the new weights."""
        self.layouts: dict[str, Any] = {}
        """What each connector's worker has for its scheduler, by the connector's settings."""

    @classmethod
    def of(cls, owner: Any) -> "LoadedModel":
        """The one of a worker, or of its model runner."""
        runner = getattr(owner, "model_runner", owner)
        if "_kvsidecar_model" not in vars(runner):
            runner._kvsidecar_model = cls(runner)
        model: LoadedModel = runner._kvsidecar_model
        return model

    @classmethod
    def of_caller(cls) -> "LoadedModel":
        """Call it while vLLM is registering its KV cache with a connector."""
        return cls.of(hooks.find_caller(lambda owner: hasattr(type(owner), "get_model")))

    def promised_bytes(self) -> int:
        return _release.promised_bytes(self._runner)

    def is_due(self) -> bool:
        """Whether there is time for a check that could wait."""
        return self._weights.is_due()

    def check(self) -> Check:
        """Start one with each step's loads, and after its forward pass with its saves."""
        self._has_changed |= not self._adapters.follow()
        return Check([], has_moved=True) if self._has_changed else self._weights.check()

    def has_passed(self, check: Check) -> bool:
        """If not, a load is of no use and nothing may be saved. It waits unless the check is done."""
        passed = check.passed()
        self._has_changed |= not passed
        return passed

    def report(self) -> Report | None:
        """Call it after each step, and give what it returns to the scheduler's `RunningEngine.hear`."""
        self._has_changed |= not self._adapters.follow()
        unloaded = self._adapters.take_unloaded()
        return Report(self._has_changed, unloaded) if self._has_changed or unloaded else None

    def describe(self) -> dict[str, keys.Value]:
        config = self._runner.vllm_config
        modules = [one for model in models_of(self._runner).values() for one in model.modules()]
        methods = [one.quant_method for one in modules if getattr(one, "quant_method", None)]
        return {
            "code": code.of_objects([*modules, *methods, config.model_config.hf_config]),
            "added code": code.of_additions([*modules, *methods, config.model_config.hf_config]),
            "packing": _packing.of_engine(config, self._runner.device),
            **options.of_variables(("VLLM_",), _harmless.VARIABLES),
        }

    def take_weights(self) -> tuple[str, bool]:
        self.before_taking()
        has_changed = self._has_changed
        self._has_changed = False
        return self._weights.take(), has_changed

    def load_adapter(self, request: LoRARequest) -> str:
        return self._adapters.load(request)


# The scheduler's calls. None raises, since vLLM's executor would then leave other ranks' answers unread.


def describe(worker: Any) -> dict[str, keys.Value]:
    try:
        return LoadedModel.of(worker).describe()
    except Exception as error:
        return {"code": private(_reason(error))}


def layout(worker: Any, settings: str) -> Any:
    return LoadedModel.of(worker).layouts.get(settings)


def take_weights(worker: Any) -> tuple[str, bool]:
    """Their checksum, and whether a check has failed since the last one."""
    try:
        return LoadedModel.of(worker).take_weights()
    except Exception as error:
        return private(_reason(error)), True


def is_unchanged(worker: Any) -> bool:
    with contextlib.suppress(Exception):
        model = LoadedModel.of(worker)
        return model.has_passed(model.check())
    return False


def load_adapter(worker: Any, request: LoRARequest) -> str | None:
    try:
        return LoadedModel.of(worker).load_adapter(request)
    except Exception as error:
        logger.warning("a request of the adapter %r is not cached: %r", request.lora_name, error)
        return None


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unseen) else f"its model cannot be read: {error!r}"
