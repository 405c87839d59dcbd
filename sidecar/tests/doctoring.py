"""Starts a sidecar after asking `doctor`, so that each test of a set-up also shows that the two agree."""

import subprocess

from rigs.harness import BINARY, eventually


def contents(directory):
    found = {path: path.lstat() for path in [directory, *directory.rglob("*")]}
    return {path: (it.st_mode, it.st_size, it.st_blocks, it.st_mtime_ns) for path, it in found.items()}


def consult(sidecar, prefix=(), **changes):
    """Returns doctor's report, and whether the sidecar then started."""
    sidecar.settings |= changes
    before = contents(sidecar.directory)
    command = [*prefix, BINARY, "doctor", *sidecar.command()[2:]]
    doctor = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)
    assert contents(sidecar.directory) == before

    earlier = len(sidecar.log())
    process = sidecar.launch(prefix)
    eventually(lambda: process.poll() is not None or " serving socket=" in sidecar.log()[earlier:], 60)
    assert doctor.returncode == (process.poll() or 0), doctor.stdout + sidecar.log()
    return doctor.stdout, process.poll() is None


def accepted(sidecar, prefix=(), **changes):
    report, started = consult(sidecar, prefix, **changes)
    assert started and "FAIL" not in report, report
    return report


def refused(sidecar, cause, prefix=(), **changes):
    """Both must give the cause. The changes do not last."""
    settings = dict(sidecar.settings)
    report, started = consult(sidecar, prefix, **changes)
    sidecar.settings = settings
    assert not started and cause in report and cause in sidecar.log().splitlines()[-1], report + sidecar.log()
    return report
