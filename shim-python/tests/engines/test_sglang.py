"""Runs the SGLang tests, `sglang_*_tests.py`, in a process of their own: vLLM must not see SGLang's packages.

To run some of them: scripts/with-engines sh -c '$KVSIDECAR_DEV_WITH_SGLANG pytest FILE -k NAME'
"""

import os
import subprocess
from pathlib import Path


def test_sglang():
    files = sorted(Path(__file__).parent.glob("sglang_*_tests.py"))
    assert files
    command = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"], "pytest", "-p", "no:cacheprovider", *files]
    assert subprocess.run(command).returncode == 0
