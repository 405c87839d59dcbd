"""The keys of `kv_connector_extra_config`."""

from dataclasses import dataclass

from vllm.config import VllmConfig

from kvsidecar.engines._layer.audit import DEFAULT_SHARE
from kvsidecar.engines._layer.settings import Settings


@dataclass(frozen=True)
class ConnectorSettings(Settings):
    chunk_tokens: int | None = None
    fixed_weights: bool = False
    audit: float = DEFAULT_SHARE
    promise_timeout: float = 5.0
    repeat_events: float = 60.0


def name_of(config: VllmConfig) -> str:
    """What a connector's halves have in common, and two connectors of one engine do not."""
    return repr(config.kv_transfer_config.kv_connector_extra_config)
