"""One rank's weights, as they are in its memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.runtime_context import get_parallel

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, modules, watch
from kvsidecar.engines._layer.unseen import Unseen, is_private, private

# With these, some weights are not among the model's parameters, or take turns in a buffer.
_HIDING_OPTIONS = ("elastic_ep_backend", "enable_paged_experts", "kt_weight_path")


class Share(NamedTuple):
    """A rank's share of its replica's weights."""

    checksum: str
    experts: list[str]
    """Those that load balancing moves, which count wherever they are and however many copies there are."""


def join(shares: Sequence[Share]) -> str:
    experts = sorted({expert for share in shares for expert in share.experts})
    checksums = [share.checksum for share in shares]
    return next(filter(is_private, checksums), keys.derive(b"", checksums, experts).hex())


class Weights:
    """Those of the model and of its drafts. Never call it while their memory is released."""

    def __init__(self, runners: Sequence[tuple[str, Any]], options: Mapping[str, Any]) -> None:
        self._runners = runners
        self._options = options
        self._watch: watch.Watch | None = None
        self._device = torch.get_device_module(options["device"])
        # A check on one of the engine's streams would wait for the step that is under way.
        self._stream = self._device.Stream(priority=-1)

    def take(self) -> Share:
        """It reads them all."""
        self._watch = None
        try:
            self._device.synchronize()
            return self._read()
        except Exception as error:
            reason = error if isinstance(error, Unseen) else f"its model cannot be read: {error!r}"
            return Share(private(reason), [])

    def is_due(self) -> bool:
        """Whether there is time for a check that could wait."""
        return self._watch is None or self._watch.is_due()

    def are_unchanged(self) -> bool:
        """A quick check against what `take` last found."""
        with self._device.stream(self._stream):
            return self._watch is None or self._watch.check().passed()

    def _read(self) -> Share:
        if any(map(self._options.get, _HIDING_OPTIONS)) or self._options["offload_group_size"] > 0:
            raise Unseen("some of its weights are kept outside the model")
        places: dict[str, watch.Place] = {}
        experts: list[str] = []
        for number, (role, runner) in enumerate(self._runners):
            model = runner.model
            is_balanced = self._options["enable_eplb"] and role == "target"
            moving = model.routed_experts_weights_of_layer if is_balanced else {}
            experts += [one for layer, tensors in moving.items() for one in _experts(layer, tensors)]
            addresses = {tensor.data_ptr() for tensors in moving.values() for tensor in tensors}
            for name, place in watch.parameters(model, f"{number}.").items():
                if not addresses or place.holder[place.key].data_ptr() not in addresses:
                    places[name] = place
        # The watch comes first, so that it also guards an engine whose identity is private.
        self._watch = watch.Watch(places)
        others = [
            _state(name, module, runner.dtype)
            for number, (_, runner) in enumerate(self._runners)
            for name, module in runner.model.named_modules(prefix=str(number))
        ]
        return Share(keys.derive(b"", self._watch.checksum, others).hex(), experts)


def _experts(layer: int, tensors: Sequence[torch.Tensor]) -> list[str]:
    """A checksum for each of a layer's experts on this rank, with its number in the model."""
    parallel = get_parallel()
    numbers = get_global_expert_location_metadata().physical_to_logical_map_cpu[layer]
    routed = numbers.view(parallel.moe_ep_size, -1)[parallel.moe_ep_rank].tolist()
    found = []
    for slot, parts in enumerate(zip(*tensors, strict=True)):
        # Shared experts follow the routed ones, and never move.
        number = routed[slot] if slot < len(routed) else -slot
        values = checksum.of_tensors({str(index): part for index, part in enumerate(parts)})
        found.append(keys.derive(b"", layer, number, parallel.moe_tp_rank, values).hex()[:32])
    return found


def _state(name: str, module: Any, dtype: torch.dtype) -> keys.Value:
    for key, weight in module.named_parameters(recurse=False):
        if key.endswith("weight") and not weight.numel():
            raise Unseen(f"a kernel library has taken the weights of {name} for itself")
    return modules.state(name, module, dtype)
