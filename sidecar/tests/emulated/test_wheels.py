"""The published wheels load where engines run: on an old glibc, under Python 3.10, and on arm64."""

import json
import os
import subprocess

import pytest

from emulated.wheels import EMULATION, TOOLS, install, wheel
from rigs.harness import ROOT

pytestmark = pytest.mark.timeout(3600)

SUITES = [f"shim-python/tests/test_{name}.py" for name in ("client", "keys", "match", "submit")]


def run_suites(python, package, binary, *more):
    variables = {"PYTHONPATH": str(package), "KVSIDECAR_DEV_BINARY": str(binary)}
    where = subprocess.check_output(
        [python, "-c", "import kvsidecar; print(kvsidecar.__file__)"], env=os.environ | variables
    )
    assert where.startswith(bytes(package))
    command = [python, "-m", "pytest", "-p", "no:cacheprovider", *SUITES, *more]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_auditwheel_agrees_with_the_tag(machine):
    report = json.loads(subprocess.check_output([TOOLS / "auditwheel", "show", "--json", wheel(machine)]))
    _, major, minor, found = report["overall_tag"].split("_", 3)
    assert (int(major), int(minor)) <= (2, 28) and found == machine
    assert wheel(machine).name.endswith(f"-cp310-abi3-manylinux_2_28_{machine}.whl")


def test_the_shims_tests_pass_under_python_3_10(tmp_path):
    package = install("x86_64", tmp_path / "package")
    engines = [f"shim-python/tests/test_engine_{name}.py" for name in ("identity", "layer")]
    run_suites(TOOLS / "python3.10", package, package / "bin/kvsidecar", *engines)


def test_the_shims_tests_pass_on_arm64(tmp_path):
    package = install("aarch64", tmp_path / "package")
    root = EMULATION / "arm64"
    libraries = ":".join(f"{root}/usr/lib/aarch64-linux-gnu/{name}" for name in ("blas", "lapack"))
    qemu = f"{EMULATION}/qemu/usr/bin/qemu-aarch64 -L {root} -E LD_LIBRARY_PATH={libraries}"
    for name, program in [("python", root / "usr/bin/python3"), ("kvsidecar", package / "bin/kvsidecar")]:
        (tmp_path / name).write_text(f'#!/bin/sh\nPYTHONHOME={root}/usr exec {qemu} -0 "$0" {program} "$@"\n')
        (tmp_path / name).chmod(0o755)
    assert (
        subprocess.check_output([tmp_path / "python", "-c", "import os; print(os.uname().machine)"])
        == b"aarch64\n"
    )
    run_suites(tmp_path / "python", package, tmp_path / "kvsidecar")
