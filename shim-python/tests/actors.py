"""Clients in processes of their own, to pause and kill."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, kvsidecar
from chunks import *
client = kvsidecar.Client(sys.argv[1], strict=True, timeout=20)
"""


class Actor:
    def __init__(self, process):
        self.process = process

    def hear(self):
        return self.process.stdout.readline().strip()

    def go_on(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def send(self, number):
        os.killpg(self.process.pid, number)


@contextlib.contextmanager
def actor(socket, code, prefix=()):
    """Runs `code` with a `client`. It speaks with `print`, and waits for `go_on` with `input`."""
    command = [*prefix, sys.executable, "-uc", PRELUDE + textwrap.dedent(code), str(socket)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield Actor(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


PAUSED_WRITER = """
    (span,) = client.reserve([8 * MIB])
    print("reserved")
    input()
    memoryview(span)[:] = payload(chain("slow", 1)[0], 8 * MIB)
    print(client.commit(chain("slow", 1), [span]))
    input()
"""
