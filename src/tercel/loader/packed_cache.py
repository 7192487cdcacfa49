"""Quantised matrices kept on disk, so that a second start need not quantise again.

There is one file for each matrix: a header, then the backend's packed bytes. A file that is stale, damaged or of
another version is simply a miss, and is written anew.
"""

import logging
import os
import struct
import tempfile
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tercel.loader.checkpoint import Checkpoint

FORMAT_VERSION = 1
_MAGIC = b"TERCELPK"
# Magic, version, the identity of the source files and layout, the digest of the source tensors, a checksum.
_HEADER = struct.Struct("<8sQ16s16s16s")


class PackedCache:
    def __init__(self, checkpoint: Checkpoint, fmt: str, layout: str) -> None:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tercel" / "packed"
        self.folder = root / f"{xxhash.xxh3_64_hexdigest(bytes(checkpoint.folder.resolve()))}-{fmt}"
        # The change time moves even when a copy keeps the size and the modification time.
        files = [(file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in checkpoint.files]
        self._identity = xxhash.xxh3_128_digest(repr((layout, files)).encode())
        self._writable = True

    def read(self, key: bytes) -> tuple[NDArray[np.uint8], bytes] | None:
        """The packed bytes, and the digest of the tensors that they came from."""
        try:
            content = np.fromfile(self._path(key), np.uint8)
            magic, version, identity, digest, checksum = _HEADER.unpack_from(content.data)
        except (OSError, struct.error):
            return None
        packed = content[_HEADER.size :]
        if (magic, version, identity) != (_MAGIC, FORMAT_VERSION, self._identity):
            return None
        return (packed, digest) if checksum == _checksum(key, digest, packed) else None

    def write(self, key: bytes, packed: NDArray[np.uint8], digest: bytes) -> None:
        if not self._writable:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                draft = Path(scratch) / "matrix"
                with draft.open("wb") as file:
                    file.write(
                        _HEADER.pack(_MAGIC, FORMAT_VERSION, self._identity, digest, _checksum(key, digest, packed))
                    )
                    file.write(packed.data)
                draft.replace(self._path(key))
        except OSError as error:
            self._writable = False
            logging.getLogger("tercel").warning("Quantised weights are not cached in %s: %s", self.folder, error)

    def _path(self, key: bytes) -> Path:
        return self.folder / xxhash.xxh3_64_hexdigest(key)


def _checksum(key: bytes, digest: bytes, packed: NDArray[np.uint8]) -> bytes:
    return xxhash.xxh3_128_digest(packed.data, xxhash.xxh3_64_intdigest(key + digest))
