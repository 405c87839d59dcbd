"""Reaches the objects and the calls of an engine that it does not offer to a connector."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kvsidecar.engines._layer.guard import Guard


def find_caller(is_wanted: Callable[[object], bool]) -> Any:
    """The nearest such object among those whose methods are calling, or None. Use it only at start-up."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and is_wanted(owner := frame.f_locals.get("self")):
            return owner
        frame = frame.f_back
    return None


def wrap(
    guard: Guard,
    owner: object,
    name: str,
    before: Callable[..., None] = lambda *arguments, **more: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    """Adds work around one object's method. `before` gets the method's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **more: Any) -> Any:
        with guard:
            before(*arguments, **more)
        result = method(*arguments, **more)
        with guard:
            after()
        return result

    setattr(owner, name, wrapped)
