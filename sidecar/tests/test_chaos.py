import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("flags", [[], ["--compress", "--encrypt"]], ids=["plain", "encrypted"])
def test_a_short_chaos_run_ends_with_no_wrong_byte_leak_or_crash(flags):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "rigs.chaos", "--faults", "100", "--untimed", *flags]
    subprocess.run(command, env=environment, check=True)
