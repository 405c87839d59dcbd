"""Lets Triton's interpreter run the engines' kernels.

It makes integers of a scalar mask that it spreads, and then refuses them. It has no device to tune on.
And it spends half of its time on checks for overflow and on searching its own modules.
"""

import dataclasses
import functools
import inspect
from typing import Any


@functools.cache
def mend() -> None:
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def lenient_load(builder: Any, pointers: Any, mask: Any, *arguments: Any) -> Any:
        mask.data = mask.data.astype(bool)
        return load(builder, pointers, mask, *arguments)

    def lenient_store(builder: Any, pointers: Any, value: Any, mask: Any, *arguments: Any) -> Any:
        mask.data = mask.data.astype(bool)
        return store(builder, pointers, value, mask, *arguments)

    InterpreterBuilder.create_masked_load = lenient_load
    InterpreterBuilder.create_masked_store = lenient_store
    Autotuner.prune_configs = lambda tuner, options: tuner.configs[:1]
    Autotuner._bench = lambda *arguments, **options: [0.0]

    @functools.cache
    def names_of_builtins(owner: Any) -> list[str]:
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner: Any, builder: Any, scope: Any) -> None:
        for name in names_of_builtins(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
