"""Lets vLLM start on the CPU in a process that has imported numba, as LMCache and n-gram drafts do.

A starting engine reads the `__dict__` of every global in every module, and one of llvmlite's answers any name
with a C function.
"""

import functools

from llvmlite.binding import ffi


@functools.cache
def mend() -> None:
    c_function = ffi._lib_wrapper.__getattr__
    ffi._lib_wrapper.__getattr__ = lambda lib, name: {} if name == "__dict__" else c_function(lib, name)
