"""A worker's weights, as they are in its memory."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group

from kvsidecar import keys
from kvsidecar.engines._layer import checksum, modules, watch
from kvsidecar.engines._layer.unseen import Unseen

_PROBE_ROWS = 8


class Weights:
    """Those of the model and of its draft. `check` compares them with what `take` last found."""

    def __init__(self, config: VllmConfig, runner: Any) -> None:
        self._config = config
        self._runner = runner
        self._watch: watch.Watch | None = None
        parallel = config.parallel_config
        is_spread = parallel.data_parallel_size > 1 or parallel.enable_eplb
        self._group = _ExpertGroup() if config.model_config.is_moe and is_spread else None

    def take(self) -> str:
        """Their checksum. It reads them all, and raises `Unseen` if it cannot."""
        self._watch = None
        if self._config.offload_config.prefetch.offload_group_size:
            raise Unseen("its offloaded layers take turns in one buffer")
        if self._config.parallel_config.enable_elastic_ep:
            raise Unseen("its experts are on ranks that come and go")
        try:
            own, experts = self._read()
        except Exception as error:
            # The group's other ranks are waiting to hear from this one.
            if self._group:
                self._group.join(None, {})
            raise Unseen(str(error)) from error
        return self._group.join(own, experts) if self._group else own

    def is_due(self) -> bool:
        return self._watch is None or self._watch.is_due()

    def check(self) -> watch.Check:
        return self._watch.check() if self._watch else watch.Check([])

    def _read(self) -> tuple[str, dict[str, set[str]]]:
        places: dict[str, watch.Place] = {}
        others: list[keys.Value] = []
        dtype = self._config.model_config.dtype
        experts: dict[str, set[str]] = {}
        for prefix, model in models_of(self._runner).items():
            moving = _moving_experts(model) if self._config.parallel_config.enable_eplb else []
            for number, tensor in enumerate(moving):
                experts[f"{prefix}{number}"] = {checksum.of_tensors({"": expert}) for expert in tensor}
            addresses = {tensor.data_ptr() for tensor in moving}
            for name, place in watch.parameters(model, prefix).items():
                if not addresses or place.holder[place.key].data_ptr() not in addresses:
                    places[name] = place
        # The watch comes first, so that it also guards an engine whose identity is private.
        self._watch = watch.Watch(places)
        for prefix, model in models_of(self._runner).items():
            for name, module in model.named_modules(prefix=prefix):
                others += [modules.state(name, module, dtype), _taken_weight(name, module, dtype)]
        return keys.derive(b"", self._watch.checksum, others).hex(), experts


class _ExpertGroup:
    """The ranks of a mixture of experts, which are in several engines, or which pass experts around.

    They can speak together only as they start. So they share for as long as each has what it had then, with
    any of the group's experts in any of its places.
    """

    def __init__(self) -> None:
        self._ranks: list[Any] = []
        self._own: str | None = None

    def join(self, own: str | None, experts: dict[str, set[str]]) -> str:
        if not self._ranks:
            group = get_ep_group()
            self._ranks = [None] * group.world_size
            self._own = own
            torch.distributed.all_gather_object(self._ranks, (own, experts), group=group.cpu_group)
        if own is None or any(other is None for other, _ in self._ranks):
            raise Unseen("a rank that holds some of its experts cannot read its weights")
        known = {name: set().union(*(theirs[name] for _, theirs in self._ranks)) for name in experts}
        if own != self._own or any(not experts[name] <= known[name] for name in experts):
            raise Unseen("its weights have changed, and other processes hold some of its experts")
        by_name = {name: sorted(sums) for name, sums in known.items()}
        return keys.derive(b"", [other for other, _ in self._ranks], by_name).hex()


def models_of(runner: Any) -> dict[str, torch.nn.Module]:
    """A model runner's model and its draft, each by the prefix that its weights' names get."""
    models = {"": runner.get_model(), "draft.": runner.get_draft_model()}
    return {prefix: model for prefix, model in models.items() if isinstance(model, torch.nn.Module)}


def _moving_experts(model: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors whose rows expert load balancing exchanges."""
    holder = next((one for one in model.modules() if getattr(one, "expert_weights", None)), None)
    return [tensor for layer in getattr(holder, "expert_weights", ()) for tensor in layer]


def _taken_weight(name: str, layer: Any, dtype: torch.dtype) -> str | None:
    """A CPU's kernel library takes a weight for itself. Its product with fixed rows has every value."""
    own = layer.named_parameters(recurse=False)
    if not any(key.endswith("weight") and not weight.numel() for key, weight in own):
        return None
    if not hasattr(layer, "cpu_linear"):
        raise Unseen(f"a kernel library has taken the weights of {name} for itself")
    shape = (_PROBE_ROWS, layer.input_size_per_partition)
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with torch.inference_mode():
        return checksum.of_tensors({name: layer.cpu_linear(rows.to(dtype), layer.weight, None)})
