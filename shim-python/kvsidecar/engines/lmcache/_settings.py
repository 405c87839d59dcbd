"""Our settings in LMCache's configuration. None of them is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

_PREFIX = "kvsidecar."


@dataclass(frozen=True)
class Settings:
    socket: str | None = None
    weights_version: str | None = None
    """Tells apart what LMCache does not pass on: a revision, quantization, RoPE overrides."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        types = {field.name: field.type for field in fields(cls)}
        for name, value in given.items():
            if name not in types:
                raise ValueError(f"kvsidecar has no setting {name!r}: it has {', '.join(types)}")
            wanted: Any = types[name]
            if not isinstance(value, wanted):
                expected = getattr(wanted, "__name__", wanted)
                raise ValueError(f"kvsidecar's setting {name!r} must be {expected}, not {value!r}")
        return cls(**given)


@dataclass(frozen=True)
class EngineSettings(Settings):
    async_lookup: bool = False
    max_puts_in_flight: int = 16_384
    """In chunks. Each holds pool memory or one of LMCache's buffers until it is stored."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads the `kvsidecar.*` entries of an `LMCacheEngineConfig`'s `extra_config`."""
        entries = (config.extra_config or {}).items()
        return cls.parse(
            {name.removeprefix(_PREFIX): value for name, value in entries if name.startswith(_PREFIX)}
        )
