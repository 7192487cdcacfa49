"""File helpers for a batch's output and its journal: locks, and appends that are written whole or not at all."""

import contextlib
import json
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from filelock import FileLock

from tercel.core.errors import TercelError


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def open_to_append(path: Path, permissions: int) -> FileIO:
    """Open a file, unbuffered, for reading and appending. `permissions` apply only if the file is created."""
    return FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, permissions))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a path against other runs. Raises `TimeoutError` at once if another run holds the lock."""
    lock_path = path.with_name(f".{path.name}.lock")
    with FileLock(lock_path, blocking=False):
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)


def append_whole(file: FileIO, content: bytes) -> None:
    """Add all of `content` to the end of the file, or none of it if the disk fills up."""
    written = 0
    try:
        while written < len(content):
            written += file.write(content[written:])
    except OSError:
        if written:
            file.truncate(file.tell() - written)
        raise


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a failure to write into an error that names the file."""
    try:
        yield
    except BrokenPipeError:  # the reader has left, as `head` does; Typer then exits without a traceback
        raise
    except OSError as error:
        raise TercelError(f"cannot write {path}: {error.strerror}") from None
