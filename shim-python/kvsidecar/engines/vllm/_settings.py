"""The keys of `kv_connector_extra_config`."""

from dataclasses import dataclass

from kvsidecar.engines._layer.audit import DEFAULT_SHARE
from kvsidecar.engines._layer.settings import Settings


@dataclass(frozen=True)
class ConnectorSettings(Settings):
    chunk_tokens: int | None = None
    fixed_weights: bool = False
    audit: float = DEFAULT_SHARE
    promise_timeout: float = 5.0
    repeat_events: float = 60.0
