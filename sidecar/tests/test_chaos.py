import os
import subprocess
import sys


def test_a_short_chaos_run_ends_with_no_wrong_byte_leak_or_crash():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-m", "rigs.chaos", "--faults", "100", "--untimed"], env=environment, check=True
    )
