"""`tercel chat`, through pipes and on a real terminal."""

import contextlib
import fcntl
import os
import re
import select
import signal
import subprocess
import sys
import termios

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app
from tercel.cli.terminal import harmless
from tercel.core.errors import RequestError
from tests.support.server import SMALL_MODEL
from tests.support.thinking_model import THOUGHT, write_thinking_model

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FIGURES = r"(\d+) of (\d+) prompt tokens cached"
NOISE = ("--temperature", 1e6, "--seed", 3, "--max-tokens", 300)  # at this heat, the seed alone picks the bytes


def chat(model, text, *flags):
    line = ["chat", model, "--no-speculative-adaptive", *flags]
    return CliRunner().invoke(app, list(map(str, line)), text, catch_exceptions=False)


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor = descriptor
        self.process = process
        self._unread = b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def read_until(self, pattern):
        """Match what has been shown since the last match."""
        while not (match := re.search(pattern.encode(), self._unread, re.DOTALL)):
            assert select.select([self.descriptor], [], [], 120)[0], self._unread
            self._unread += os.read(self.descriptor, 4096)
        self._unread = self._unread[match.end() :]
        return match


def take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it, and children inherit that


@contextlib.contextmanager
def on_terminal(*arguments):
    """Run the command with a terminal that controls it, so that a typed Ctrl-C is a signal."""
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "tercel", *map(str, arguments), "--no-speculative-adaptive"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=take_the_terminal,
    )
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_conversation_on_a_terminal():
    with on_terminal("chat", SMALL_MODEL, "--temperature", 0, "--context-length", 160) as terminal:

        def say(keys, pattern):
            terminal.read_until("> ")
            terminal.type(keys)
            return terminal.read_until(pattern)

        paste = "\x1b[200~My name is Ada.\nWhat is the capital of France?\x1b[201~\r"
        first = say(paste, f"Paris.*?{FIGURES}")
        say("Write a very long story about a dragon.\r", r"dragon\.\r\n.*?(\w+ ){3}")
        terminal.type("\x03")
        stopped = terminal.read_until(f"Stopped.*?{FIGURES}")
        assert int(stopped[1]) > int(first[2]) - 16
        say("word " * 160 + "\r", "error: .*?/clear starts anew")
        after = say("Yes or no: is Paris in France?\r", FIGURES)
        assert int(after[1]) > int(stopped[2]) - 16
        terminal.read_until("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


def test_each_piped_line_is_a_turn_until_the_conversation_is_cleared(byte_model):
    text = "\ufeffHéllo\r\n\r\nHéllo\r\n/clear\r\nHéllo\r\n"
    run = chat(byte_model, text, "--system", "Be brief.", "--max-tokens", 4, "--temperature", 0)
    first, second, third = (int(total) for _, total in re.findall(FIGURES, run.stderr))
    assert second > first == third == len("s:Be brief.$u:Héllo$a:".encode())
    assert run.stderr.count("Cut off at the length limit") == 3


def test_a_piped_turn_that_fails_ends_the_command(byte_model):
    with pytest.raises(RequestError, match="context length"):
        chat(byte_model, "a" * 100, "--context-length", 64)


def test_reasoning_is_shown_apart(tmp_path):
    flags = ("--max-tokens", 6, "--temperature", 0, "--parse-special-tokens")
    run = chat(write_thinking_model(tmp_path), THOUGHT * 4, *flags)
    assert re.search(r"Thinking:\n ?green blue black\n", run.stderr)
    assert run.stdout.strip()
    assert "black" not in run.stdout


def test_the_models_control_characters_are_spelled_out(byte_model):
    template = "{{ messages[-1].content }}"
    answer = chat(byte_model, "Hi", *NOISE, "--chat-template", template)
    thought = chat(byte_model, "<think>", *NOISE, "--chat-template", template, "--reasoning-parser", "deepseek-r1")
    for shown in (answer.stdout, thought.stderr):
        assert "\\x1b" in shown
        assert not CONTROL.search(shown)


def test_generate_spells_them_out_on_a_terminal_only(byte_model):
    line = ["generate", byte_model, "Hi", "--raw", *NOISE]
    assert "\x1b" in CliRunner().invoke(app, list(map(str, line))).stdout
    with on_terminal(*line) as terminal:
        terminal.read_until(r"\\x1b")


def test_no_control_character_passes_but_tab_and_line_feed():
    assert not CONTROL.search(harmless("".join(map(chr, range(0x200)))))
    assert harmless("a\tb\r\n\x1b]0;é\x07\x9b2J") == "a\tb\n\\x1b]0;é\\x07\\x9b2J"
