"""Each way to install, from a copy of the sources into a fresh environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import kvsidecar
from rigs.harness import BINARY, ROOT, free_port, running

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

    def borrow_engines(self, prefix):
        """Their environment holds nothing of ours."""
        engines = Path(sysconfig.get_path("purelib"))
        assert not list(engines.glob("kvsidecar*"))
        (next(prefix.glob("lib/*/site-packages")) / "engines.pth").write_text(str(engines))

    def run_demo(self, prefix):
        self.borrow_engines(prefix)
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


def commands(page):
    """The shell blocks of a page, as one script."""
    return "".join(re.findall(r"(?ms)^```sh\n(.*?)^```$", (ROOT / page).read_text()))


def test_the_first_pages_commands_end_with_a_hit_under_the_served_name(machine, make_sidecar):
    prefix = machine.home / "first-page"
    venv.create(prefix, symlinks=True, with_pip=True)
    machine.borrow_engines(prefix)
    (prefix / "bin/vllm").write_text(f"#!{prefix}/bin/python\n" + Path(shutil.which("vllm")).read_text())
    (prefix / "bin/vllm").chmod(0o755)
    # Only the addresses differ from a reader's, so that other tests can run beside this one.
    paths = make_sidecar()
    script = f"cd '{machine.sources}'\n" + commands("docs/getting-started.md").replace(
        "8000", str(free_port())
    )
    variables = {"KVSIDECAR_SOCKET": paths.socket, "KVSIDECAR_POOL": str(paths.pool), "KVSIDECAR_HTTP": "off"}
    variables |= {"PYTHONPATH": os.environ["KVSIDECAR_DEV_TRITON"], "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    variables = machine.environment | variables | {"PATH": f"{prefix}/bin:{machine.environment['PATH']}"}
    with running(["bash", "-e", "-c", script], machine.home / "log", **variables) as shell:
        status = shell.wait()
    output = (machine.home / "log").read_text()
    assert status == 0, output + "".join(log.read_text() for log in machine.sources.glob("*.log"))
    expected = re.findall(r'"cached_tokens":\d+', (ROOT / "docs/getting-started.md").read_text())
    assert re.findall(r'"cached_tokens":\d+', output) == expected and expected[-1] != '"cached_tokens":0'
    assert re.search(r"(?m)^smol +[1-9].* [1-9]\d*(\.\d)?% ", output), output
    assert float(re.search(r"saved +([\d.]+) s", output)[1]) > 0, output


def test_the_readmes_commands_are_the_first_pages_or_the_scripts_that_ci_runs():
    def words(script):
        return " ".join(re.sub(r"#.*", "", script).split())

    others = [
        line
        for line in commands("README.md").splitlines()
        if not line.startswith(("scripts/demo", "scripts/test"))
    ]
    assert [line for line in others if words(line) not in words(commands("docs/getting-started.md"))] == []


def test_the_demo_says_what_it_downloads_and_uses_the_torch_that_is_there(tmp_path):
    (tmp_path / "prompt.txt").write_text(
        "The keeper lit the lamp at dusk. " * 4 + "What did the keeper light?"
    )
    demo = [ROOT / "scripts/demo", "--prompt-file", tmp_path / "prompt.txt", "--size", "64MiB"]
    result = subprocess.run(
        demo, env=os.environ | {"KVSIDECAR_DEV_CACHE": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.stdout.count(": yes\n") == 3, result.stdout + result.stderr
    assert "downloads" in result.stderr.splitlines()[0] and "no PyTorch" in result.stderr
    assert not list(tmp_path.glob("demo-*/lib/*/site-packages/torch"))


@pytest.mark.slow
def test_a_wheel_built_from_the_source_distribution_runs_the_demo(machine):
    machine.run("uv", "build", "--native-tls", "--python", sys.executable, "-o", "dist", machine.sources)
    (wheel,) = machine.home.glob("dist/kvsidecar-*-cp3*-abi3-*.whl")
    prefix = machine.pip_install("from-wheel", wheel)
    (licence,) = prefix.glob("lib/*/site-packages/kvsidecar-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()
    machine.run_demo(prefix)


@pytest.mark.slow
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
