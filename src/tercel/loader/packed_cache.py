"""Quantised matrices kept on disk, so that a second start need not quantise again.

There is one file for each matrix: a header, then the backend's packed bytes. A file that is stale, damaged or of
another version is simply a miss, and is written anew.
"""

import errno
import logging
import shutil
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tercel.backends.base import Floats
from tercel.core.user_cache import cache_folder
from tercel.loader.checkpoint import Checkpoint

FORMAT_VERSION = 1
_LEAVE_FREE = 10**9  # bytes of disk, since Tercel may cache an int4 copy that the user never asked for
_MAGIC = b"TERCELPK"
# Magic, version, a hash of all that the packed bytes depend on, the digest of the source tensors, a checksum.
_HEADER = struct.Struct("<8sQ16s16s16s")


class PackedMatrix(NamedTuple):
    packed: NDArray[np.uint8]
    digest: bytes  # of the tensors that it came from


class PackedCache:
    """The cached matrices of one checkpoint in one format.

    A matrix's `key` names its file. The file is valid only for the same checkpoint files, quantiser and input gains.
    """

    def __init__(self, checkpoint: Checkpoint, fmt: str, quantizer: str) -> None:
        """`quantizer` changes whenever the same inputs would be packed into other bytes."""
        root = cache_folder("packed")
        self.folder = root / f"{xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))}-{fmt}"
        # The change time moves even when a copy keeps the size and the modification time.
        files = [(file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in checkpoint.files]
        self._sources = repr((quantizer, files)).encode()
        self._writable = True

    def read(self, key: bytes, gains: Floats | None) -> PackedMatrix | None:
        try:
            content = np.memmap(self._path(key), np.uint8, "r")  # a read would copy every byte once more
            magic, version, identity, digest, checksum = _HEADER.unpack_from(content.data)
        except (OSError, ValueError, struct.error):  # an empty file cannot be mapped
            return None
        if (magic, version, identity) != (_MAGIC, FORMAT_VERSION, self._identity(gains)):
            return None
        matrix = PackedMatrix(content[_HEADER.size :], digest)
        return matrix if checksum == _checksum(key, matrix) else None

    def write(self, key: bytes, gains: Floats | None, matrix: PackedMatrix) -> None:
        """Store a matrix. The first failure is logged, and ends all writing."""
        if not self._writable:
            return
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, self._identity(gains), matrix.digest, _checksum(key, matrix))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free - matrix.packed.nbytes < _LEAVE_FREE:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                unfinished = Path(scratch) / "matrix"
                with unfinished.open("wb") as file:
                    file.write(header)
                    file.write(matrix.packed.data)
                unfinished.replace(self._path(key))
        except OSError as error:
            self._writable = False
            logging.getLogger("tercel").warning("Quantised weights are not cached in %s: %s", self.folder, error)

    def _identity(self, gains: Floats | None) -> bytes:
        return xxhash.xxh3_128_digest(self._sources + (b"" if gains is None else gains.tobytes()))

    def _path(self, key: bytes) -> Path:
        return self.folder / xxhash.xxh3_64_hexdigest(key)


def _checksum(key: bytes, matrix: PackedMatrix) -> bytes:
    return xxhash.xxh3_128_digest(matrix.packed.data, xxhash.xxh3_64_intdigest(key + matrix.digest))
