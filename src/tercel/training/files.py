"""Files that are either whole or absent."""

import os
from pathlib import Path

from tercel.core.errors import TercelError


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace a file in one step. With `durable`, the file survives a power cut, and not just a crash."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise TercelError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
