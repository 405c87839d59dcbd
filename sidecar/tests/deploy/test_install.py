"""Each way to install, from a copy of the sources into a fresh environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import kvsidecar
from rigs.harness import BINARY, ROOT

# Each install reuses the compiled dependencies. Our own crates compile quickly only without optimisation.
CARGO_CONFIG = "[profile.release.package]\n" + "".join(
    f"{crate}.opt-level = 0\n"
    for crate in ("kvsidecar", "kvsidecar-client", "kvsidecar-protocol", "kvsidecar-shim")
)
VERSION = f"kvsidecar {kvsidecar.__version__}\n"


class Machine:
    """A directory to work in, and variables that lead to nothing in the checkout."""

    def __init__(self, home):
        self.home, self.sources = home, home / "the sources"
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name != "PYTHONPATH" and not name.startswith("KVSIDECAR")
        }
        path = [entry for entry in os.get_exec_path() if not Path(entry, "kvsidecar").exists()]
        self.environment |= {
            "PATH": ":".join(path),
            "TMPDIR": str(home),
            "CARGO_TARGET_DIR": str(home / "target"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def run(self, *command, within=None):
        environment = dict(self.environment)
        if within:
            environment["PATH"] = f"{within}/bin:{environment['PATH']}"
        result = subprocess.run(command, cwd=self.home, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pip_install(self, name, requirement):
        prefix = self.home / name
        venv.create(prefix, symlinks=True)
        self.run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", requirement)
        assert (prefix / "bin/kvsidecar").read_bytes()[:4] == b"\x7fELF"
        assert self.run("kvsidecar", "--version", within=prefix) == VERSION
        shim = self.run("python", "-c", "import kvsidecar; print(kvsidecar._core.__file__)", within=prefix)
        assert Path(shim).is_relative_to(prefix)
        return prefix

    def run_demo(self, prefix):
        """Borrows torch and transformers from the engines' environment, which holds nothing of ours."""
        engines = Path(sysconfig.get_path("purelib"))
        assert not list(engines.glob("kvsidecar*"))
        (next(prefix.glob("lib/*/site-packages")) / "engines.pth").write_text(str(engines))
        prompt = self.home / "prompt.txt"
        prompt.write_text("The keeper lit the lamp at dusk. " * 4 + "What did the keeper light?")
        demo = [self.sources / "examples/demo.py", "--prompt-file", prompt, "--size", "64MiB"]
        assert self.run("python", *demo, within=prefix).count(": yes\n") == 3


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("install"))
    home, sources = machine.home, machine.sources
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (sources / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, sources / name)
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--message", "Copy the working tree"]):
        machine.run(*git, *step)

    (home / ".cargo").mkdir()
    (home / ".cargo/config.toml").write_text(CARGO_CONFIG)
    (home / "target/release").mkdir(parents=True)
    built = [Path(BINARY).with_name(name) for name in (".fingerprint", "build", "deps")]
    machine.run("cp", "--archive", "--reflink=auto", *built, home / "target/release")
    yield machine
    shutil.rmtree(home)


@pytest.mark.slow
def test_a_wheel_built_from_the_source_distribution_runs_the_demo(machine):
    machine.run("uv", "build", "--native-tls", "--python", sys.executable, "-o", "dist", machine.sources)
    (wheel,) = machine.home.glob("dist/kvsidecar-*-cp311-abi3-*.whl")
    prefix = machine.pip_install("from-wheel", wheel)
    (licence,) = prefix.glob("lib/*/site-packages/kvsidecar-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()
    machine.run_demo(prefix)


def test_an_install_from_a_git_url_runs_the_demo(machine):
    machine.run_demo(machine.pip_install("from-git", f"git+{machine.sources.as_uri()}"))


@pytest.mark.slow
def test_the_shims_folder_installs_the_command_too(machine):
    machine.pip_install("from-folder", f"git+{machine.sources.as_uri()}#subdirectory=shim-python")


@pytest.mark.slow
def test_cargo_installs_the_command_from_a_git_url(machine):
    prefix = machine.home / "from-cargo"
    url = machine.home / f"kvsidecar-test-{os.getpid()}"
    url.symlink_to(machine.sources)
    install = ["cargo", "install", "--locked", "--git", url.as_uri(), "--root", prefix]
    try:
        machine.run(*install, "--config", machine.home / ".cargo/config.toml")
    finally:
        for clone in Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")).glob(f"git/*/{url.name}-*"):
            shutil.rmtree(clone)
    assert [path.name for path in prefix.glob("bin/*")] == ["kvsidecar"]
    assert machine.run("kvsidecar", "--version", within=prefix) == VERSION
