"""Our settings in LMCache's configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvsidecar.engines._layer.settings import Settings
from kvsidecar.engines.lmcache._release import Config

if TYPE_CHECKING:
    from typing_extensions import Self

PREFIX = "kvsidecar."


@dataclass(frozen=True)
class PluginSettings(Settings):
    @classmethod
    def read(cls, given: Mapping[str, Any], *, prefix: str = "", shared: bool = False) -> "Self":
        if f"{prefix}assume_plain_requests" in given:
            raise ValueError(
                "kvsidecar no longer has the setting 'assume_plain_requests': remove it, and give vLLM the "
                "kv_connector KVSidecarLMCacheMPConnector for LMCache's server, or else "
                "KVSidecarLMCacheConnector, with the kv_connector_module_path kvsidecar.engines.lmcache"
            )
        return super().read(given, prefix=prefix, shared=shared)


@dataclass(frozen=True)
class ConnectorSettings(PluginSettings):
    fixed_weights: bool = False


@dataclass(frozen=True)
class EngineSettings(ConnectorSettings):
    async_lookup: bool = False
    max_puts_in_flight: int = 16_384
    """In chunks. Each holds pool memory or one of LMCache's buffers until it is stored."""

    @classmethod
    def of(cls, config: Config) -> "EngineSettings":
        return cls.read(config.extra_config or {}, prefix=PREFIX)
