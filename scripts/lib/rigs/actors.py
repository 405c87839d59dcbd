"""Clients in processes of their own, to pause and kill."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Sequence

PRELUDE = """
import os, signal, sys, kvsidecar
from rigs.chunks import *
client = kvsidecar.Client(sys.argv[1], strict=True, timeout=20)
"""


class Actor:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def hear(self) -> str:
        assert self.process.stdout is not None
        return str(self.process.stdout.readline()).strip()

    def go_on(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def send(self, number: signal.Signals) -> None:
        os.killpg(self.process.pid, number)


@contextlib.contextmanager
def actor(socket: object, code: str, prefix: Sequence[str] = ()) -> Iterator[Actor]:
    """Runs `code` with a `client`. It speaks with `print`, and waits for `go_on` with `input`."""
    command = [*prefix, sys.executable, "-uc", PRELUDE + textwrap.dedent(code), str(socket)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command,
        env=environment,
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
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
