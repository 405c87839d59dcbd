"""Counts the shim's work in Python, which holds the GIL. Unlike a time, it is the same on any machine."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import kvsidecar

_PACKAGE = str(Path(kvsidecar.__file__).parent)


@contextlib.contextmanager
def counted() -> Iterator[list[str]]:
    """Gives a list that gets a name for each call to or from the package's code, on any thread."""
    calls: list[str] = []

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(_PACKAGE):
            calls.append(frame.f_code.co_name)

    # The engines' Python has it, and the type checker's has not.
    set_profile = vars(threading)["setprofile_all_threads"]
    set_profile(note)
    try:
        yield calls
    finally:
        set_profile(None)
