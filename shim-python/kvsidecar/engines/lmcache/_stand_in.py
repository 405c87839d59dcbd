"""Shows LMCache one of vLLM's objects with some other attributes, and leaves vLLM's own as it is."""

from typing import Any


class StandIn:
    def __init__(self, original: object, **replaced: object) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
