"""Finds what vLLM does not hand to a connector, among the objects whose methods are calling it."""

import inspect
from collections.abc import Callable
from typing import Any


def find(is_wanted: Callable[[object], bool]) -> Any:
    """The nearest such object, or None. Use it only at start-up."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and is_wanted(owner := frame.f_locals.get("self")):
            return owner
        frame = frame.f_back
    return None
