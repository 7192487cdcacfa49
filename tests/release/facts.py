"""What a release offers, as short lines of text under a subject: `{"GET /health": ["status: 200"]}`.

A later release may add facts, and must keep every pinned one.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

PINNED = Path(__file__).parent / "pinned"
RELEASES = sorted(folder.name for folder in PINNED.glob("*/"))  # each is named after its commit
PORTABLE_ISA = "portable"  # the kernels that every machine has

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "object"}
# Programs branch on the values of these keys.
_CONSTANTS = {"object", "type", "role", "finish_reason", "code", "retryable", "owned_by", "status", "format_version"}


def command(*arguments):
    return [sys.executable, "-m", "tercel", *map(str, arguments)]


def tercel(*arguments, env=None, cwd=None):
    """Run the command to its end."""
    env = os.environ | (env or {})
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=env, cwd=cwd, timeout=300)


def shape(value, path=""):
    """The path and type of each part of a JSON value. A null has no type, so a later release may fill it in."""
    if value is None:
        return {path}
    is_constant = path.rpartition(".")[2] in _CONSTANTS and not isinstance(value, dict)
    facts = {f"{path or 'body'}: {json.dumps(value) if is_constant else _KINDS[type(value)]}"}
    if isinstance(value, list | dict) and value:
        facts.clear()  # the paths of its parts say what it is
    if isinstance(value, list):
        for item in value:
            facts |= shape(item, f"{path}[]")
    elif isinstance(value, dict):
        keys_are_tokens = path.endswith("logprobs.top_logprobs[]")
        for key, item in value.items():
            facts |= shape(item, f"{path}.{'*' if keys_are_tokens else key}".removeprefix("."))
    return facts


def read_pinned(release, name):
    return json.loads((PINNED / release / f"{name}.json").read_text())


def _starts(fact):
    """What a fact implies: `a[].b: string` gives `a`, `a: list`, `a[]`, `a[]: object` and `a[].b`."""
    for mark in re.finditer(r"\[\]|\.|: ", fact):
        start = fact[: mark.start()]
        yield start
        if mark[0] == ": ":
            return
        yield f"{start or 'body'}: {'list' if mark[0] == '[]' else 'object'}"


def assert_kept(pinned, today):
    lost = []
    for subject, facts in pinned.items():
        offered = set(today.get(subject, ()))
        # A null or an empty container is kept by whatever has been put in its place.
        offered |= {start for fact in offered for start in _starts(fact)}
        lost += [f"{subject} -> {fact}" for fact in facts if fact not in offered]
    assert pinned
    assert not lost, "the release had these, and today's code does not:\n" + "\n".join(lost)
