"""A worker's LoRA adapters, as it has loaded them."""

import weakref
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, options


class Adapters:
    """vLLM evicts an adapter when it needs the room, and loads its files again as they are by then."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        # By their ids, what the scheduler has been told.
        self._told: dict[int, str] = {}
        self._held: dict[int, weakref.ref[Any]] = {}
        self._unloaded: set[int] = set()

    def load(self, request: LoRARequest) -> str:
        """Loads it as its first step would, and returns its checksum."""
        self._runner.add_lora(request)
        adapter = self._loaded()[request.lora_int_id]
        self._held[request.lora_int_id] = weakref.ref(adapter)
        self._told[request.lora_int_id] = _checksum(adapter)
        return self._told[request.lora_int_id]

    def follow(self) -> bool:
        """Call it after each step. False if an adapter is no longer what the scheduler was told."""
        if not self._told:
            return True
        loaded = self._loaded()
        for number in self._held.keys() - loaded.keys():
            del self._held[number]
            self._unloaded.add(number)
        is_same = True
        for number, adapter in loaded.items():
            if number in self._told and (number not in self._held or self._held[number]() is not adapter):
                self._held[number] = weakref.ref(adapter)
                is_same &= _checksum(adapter) == self._told[number]
        return is_same

    def take_unloaded(self) -> set[int]:
        unloaded = self._unloaded
        self._unloaded = set()
        return unloaded

    def _loaded(self) -> dict[int, Any]:
        return dict(self._runner.lora_manager._adapter_manager.list_adapters())


def _checksum(adapter: Any) -> str:
    fields = {name: value for name, value in vars(adapter).items() if name != "id"}
    return keys.derive(b"", _describe(fields)).hex()


def _describe(value: Any) -> keys.Value:
    if isinstance(value, torch.Tensor):
        return checksum.of_tensors({"": value})
    if isinstance(value, dict):
        return {str(name): _describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return _describe(vars(value)) if hasattr(value, "__dict__") else options.plain(value)
