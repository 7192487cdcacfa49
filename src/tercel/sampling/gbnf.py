"""Converts GBNF to Lark. llguidance's converter is Python and quadratic, so long grammars go to a child process."""

import json
import re
import subprocess
import sys
from contextlib import suppress

from tercel.core.children import exit_with_parent, start_child
from tercel.core.deadline import Deadline
from tercel.core.errors import RequestError

_LONGEST_IN_PROCESS = 1024  # characters; these take a few milliseconds, and starting a child takes 0.1 s


def gbnf_as_lark(gbnf: str, deadline: Deadline) -> str:
    """Convert a grammar, or raise `ValueError` if it is not valid. A grammar that is already Lark is unchanged."""
    if len(gbnf) <= _LONGEST_IN_PROCESS:
        return _convert(gbnf)
    try:  # a new session keeps Ctrl-C from the child, since the server finishes its open requests after Ctrl-C
        child = start_child(__name__, stdout=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        raise RequestError(f"cannot start the process that converts a long ebnf: {error}") from None
    assert child.stdin is not None
    assert child.stdout is not None
    deadline.on_expiry(child.kill)
    reply = b""
    with suppress(BrokenPipeError), child:
        child.stdin.write(json.dumps(gbnf).encode() + b"\n")
        child.stdin.flush()
        reply = child.stdout.readline()
    deadline.check()
    if not reply.endswith(b"\n"):
        raise RequestError("the process that converts a long ebnf has died")
    lark, cause = json.loads(reply)
    if cause:
        raise ValueError(cause)
    return str(lark)


def _convert(gbnf: str) -> str:
    from llguidance import grammar_from

    try:
        return grammar_from("ebnf", _below_new_root(gbnf))
    except ValueError:
        grammar_from("ebnf", gbnf)  # raises an error that quotes the grammar as the user wrote it
        raise


def _below_new_root(gbnf: str) -> str:
    """Put a GBNF grammar's root below a new root.

    llguidance makes a greedy lexeme of each rule without recursion, except the root. A rule `[a-z]+` then swallows the
    "s" that the root wants next. Below a new root, a grammar without recursion is one lexeme, which matches exactly.
    """
    renamed, found = re.subn(r"(?m)^([ \t]*)root(?=[ \t]*::=)", r"\1root-as-given", gbnf)
    return f"{renamed}\nroot ::= root-as-given\n" if found else gbnf


def _run_child() -> None:
    gbnf = json.loads(sys.stdin.readline())
    exit_with_parent()
    try:
        reply = (_convert(gbnf), "")
    except ValueError as error:
        reply = ("", str(error))
    print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _run_child()
