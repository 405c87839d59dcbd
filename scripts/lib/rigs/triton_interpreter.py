"""Lets Triton's interpreter run the engines' kernels.

It makes integers of a scalar mask that it spreads, and then refuses them. And it has no device to tune on.
"""

import functools
from typing import Any


@functools.cache
def mend() -> None:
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
