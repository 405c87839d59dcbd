import os
import subprocess
import sys


def test_a_short_chaos_run_ends_with_no_wrong_byte_leak_or_late_call():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "rigs.chaos", "--faults", "100"], env=environment, check=True)
