"""Reads the text that a user hands to a command, in a file or on standard input."""

import io
import sys
from pathlib import Path
from typing import TextIO

from tercel.core.errors import TercelError

STANDARD_INPUT = "-"


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise TercelError("standard input is closed")
    return sys.stdin


def display_name(path: str | Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def read_user_text(path: str | Path) -> str:
    """The UTF-8 text of a file, without a byte order mark, and with its lines ending in a line feed."""
    name = display_name(path)
    try:
        data = standard_input().buffer.read() if str(path) == STANDARD_INPUT else Path(path).read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise TercelError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise TercelError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise TercelError(f"{name} has a NUL character, as UTF-16 and binary files do; save it as UTF-8 text")
    return text
