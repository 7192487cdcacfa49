"""Child processes that end with their parent: each exits when its standard input closes."""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any


def start_child(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run a module of this Python as a child. `options` are those of `subprocess.Popen`."""
    return subprocess.Popen([sys.executable, "-P", "-m", module, *arguments], stdin=subprocess.PIPE, **options)


def exit_with_parent(clean_up: Callable[[], object] = lambda: None) -> None:
    """In a child: exit as soon as the parent closes our standard input, by choice or by dying."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        clean_up()
        os._exit(0)

    # The parent may have died while we were importing. What the caller does next could hold the GIL while it waits for
    # that parent, and the thread would never get to run.
    already_closed, _, _ = select.select([sys.stdin], [], [], 0)
    if already_closed:
        watch()
    threading.Thread(target=watch, daemon=True).start()
