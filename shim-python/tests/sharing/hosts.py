"""A process for each engine and release, in which the tests launch that engine, one at a time."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from typing import NamedTuple
from unittest import mock

from kvsidecar.engines._layer import audit
from rigs.harness import ROOT

_WHERE = """
for part in common versions engines sglang; do source "scripts/lib/setup/$part.sh"; done
echo "$ENGINES"; echo "$KVSIDECAR_DEV_WITH_SGLANG"
"""


class Answer(NamedTuple):
    tokens: list
    cached: int
    cold: list | None
    """The same engine's tokens with no cache."""


class Host:
    def __init__(self, engine, release):
        environment = os.environ | {"KVSIDECAR_DEV_ENGINES": release}
        where = subprocess.check_output(["bash", "-c", _WHERE], cwd=ROOT, env=environment, text=True)
        engines, with_sglang = where.splitlines()
        path = [
            one
            for one in environment["PYTHONPATH"].split(os.pathsep)
            if one != environment["KVSIDECAR_DEV_TRITON"]
        ]
        environment.pop("TRITON_INTERPRET", None)
        # As in scripts/with-engines, the oldest vLLM has no Triton.
        if (engine, release) != ("vllm", "oldest"):
            environment["TRITON_INTERPRET"] = "1"
            path.append(environment["KVSIDECAR_DEV_TRITON"])
        environment["PYTHONPATH"] = os.pathsep.join([*path, str(ROOT / "shim-python/tests")])
        environment["PATH"] = f"{engines}/bin:{environment['PATH']}"
        replies, theirs = os.pipe()
        command = [f"{engines}/bin/python", "-m", "sharing.hosts", engine, str(theirs)]
        command = [with_sglang, *command] if engine == "sglang" else command
        self._process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, pass_fds=[theirs])
        os.close(theirs)
        self._replies = os.fdopen(replies, "rb")

    def launch(self, model, sidecar, prompts, **options):
        """An `Answer` for each prompt. What the engine has saved is in the pool on return."""
        pickle.dump((str(model), sidecar.socket, prompts, options), self._process.stdin)
        self._process.stdin.flush()
        reply = pickle.load(self._replies)
        assert not isinstance(reply, str), reply
        return [Answer(*answer) for answer in reply]

    def close(self):
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self._process.kill()
        self._process.wait()


def wait_for_the_family():
    for thread in threading.enumerate():
        if thread.name == "kvsidecar-start":
            thread.join()


@contextlib.contextmanager
def noting_differences(path):
    """Adds what each comparison of an audit or a proof has found to a file, if one is named."""
    measure = audit.difference

    def noted(*rows):
        found = measure(*rows)
        with open(path, "a") as file:
            print(found, file=file)
        return found

    with mock.patch.object(audit, "difference", noted if path else measure):
        yield


def serve(engine, replies):
    launch = __import__(f"sharing.{engine}_launch", fromlist=["launch"]).launch
    with contextlib.suppress(EOFError):
        while True:
            model, socket, prompts, options = pickle.load(sys.stdin.buffer)
            try:
                with noting_differences(options.pop("differences", None)):
                    reply = launch(model, socket, prompts, **options)
            except Exception:
                reply = traceback.format_exc()
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1], os.fdopen(int(sys.argv[2]), "wb"))
