"""The wheels that `scripts/wheel` builds."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from rigs.harness import BINARY, ROOT

EMULATION = Path(os.environ["KVSIDECAR_DEV_EMULATION"])
TOOLS = EMULATION / "tools/bin"


@functools.cache
def wheel(machine):
    """It is built with a Rust that has both targets. Optimising takes long, so that is off by default."""
    variables = {
        "PATH": f"{TOOLS}:{os.environ['PATH']}",
        "CARGO_TARGET_DIR": str(Path(BINARY).parents[1] / "wheels"),
    }
    variables["CARGO_PROFILE_RELEASE_OPT_LEVEL"] = os.environ.get("KVSIDECAR_DEV_WHEEL_OPT_LEVEL", "0")
    subprocess.run([ROOT / "scripts/wheel", machine], env=os.environ | variables, check=True)
    return max(ROOT.glob(f"dist/kvsidecar-*_{machine}.whl"), key=os.path.getmtime)


def install(machine, folder):
    flags = [
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--platform",
        f"manylinux_2_28_{machine}",
        "--target",
        folder,
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, wheel(machine)], check=True)
    return folder
