"""What the connector must do when vLLM's `MultiConnector` runs it beside others."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvsidecar.engines._layer import hooks
from kvsidecar.engines.vllm._release import SHARES_ONE_HANDSHAKE


def join(config: VllmConfig) -> bool:
    """Call it from the connector's constructor. Returns whether the connector has siblings."""
    parent = hooks.find_caller(lambda owner: isinstance(owner, MultiConnector))
    # A child has only a copy of the configuration.
    transfer = (parent._vllm_config if parent else config).kv_transfer_config
    # vLLM's default would end the user's request when a load fails. Its scheduler reads this next.
    transfer.kv_load_failure_policy = "recompute"
    if parent and SHARES_ONE_HANDSHAKE:
        _give_each_child_its_handshake(parent)
    return parent is not None


def _give_each_child_its_handshake(parent: Any) -> None:
    def collect() -> list[Any]:
        return [child.get_handshake_metadata() for child in parent._connectors]

    def hand_out(ranks: Mapping[tuple[int, int], list[Any]]) -> None:
        for index, child in enumerate(parent._connectors):
            if own := {rank: each[index] for rank, each in ranks.items() if each[index] is not None}:
                child.set_xfer_handshake_metadata_pp_aware(own)

    parent.get_handshake_metadata = collect
    parent.set_xfer_handshake_metadata_pp_aware = hand_out
