"""The build of the released commit. `KVSIDECAR_DEV_ENGINES=oldest scripts/with-engines` makes it."""

import os
from pathlib import Path

from rigs.harness import ROOT

RELEASED = Path(os.environ["KVSIDECAR_DEV_RELEASED"])
SHIMS = {"released": RELEASED / "shim-python", "today": ROOT / "shim-python"}


def with_shim(name):
    """The environment of a process that imports that shim, and today's rigs."""
    path = [SHIMS[name], ROOT / "shim-python/tests", *os.environ["PYTHONPATH"].split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
