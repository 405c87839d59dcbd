"""The exact identity of a model in memory, which follows every change to the model."""

import hashlib
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from kvsidecar import keys
from kvsidecar.engines._layer import checksum
from kvsidecar.engines._layer.unseen import private
from kvsidecar.engines._layer.watch import Place, Watch
from kvsidecar.engines.transformers import _code, _rows
from kvsidecar.engines.transformers._survey import Survey

# Reading this much costs no more than the rest of a check.
_FEW_BYTES = 4 << 20
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")

Fields = dict[str, keys.Value]


class LiveModel:
    """There is one for each model, however many prefix caches it has. It keeps no part of the model alive."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)
        self._lock = threading.RLock()
        self.devices: list[torch.device] = []
        """Where each parameter was at the last look."""
        self._device_types: list[str] = []
        self._adapter_layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._private: dict[str, str] = {}
        self._training_trial: tuple[object, bool] = (None, False)
        self.forget()

    def forget(self) -> None:
        """The next look reads everything again."""
        with self._lock:
            self._parameters = _Tensors()
            self._other_tensors = _Tensors()
            self._attributes: tuple[object, str] = (None, "")
            self._functions: object = None

    def fields(self) -> Fields | None:
        """All that decides the KV now, or None while training mode changes it."""
        model = self._model()
        assert model is not None
        with self._lock:
            survey = Survey(model)
            self._follow_code(survey)
            self.devices = [one.device for one in survey.parameters.values()]
            self._device_types = sorted({device.type for device in set(self.devices)})
            self._adapter_layers = weakref.WeakSet(
                one for one in survey.modules.values() if "_disable_adapters" in vars(one)
            )
            fields: Fields = {
                "engine": f"transformers {transformers.__version__}",
                "config": survey.config,
                "code": self._code,
                "modules": self._digest(survey.attributes),
                "weights": self._parameters.checksum(survey.parameters),
                "buffers": self._other_tensors.checksum(survey.other_tensors),
                "autocast": {kind: str(dtype) for kind, dtype in self.autocast().items()},
            }
            if unseen := [*survey.unseen, *self._unseen_code]:
                fields["private"] = self._private_fields(model, unseen)
            training = [name for name, module in survey.modules.items() if module.training]
            return None if training and self._does_training_matter(model, fields, training) else fields

    def glance(self) -> object:
        """Cheap enough for each generated token. It changes with what is switched on for a single call."""
        model = self._model()
        adapters = repr([list(map(vars(one).get, _ADAPTER_SWITCHES)) for one in self._adapter_layers])
        return [RemovableHandle.next_id, model and model.training, self.autocast(), adapters]

    def autocast(self) -> dict[str, torch.dtype]:
        enabled = filter(torch.is_autocast_enabled, self._device_types)
        return {kind: torch.get_autocast_dtype(kind) for kind in enabled}

    def _follow_code(self, survey: Survey) -> None:
        functions = _code.functions({type(one) for one in survey.objects}, survey.attention)
        if functions != self._functions:
            self._code, reasons = _code.describe(survey.objects, functions)
            self._unseen_code = [(reason, 0) for reason in reasons]
            self._functions = functions

    def _digest(self, attributes: keys.Value) -> str:
        if attributes != self._attributes[0]:
            self._attributes = (attributes, hashlib.sha256(keys.encode(attributes)).hexdigest())
        return self._attributes[1]

    def _private_fields(self, model: PreTrainedModel, unseen: list[tuple[str, int]]) -> keys.Value:
        """Code that cannot be seen may come to behave otherwise, which only running it can show."""
        reason, _ = unseen[0]
        if reason not in self._private:
            self._private[reason] = private(reason)
        return [self._private[reason], keys.derive(b"", unseen), _rows.trial(model)]

    def _does_training_matter(self, model: PreTrainedModel, fields: Fields, training: list[str]) -> bool:
        """It does with dropout, and with gradient checkpointing, which leaves a cache empty."""
        checkpoints = [getattr(one, "gradient_checkpointing", False) for one in model.modules()]
        case = [fields, training, checkpoints]
        if case != self._training_trial[0]:
            with _rows.evaluating(model):
                evaluated = _rows.trial(model)
            self._training_trial = (case, _rows.trial(model) != evaluated)
        return self._training_trial[1]


class _Tensors:
    """A checksum that is taken again only after a change."""

    def __init__(self) -> None:
        self._stamps: object = None
        # The watch finds the tensors here, where they are only during a call.
        self._current: dict[str, torch.Tensor] = {}

    def checksum(self, tensors: Mapping[str, torch.Tensor]) -> str:
        stamps = [(name, *stamp(one), one.shape, one.stride(), one.dtype) for name, one in tensors.items()]
        if sum(one.nbytes for one in tensors.values()) <= _FEW_BYTES:
            self._stamps = None
            return checksum.of_tensors(tensors)
        self._current.update(tensors)
        try:
            if stamps != self._stamps or not self._watch.check().passed():
                self._stamps = None
                self._watch: Watch = Watch({name: Place(self._current, name) for name in tensors})
                self._stamps = stamps
        finally:
            self._current.clear()
        return self._watch.checksum


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """It changes when the tensor is replaced, or written to other than through `.data`."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version
