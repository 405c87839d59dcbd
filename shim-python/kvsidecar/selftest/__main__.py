"""Runs each check, and reports. The status is 1 if one fails, and 2 if none can run."""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvsidecar import __version__
from kvsidecar.selftest._sidecar import CannotRun, OwnSidecar

if TYPE_CHECKING:
    from kvsidecar.selftest._rig import Rig


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kvsidecar.selftest",
        description="Checks and times kvsidecar's copies on this machine, with a sidecar of its own.",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the default is cuda")
    parser.add_argument("--json", action="store_true", help="print one JSON object, at the end")
    options = parser.parse_args(arguments)
    try:
        report = _run(options.device, lambda line: None if options.json else print(line, flush=True))
    except CannotRun as reason:
        print(f"error: {reason}", file=sys.stderr)
        return 2
    print(json.dumps(report, indent=2) if options.json else "passed" if report["passed"] else "FAILED")
    return 0 if report["passed"] else 1


def _run(device: str, show: Callable[[str], None]) -> dict[str, Any]:
    try:
        from kvsidecar.selftest import _checks, _speeds
        from kvsidecar.selftest._rig import POOL_BYTES, Rig, describe_device
    except ImportError as error:
        raise CannotRun(f"the self-test needs torch: {error}") from error

    report: dict[str, Any] = {"version": __version__, "device": describe_device(device), "checks": []}
    show(f"kvsidecar {__version__} on {report['device']}")
    with OwnSidecar(POOL_BYTES[device]) as sidecar:
        rig = Rig(device, sidecar)
        for name, check in (_checks.CHECKS | _speeds.CHECKS).items():
            status, detail = _outcome(check, rig)
            report["checks"].append({"name": name, "status": status, "detail": detail})
            show(f"{status:8}{name}: {detail}")
    report["speeds"] = [speed._asdict() for speed in rig.speeds]
    report["passed"] = all(check["status"] != "FAILED" for check in report["checks"])
    show(_speeds.table(rig))
    return report


def _outcome(check: Callable[["Rig"], str], rig: "Rig") -> tuple[str, str]:
    from kvsidecar.selftest._rig import Skipped

    try:
        return "ok", check(rig)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    # So that the sidecar and its pool are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    sys.exit(main(sys.argv[1:]))
