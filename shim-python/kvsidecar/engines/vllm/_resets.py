"""Finds out whether a reset came with new weights. vLLM also resets when it only sleeps or pauses."""

import logging
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from kvsidecar.engines._layer import weights
from kvsidecar.engines._layer.namespace import Namespace
from kvsidecar.engines.vllm import _caller, _release
from kvsidecar.engines.vllm._messages import Question
from kvsidecar.engines.vllm._relay import Relay

logger = logging.getLogger("kvsidecar")


class LoadedWeights:
    """A worker's. Make it while vLLM's model runner is registering its KV cache."""

    def __init__(self) -> None:
        runner = _caller.find(lambda owner: hasattr(type(owner), "get_model"))
        self._runner = runner and weakref.ref(runner)

    def fingerprint(self) -> str | None:
        """It reads the weights once, in the device's own memory. None if they cannot be seen."""
        runner = self._runner and self._runner()
        if runner is None:
            return None
        tensors = _release.tensors_of(runner)
        # A kernel library may have taken a weight for itself, and left an empty tensor.
        if any(
            one.is_meta or (name.endswith(".weight") and not one.numel()) for name, one in tensors.items()
        ):
            return None
        return weights.of_tensors(tensors)


class WeightWatch:
    """The scheduler's. The weights may change after a reset, so the next request has them checked."""

    def __init__(self, relay: Relay, namespace: Namespace, fingerprints: Sequence[str | None]) -> None:
        self._relay = relay
        self._namespace = namespace
        self._fingerprints: list[Any] = list(fingerprints)
        self._is_doubted = False
        self._check: Future[list[Any] | None] | None = None

    def doubt(self) -> None:
        self._check = None
        self._is_doubted = None not in self._fingerprints
        if not self._is_doubted:
            logger.warning("this engine's weights cannot be checked: set fixed_weights if they never change")
            self._namespace.reset()

    def is_settled(self) -> bool:
        """No key may be made until it is."""
        if not self._is_doubted:
            return True
        if self._check is None:
            self._check = self._relay.ask(Question(range(len(self._fingerprints)), None))
        if not self._check.done():
            return False
        fingerprints = self._check.result() or [None]
        if fingerprints != self._fingerprints:
            self._namespace.reset()
            self._fingerprints = fingerprints
        self._is_doubted = False
        return True
