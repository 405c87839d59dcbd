"""Our settings in LMCache's configuration."""

from dataclasses import dataclass

from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.lmcache._release import Config

TAGS_REQUESTS = "kvsidecar_tags_requests"
"""The entry in vLLM's `kv_connector_extra_config` by which the backend knows of our connector."""
TENANT_TAG = "kvsidecar_tenant"
"""The tag by which our connector names a request's tenant. It is in hex, since keys are parsed from text."""


@dataclass(frozen=True)
class ServerSettings(Settings):
    assume_plain_requests: bool = False
    """The user's word that no request has an input that LMCache leaves out of its keys."""


@dataclass(frozen=True)
class EngineSettings(ServerSettings):
    async_lookup: bool = False
    max_puts_in_flight: int = 16_384
    """In chunks. Each holds pool memory or one of LMCache's buffers until it is stored."""

    @classmethod
    def of(cls, config: Config) -> "EngineSettings":
        return cls.read(config.extra_config or {}, prefix="kvsidecar.")
