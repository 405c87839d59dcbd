"""Lets Triton's interpreter run the engines' kernels.

It makes integers of a scalar mask that it spreads, and then refuses them. And it has no device to tune on.
"""

import functools
from typing import Any


@functools.cache
def mend() -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def lenient(builder: Any, pointers: Any, mask: Any, *arguments: Any) -> Any:
        mask.data = mask.data.astype(bool)
        return load(builder, pointers, mask, *arguments)

    InterpreterBuilder.create_masked_load = lenient
    Autotuner.prune_configs = lambda tuner, options: tuner.configs[:1]
    Autotuner._bench = lambda *arguments, **options: [0.0]
