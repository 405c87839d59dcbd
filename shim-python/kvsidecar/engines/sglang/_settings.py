"""The settings that both connectors take: from SGLang's extra config, else from the environment."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Settings:
    socket: str | None
    timeout: float
    weights_version: str | None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        # SGLang keeps settings of its own in the same config, so only a near miss can be called a mistake.
        for name in config.keys() - names:
            for meant in difflib.get_close_matches(name, names, n=1, cutoff=0.7):
                raise ValueError(f"kvsidecar has no setting {name!r}: did you mean {meant!r}?")

        def setting(name: str) -> str | None:
            if config.get(name) is not None:
                return str(config[name])
            return os.environ.get(f"KVSIDECAR_{name.upper()}", "").strip() or None

        timeout = setting("timeout") or "2"
        try:
            seconds = float(timeout)
        except ValueError:
            raise ValueError(f"kvsidecar's timeout must be a number of seconds, not {timeout!r}") from None
        return cls(setting("socket"), seconds, setting("weights_version"))
