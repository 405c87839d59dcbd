"""Today's shim and the last release's gather and scatter the same blocks in turns, each in a process."""

import contextlib
import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from dataclasses import astuple

from bench import throughput
from bench.peers import connected, serving
from bench.tables import print_rates
from bench.timing import fresh_keys, require, timed
from bench.workload import Shape
from rigs.harness import ROOT

RELEASED, ROUNDS = "the last release", 61
# The tests' builds of the releases are not optimised, so this one is made as today's is.
_BUILD = """
for part in common released; do source "scripts/lib/setup/$part.sh"; done
commit="${KVSIDECAR_DEV_RELEASED_COMMITS##* }"
tree="$TARGET/released-$commit"
build() {
    mkdir -p "$tree/target"
    git archive "$commit" | tar --extract --touch --directory "$tree"
    cp --archive "$TARGET/release" "$tree/target"
    export CARGO_TARGET_DIR="$tree/target"
    ROOT="$tree" TARGET="$tree/target" build_sidecar
    ROOT="$tree" TARGET="$tree/target" build_shim_in_place
}
once "$tree/.done" build
echo "$tree"
"""


def compare(shapes: dict[str, Shape]) -> None:
    tree = subprocess.check_output(["bash", "-c", _BUILD], cwd=ROOT, text=True).strip()
    path = f"{tree}/shim-python:{os.environ['PYTHONPATH']}"
    changes = {
        RELEASED: {"PYTHONPATH": path, "KVSIDECAR_DEV_BINARY": f"{tree}/target/release/kvsidecar"},
        "today": {},
    }
    with contextlib.ExitStack() as stack:
        command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        children = {
            name: stack.enter_context(
                subprocess.Popen(command, env=os.environ | change, stdin=pipe, stdout=pipe)
            )
            for name, change in changes.items()
        }
        for title, shape in shapes.items():
            columns: dict[str, dict[str, list[float]]] = {"put": defaultdict(list), "get": defaultdict(list)}
            for turn in range(-throughput.WARM_UP, ROUNDS):
                for name, child in random.sample(list(children.items()), 2):
                    assert child.stdin and child.stdout
                    child.stdin.write(json.dumps(astuple(shape)).encode() + b"\n")
                    child.stdin.flush()
                    for rates, rate in zip(
                        columns.values(), json.loads(child.stdout.readline()), strict=True
                    ):
                        rates[name] += [rate] * (turn >= 0)
            print_rates(title, columns, RELEASED)


def _take_turns() -> None:
    with serving("sidecar") as ways, connected(ways) as peers:
        peer = peers["kvsidecar"]
        for line in sys.stdin:
            shape = Shape(*json.loads(line))
            (source, target), keys = throughput.caches(peer, shape), fresh_keys(shape.chunks)
            source.change()
            seconds = [timed(call)[0] for call in (peer.put(keys, source), peer.get(keys, target))]
            require(target.equals(source), "a shim gave wrong bytes")
            print(json.dumps([shape.nbytes / one / 1e9 for one in seconds]), flush=True)


if __name__ == "__main__":
    _take_turns()
