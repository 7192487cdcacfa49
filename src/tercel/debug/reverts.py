"""Puts a known bug back, in memory, so that the real code needs no switch for the bug."""

import importlib
import inspect
import logging
import os
import subprocess
import sys
from functools import reduce
from pathlib import Path
from types import CodeType
from typing import Any

from tercel.core.errors import LoadError
from tercel.debug.registry import REVERTS, Revert

VARIABLE = "TERCEL_DEBUG_REVERT"
_TESTS_FAILED = 1  # pytest's exit status; a missing test or a broken import gives another


def apply_from_environment() -> None:
    """Apply the revert that the environment names, if any. Every process calls this before it does any work."""
    if name := os.environ.get(VARIABLE):
        revert = next((revert for revert in REVERTS if revert.name == name), None)
        if revert is None:
            known = ", ".join(revert.name for revert in REVERTS)
            raise LoadError(f"{VARIABLE}={name!r} is unknown; the known reverts are {known}")
        apply(revert)


def apply(revert: Revert) -> None:
    """Patch the revert's function. Swapping the code object reaches every module that has imported the function."""
    module, _, qualified_name = revert.function.partition(":")
    try:
        function: Any = reduce(getattr, qualified_name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise LoadError(f"the revert {revert.name} no longer applies: {error}") from error
    if getattr(function, "reverted", None) == revert.name:
        return
    lines, first_line = inspect.getsourcelines(function)
    source = "".join(lines)
    count = source.count(revert.anchor)
    if count != 1:
        raise LoadError(f"the revert {revert.name} no longer applies: {revert.function} has its anchor {count} times")
    # A method's source is indented, so it compiles only inside a block. The blank lines keep the line numbers right.
    block = "if True:" if source[0] == " " else ""
    patched = block + "\n" * (first_line - 1) + source.replace(revert.anchor, revert.replacement)
    constants = compile(patched, function.__code__.co_filename, "exec").co_consts
    function.__code__ = next(
        code for code in constants if isinstance(code, CodeType) and code.co_name == function.__name__
    )
    function.reverted = revert.name
    logging.getLogger("tercel").critical(
        "%s=%s: THIS PROCESS HAS A KNOWN BUG PUT BACK ON PURPOSE. %s", VARIABLE, revert.name, revert.bug
    )


def check_guard(revert: Revert) -> str | None:
    """Run the guard test without the revert and with it. Return what is wrong, if anything."""
    if not Path(revert.guard.partition("::")[0]).exists():
        raise LoadError("the guards are tests: run this in the root of a Tercel checkout")
    for name, expected in (("", 0), (revert.name, _TESTS_FAILED)):
        command = [sys.executable, "-m", "pytest", "-q", "-x", revert.guard]
        run = subprocess.run(command, env={**os.environ, VARIABLE: name}, capture_output=True, text=True, check=False)
        if run.returncode != expected:
            should = "fail with the revert" if name else "pass without the revert"
            return f"the guard should {should}, but pytest exited with {run.returncode}\n{run.stdout}{run.stderr}"
    return None
