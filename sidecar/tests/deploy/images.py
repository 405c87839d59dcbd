"""Docker images that need no registry."""

import contextlib
import json
import re
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path

from rigs.harness import BINARY, ROOT

DOCKERFILE = ROOT / "sidecar/Dockerfile"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout.strip()


def inspect(name):
    return json.loads(run("docker", "inspect", name))[0]


class Images(contextlib.ExitStack):
    """Makes images under names of their own, and removes them on exit."""

    def __init__(self):
        super().__init__()
        # A build's earlier stages have no name, but inherit their base's label.
        self._label = f"kvsidecar-test={uuid.uuid4().hex}"
        self.callback(run, "docker", "image", "prune", "--force", f"--filter=label={self._label}")

    def _name(self):
        name = f"kvsidecar-test:{uuid.uuid4().hex}"
        self.callback(subprocess.run, ["docker", "rmi", "--force", name], capture_output=True)
        return name

    def load(self, files, *changes):
        """`files` maps each path in the image to a file or directory of this machine."""
        name = self._name()
        changes += (f"LABEL {self._label}",)
        command = ["docker", "import", *(f"--change={change}" for change in changes), "-", name]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as docker,
            tarfile.open(fileobj=docker.stdin, mode="w|") as archive,
        ):
            for path, source in files.items():
                archive.add(Path(source).resolve(), path, recursive=path != "/tmp")
        assert docker.returncode == 0
        return name

    def build(self, dockerfile, *flags, **arguments):
        name = self._name()
        flags += tuple(f"--build-arg={argument}={value}" for argument, value in arguments.items())
        run("docker", "build", "--force-rm", "--tag", name, "--file", "-", *flags, ROOT, input=dockerfile)
        return name

    def thin_base(self):
        """This machine's C library, and a few of its commands."""
        commands = "bash cat cp getconf grep ldd ln lscpu mkdir sh sort uname"
        programs = [BINARY, *map(shutil.which, commands.split())]
        files = {f"/bin/{Path(program).name}": program for program in programs[1:]}
        listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
        libraries = set(re.findall(r"(/\S+) \(0x", listing))
        libc = next(Path(library) for library in libraries if library.endswith("/libc.so.6"))
        for part in ["dl.so.2", "pthread.so.0", "resolv.so.2", "rt.so.1", "util.so.1", "mvec.so.1"]:
            libraries.add(str(libc.with_name(f"lib{part}")))
        files |= {path: path for path in [*libraries, "/tmp", "/etc/ssl/certs/ca-certificates.crt"]}
        return self.load(files)

    def sidecar(self, package=None):
        """The Dockerfile's image, with an installed wheel or the checkout's build in place of a new one."""
        built = {
            "/opt/kvsidecar/kvsidecar": ROOT / "shim-python/kvsidecar",
            "/opt/kvsidecar/bin/kvsidecar": BINARY,
        }
        contents = self.load({"/opt/kvsidecar": package} if package else built)
        stage = f"FROM {self.thin_base()} AS wheel\nCOPY --from={contents} /opt /opt\n\n"
        dockerfile, count = re.subn(r"(?ms)^FROM \S+ AS wheel\n.*?\n\n", stage, DOCKERFILE.read_text())
        assert count == 1
        return self.build(dockerfile, "--target=sidecar")
