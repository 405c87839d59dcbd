"""What the connector must do when vLLM's `MultiConnector` runs it beside others."""

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvsidecar.engines._layer import hooks


def join(config: VllmConfig) -> bool:
    """Call it from the connector's constructor. Returns whether the connector has siblings."""
    parent = hooks.find_caller(lambda owner: isinstance(owner, MultiConnector))
    # A child has only a copy of the configuration.
    transfer = (parent._vllm_config if parent else config).kv_transfer_config
    # vLLM's default would end the user's request when a load fails. Its scheduler reads this next.
    transfer.kv_load_failure_policy = "recompute"
    return parent is not None
