"""`top` and `stats` as people read them."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import termios

import pytest

from observed import AWKWARD, engine, recorded
from rigs.chunks import KIB, chain, store
from rigs.harness import BINARY, eventually


class Terminal:
    def __init__(self, keyboard, line, process):
        self.keyboard, self.line, self.process, self.output = keyboard, line, process, b""

    def expect(self, text):
        """Waits for more output that has this in it."""
        start = len(self.output)

        def has_appeared():
            while select.select([self.keyboard], [], [], 0)[0]:
                self.output += os.read(self.keyboard, 1 << 16)
            return text in self.output[start:]

        eventually(has_appeared, 60)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.line, (rows, columns))


@contextlib.contextmanager
def top(sidecar):
    keyboard, line = pty.openpty()
    termios.tcsetwinsize(line, (24, 80))
    command = ["setsid", "--ctty", BINARY, "top", "--socket", sidecar.socket]
    with subprocess.Popen(command, stdin=line, stdout=line, stderr=line) as process:
        try:
            yield Terminal(keyboard, line, process)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(line)


@pytest.mark.parametrize("command", ["top", "stats"])
def test_a_pipe_gets_one_frame_in_which_a_clients_text_is_only_text(sidecar, command):
    with engine(sidecar, model=AWKWARD) as client, engine(sidecar, model=AWKWARD, dtype="\x9b2J"):
        store(client, chain("a", 3), 64 * KIB)
        client.lookup(chain("a", 4))
        client.lookup(chain("a", 4))
        recorded(sidecar)
        text = sidecar.run(command)
    assert all(line.isprintable() for line in text.split("\n"))
    expected = {
        "top": [
            r"tokens hit +75.0%",
            r"reuse +50.0%",
            r"never seen .* 2",
            r"128.0 MiB .* 50.0%",
            r"dtype is",
        ],
        "stats": [
            r"hit_tokens +96",
            r"reuse_rate +50%",
            r"never_seen +2",
            r"128.0 MiB hit_rate=50%",
            '"dtype"',
        ],
    }
    assert [pattern for pattern in expected[command] if not re.search(pattern, text)] == [], text


def test_top_follows_a_resize_and_a_restart(sidecar):
    with top(sidecar) as terminal:
        terminal.expect(b"Lookups")
        terminal.resize(3, 10)
        terminal.expect(b"\x1b[2J")
        terminal.resize(40, 120)
        terminal.expect(b"Lookups")
        sidecar.stop()
        terminal.expect(b"listening")
        with sidecar.start().client(model="after\x1b]0;x\x07") as client:
            client.lookup(chain("a", 1))
            terminal.expect(b"Models")
        os.write(terminal.keyboard, b"q")
        terminal.expect(b"\x1b[?1049l")
        assert terminal.process.wait(30) == 0 and b"\x1b]" not in terminal.output


@pytest.mark.parametrize("ending", [b"\x03", signal.SIGTERM])
def test_top_restores_the_terminal_even_while_the_sidecar_is_frozen(sidecar, ending):
    with top(sidecar) as terminal:
        terminal.expect(b"Lookups")
        assert not termios.tcgetattr(terminal.keyboard)[3] & termios.ECHO
        sidecar.send(signal.SIGSTOP)
        if isinstance(ending, bytes):
            os.write(terminal.keyboard, ending)
        else:
            terminal.process.send_signal(ending)
        terminal.process.wait(30)
        terminal.expect(b"\x1b[?1049l")
        assert b"\x1b[?25h" in terminal.output and termios.tcgetattr(terminal.keyboard)[3] & termios.ECHO
