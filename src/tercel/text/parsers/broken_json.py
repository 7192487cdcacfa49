"""Turns the arguments of an earlier tool call into an object, even if they are cut off or are not JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

# A bracket, a comma, or a string that may be cut off. Group 1 is the string up to its closing quote or a broken escape.
_PART = re.compile(r'("(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])*+)(?:"|.*)|[][{},]', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}
_MAX_DEPTH = 64


def arguments_object(arguments: object) -> dict[str, Any]:
    """Decode JSON text, and close it if it was cut off. A value that is no object becomes {"arguments": value}."""
    value = arguments
    for _ in range(2):  # some servers encode twice
        if isinstance(value, str):
            value = _decoded(value) if value.strip() else None
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": value}


def _decoded(text: str) -> object:
    for candidate in _completions(text):
        try:
            value = json.loads(candidate, strict=False)
            # The cut may have split a surrogate pair, and a prompt cannot hold a lone surrogate.
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError):
            continue
    return text


def _completions(text: str) -> Iterator[str]:
    """Yield the text, the text with its open strings and brackets closed, and that without its last member."""
    yield text
    closers = ""
    whole = text
    last_member = (0, "")  # where it starts, and the brackets that are open there
    for part in _PART.finditer(text):
        if len(closers) > _MAX_DEPTH:
            return
        if part[1] is not None:
            if part.end() == len(text):
                whole = text[: part.end(1)] + '"'
        elif part[0] in _CLOSERS:
            closers = _CLOSERS[part[0]] + closers
            last_member = (part.end(), closers)
        elif part[0] == ",":
            last_member = (part.start(), closers)
        else:
            closers = closers[1:]
    if closers:
        yield whole + closers
        yield text[: last_member[0]] + last_member[1]
