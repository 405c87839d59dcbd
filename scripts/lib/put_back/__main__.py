import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from put_back.faults import OF_FLEETS, OF_TIERS
from put_back.planting import VARIABLE, planted

ROOT = Path(__file__).resolve().parents[3]
SEEDS = 1000
TESTS = dict.fromkeys(OF_FLEETS, "tests::fleet::no_history") | dict.fromkeys(OF_TIERS, "tests::tiers::")


def build(tree: Path) -> str:
    """Returns the program with the sidecar's tests."""
    for name in subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tree / name)
    for name, text in planted(ROOT).items():
        (tree / name).write_text(text)
    command = ["cargo", "test", "--release", "--locked", "--lib", "--no-run", "--message-format=json"]
    # A setting of their own keeps these builds apart from those of the true code.
    for crate in ("kvsidecar", "kvsidecar-client"):
        for setting in ("opt-level=1", "debug-assertions=true", "codegen-units=15"):
            command += ["--config", f"profile.release.package.{crate}.{setting}"]
    result = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, text=True)
    messages = list(map(json.loads, result.stdout.splitlines()))
    if result.returncode:
        sys.exit(
            "".join(
                it["message"]["rendered"] for it in messages if it.get("message", {}).get("level") == "error"
            )
        )
    return next(
        str(it["executable"])
        for it in messages
        if it.get("executable") and it["target"]["name"] == "kvsidecar"
    )


def complaint(program: str, tests: str, fault: str, seeds: int) -> str | None:
    """What the first test to fail has said."""
    environment = os.environ | {VARIABLE: fault, "KVSIDECAR_DEV_SEEDS": str(seeds), "RUST_BACKTRACE": "0"}
    result = subprocess.run([program, tests], env=environment, capture_output=True, text=True, timeout=900)
    found = re.search(r"(seed \d+)?\s*thread .* panicked at .*\n(.*)", result.stdout)
    return f"{found[1] or 'a scenario'}: {found[2][:110]}" if found else None


parser = argparse.ArgumentParser(prog="scripts/put-back")
parser.add_argument("faults", nargs="*", help=f"by default all of: {', '.join(TESTS)}")
faults = parser.parse_args().faults or list(TESTS)
if unknown := set(faults) - set(TESTS):
    parser.error(f"no fault is called {unknown.pop()!r}")

with tempfile.TemporaryDirectory() as folder:
    program = build(Path(folder))
for tests in {TESTS[fault] for fault in faults}:
    if said := complaint(program, tests, "none", 100):
        sys.exit(f"the simulation fails with no fault, at {said}")
unnoticed = 0
for fault in faults:
    said = complaint(program, TESTS[fault], fault, SEEDS)
    print(f"{fault:38}{said or 'UNNOTICED'}", flush=True)
    unnoticed += said is None
sys.exit(1 if unnoticed else 0)
