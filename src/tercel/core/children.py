"""Child processes that end with their parent, whose death closes their standard input."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any


def start_child(
    module: str, *arguments: str, pass_fds: Sequence[int] = (), **options: Any
) -> "subprocess.Popen[bytes]":
    """Run a module of this Python as a child, for as long as the result is kept. `options` are those of `Popen`."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    read_end, write_end = os.pipe()
    with open(read_end, "rb"), contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, write_end)
        child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[*pass_fds, read_end], **options)
        _kill_when_closed(read_end, child.pid)
        weakref.finalize(child, on_failure.pop_all().close).atexit = False  # exit handlers may still need the child
    return child


def _kill_when_closed(read_end: int, pid: int) -> None:
    """Have Linux kill a process when this pipe's write end closes, even if the process is stopped or stuck in the GIL.

    A write to the pipe would kill the process too, so the pipe is separate from its standard input. PR_SET_PDEATHSIG is
    not used, since it also fires when the thread that started the child ends.
    """
    if sys.platform == "linux":
        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def exit_with_parent() -> None:
    """In a child: exit as soon as the parent closes our standard input, by choice or by dying."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    # The parent may have died while we were importing. What the caller does next could hold the GIL while it waits for
    # that parent, and the thread would never get to run.
    already_closed, _, _ = select.select([sys.stdin], [], [], 0)
    if already_closed:
        watch()
    threading.Thread(target=watch, daemon=True).start()
