"""The commands that packaging and containers rely on."""

import signal
import subprocess

import pytest

import kvsidecar
from rigs.harness import BINARY


def run(*arguments, **environment):
    return subprocess.run([BINARY, *arguments], capture_output=True, text=True, env=environment, timeout=60)


def test_the_command_and_the_shim_give_the_same_version():
    assert run("--version").stdout == f"kvsidecar {kvsidecar.__version__}\n"


def test_only_a_sidecar_that_answers_is_healthy(make_sidecar):
    sidecar = make_sidecar()

    def complaint():
        result = run("health", KVSIDECAR_SOCKET=sidecar.socket)
        assert result.returncode == bool(result.stderr)
        return result.stderr

    assert "no sidecar is listening" in complaint()
    sidecar.start()
    assert complaint() == ""
    sidecar.send(signal.SIGSTOP)
    assert "did not answer" in complaint()
    sidecar.send(signal.SIGCONT)
    assert complaint() == ""
    sidecar.stop()
    assert "no sidecar is listening" in complaint()


@pytest.mark.parametrize(
    ("words", "completion"), [("kvsidecar hea", "health"), ("kvsidecar serve --page", "--page-size")]
)
def test_bash_completes_commands_and_flags(words, completion):
    *_, previous, current = words.split()
    script = f"""{run("completions", "bash").stdout}
        COMP_WORDS=({words}) COMP_CWORD={words.count(" ")}
        _kvsidecar kvsidecar {current} {previous}
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash"], input=script, text=True).strip() == completion


def test_an_unknown_shell_is_refused_with_the_known_ones():
    result = run("completions", "csh")
    assert result.returncode == 2 and "zsh" in result.stderr and "fish" in result.stderr
    assert "#compdef kvsidecar" in run("completions", "Zsh").stdout
