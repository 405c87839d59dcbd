"""Registers the pool from several processes at once, as an engine's ranks do. Each runs this module."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from kvsidecar import Client


class Rank:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout

    def hear(self) -> list[str]:
        if not (line := self._output.readline()):
            raise ChildProcessError("a process that was to register the pool has ended")
        return line.split()

    def begin(self) -> None:
        print(file=self._input, flush=True)

    def result(self) -> tuple[int, float]:
        """The bytes that it has registered, and the seconds that this took."""
        registered, seconds = self.hear()
        return int(registered), float(seconds)


@contextlib.contextmanager
def started(socket: str, devices: Sequence[int | None]) -> Iterator[list[Rank]]:
    """A process for each, with its CUDA context made. It keeps what it registers until the block ends."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for device in devices:
            command = [sys.executable, "-m", __name__, socket, *([] if device is None else [str(device)])]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(Rank(process))
        for rank in ranks:
            rank.hear()
        yield ranks


def _register(socket: str, device: int | None) -> None:
    if device is not None:
        import torch

        torch.zeros(1, device=f"cuda:{device}").item()
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    with Client(socket, strict=True, timeout=20, cuda_device=device) as client:
        print(client._connection.registered_bytes(), time.perf_counter() - start, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _register(sys.argv[1], next(map(int, sys.argv[2:]), None))
