"""Gives a model's text files (config, tokenizer and templates) as a folder, whether it is a folder or a GGUF file.

A GGUF file's are written to the cache once, since building a tokenizer takes seconds, and Dynamo needs real files.
"""

import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from tercel.core.numerics import NUMERICS_HASH
from tercel.core.run_folder import RunFolder
from tercel.core.user_cache import cache_folder
from tercel.loader.folders import read_json
from tercel.loader.gguf.parts import find_parts

FORMAT_VERSION = 1
_CHECKSUM = "checksum"


def is_gguf(source: Path) -> bool:
    """Whether a path that `find_model` returned is a GGUF file. The only other thing that it returns is a folder."""
    return source.is_file()


def config_file(source: Path) -> Path:
    """The file to name in an error about a model's config."""
    return source if is_gguf(source) else source / "config.json"


def read_settings(source: Path) -> dict[str, Any]:
    """Read a model's config.json."""
    return read_json(metadata_folder(source) / "config.json")


def metadata_folder(source: Path) -> Path:
    """The folder with a model's config, tokenizer and chat template."""
    if not is_gguf(source):
        return source
    parts = find_parts(source)
    # The change time moves even when a copy keeps the size and the modification time.
    files = [(str(part.resolve()), part.stat().st_size, part.stat().st_ctime_ns) for part in parts]
    name = f"{parts[0].name[:50]}-{xxhash.xxh3_64_hexdigest(repr((files, NUMERICS_HASH)).encode())}"
    root = cache_folder(f"gguf-v{FORMAT_VERSION}")
    try:
        return _filled(root / name, source)
    except OSError:  # the cache is not writable
        return _filled(_temporary_root().path / name, source)


@cache
def _temporary_root() -> RunFolder:
    """A stand-in for the cache, which is removed when the process ends."""
    return RunFolder()


def _filled(folder: Path, gguf: Path) -> Path:
    """Write a GGUF file's text files to the folder, unless they are there and match their checksum.

    Several processes may do this at once, since each replaces a file atomically with the same content.
    """
    with suppress(OSError):
        if (folder / _CHECKSUM).read_bytes() == _checksum(folder):
            return folder

    from tercel.loader.gguf.model import text_files

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        files = {name: text.encode() for name, text in text_files(gguf).items()}
        for name, content in (files | {_CHECKSUM: _digest(files)}).items():
            unfinished = Path(scratch, "file")
            unfinished.write_bytes(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(folder / name)
    for name in _names(folder) - files.keys():  # a stray file would fail the check every time
        (folder / name).unlink(missing_ok=True)
    return folder


def _checksum(folder: Path) -> bytes:
    return _digest({name: (folder / name).read_bytes() for name in _names(folder)})


def _names(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - {_CHECKSUM}


def _digest(files: dict[str, bytes]) -> bytes:
    listing = [(name, xxhash.xxh3_64_hexdigest(content)) for name, content in sorted(files.items())]
    return xxhash.xxh3_64_hexdigest(repr(listing).encode()).encode()
