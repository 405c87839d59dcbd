"""The builds of the released commits. `KVSIDECAR_DEV_ENGINES=oldest scripts/with-engines` makes them."""

import os
from pathlib import Path

from rigs.harness import ROOT

RELEASED: dict[str, Path] = {
    commit: Path(f"{os.environ['KVSIDECAR_DEV_RELEASED']}-{commit}")
    for commit in os.environ["KVSIDECAR_DEV_RELEASED_COMMITS"].split()
}
"""Each commit's tree, the oldest first, with its binary as `kvsidecar` and its shim in `shim-python`."""
SHIMS = {name: tree / "shim-python" for name, tree in (RELEASED | {"today": ROOT}).items()}


def with_shim(name):
    """The environment of a process that imports the shim of a commit or of "today", and today's rigs."""
    path = [SHIMS[name], ROOT / "shim-python/tests", *os.environ["PYTHONPATH"].split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
