"""Files that are either whole or absent."""

import os
from pathlib import Path

from tercel.core.errors import TercelError


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """`durable` holds against a power cut too, and not just against the end of this process."""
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
