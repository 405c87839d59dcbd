"""The self-test's own sidecar, which shares nothing with any other on the machine."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import kvsidecar

_START_SECONDS = 60


class CannotRun(Exception):
    """The machine lacks something that every check needs."""


class OwnSidecar:
    def __init__(self, size: int) -> None:
        # The first is where `pip install --target` puts it, as in the sidecar's image.
        places = [str(Path(__file__).parents[2] / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path()]
        command = shutil.which("kvsidecar", path=os.pathsep.join(places))
        if command is None:
            raise CannotRun("the command `kvsidecar` is not on the PATH: install the whole wheel")
        self._command = command
        self.size = size
        self._directory = Path(tempfile.mkdtemp(prefix="kvsidecar-selftest-", dir="/dev/shm"))
        self.socket = str(self._directory / "socket")
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Returns once the whole pool has memory."""
        flags = ["--socket", self.socket, "--pool", str(self._directory / "pool"), "--size", str(self.size)]
        # The user's settings might name a tier that others use.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVSIDECAR_")}
        log = self._directory / "log"
        with log.open("wb") as output:
            command = [self._command, "serve", *flags, "--http", "off"]
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_whole():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise CannotRun(f"the sidecar did not start:\n{log.read_text(encoding='utf-8').strip()}")
            time.sleep(0.01)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _is_whole(self) -> bool:
        try:
            with kvsidecar.Client(self.socket, strict=True, timeout=0.2, populate=False) as client:
                return bool(client.stats()["capacity_bytes"] == self.size)
        except kvsidecar.Unavailable:
            return False

    def __enter__(self) -> "OwnSidecar":
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        shutil.rmtree(self._directory)
