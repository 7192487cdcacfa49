"""The header of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader is not used: it takes seconds for a large vocabulary, maps the file, and trusts every count.
"""

import math
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tercel.core.errors import LoadError
from tercel.loader.formats import refuse_lfs_pointer

Metadata: TypeAlias = dict[str, Any]  # each value is an int, a float, a bool or a str, or a list of one of those

# Gemma 4's header, with 262,144 tokens, has 16 MB and 1.3 million values.
MAX_BYTES = 64 << 20
MAX_VALUES = 4 << 20
MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_DIMENSIONS = 4
_MAX_NAME_CHARACTERS = 256
_VERSIONS = (2, 3)
_NUMBERS: dict[int, str] = {
    GGUFValueType.UINT8: "u1",
    GGUFValueType.INT8: "i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")
_FIRST_PIECE = re.compile(r"\.part0*1of\d+$")  # of a file that was split by bytes, not by llama-gguf-split


@dataclass(frozen=True, slots=True)
class TensorInfo:
    file: Path
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    type: GGMLQuantizationType
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * block_bytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    """Read one file's header, and check that the file holds the tensors which it lists."""
    try:
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._limit = min(self._size, MAX_BYTES)
        self._position = 0
        self._values = 0

    def header(self) -> Header:
        self._check_version()
        tensor_count = self._entry_count("tensors")
        key_count = self._entry_count("keys")
        metadata: Metadata = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value()
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        return Header(metadata, self._placed(tensors, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)))

    def _check_version(self) -> None:
        if self._size < 4 or self._take(4) != b"GGUF":
            refuse_lfs_pointer(self._path)
            raise LoadError(f"{self._path} is not a GGUF file: it does not start with GGUF")
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise LoadError(f"{self._path} was written for a big-endian machine; use a little-endian file")
        number = int.from_bytes(version, "little")
        if number not in _VERSIONS:
            raise LoadError(f"{self._path} has GGUF version {number}, and Tercel reads versions 2 and 3")

    def _entry_count(self, what: str) -> int:
        count = self._integer(8)
        if count > MAX_ENTRIES:
            raise self._damaged(f"it counts {count} {what}, and the limit is {MAX_ENTRIES}")
        return count

    def _new_name(self, taken: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
            raise self._damaged(f"{name[:40]!r} is no name for a key or a tensor")
        if name in taken:
            raise self._damaged(f"it lists {name} twice")
        return name

    def _value(self) -> Any:
        kind = self._integer(4)
        if kind == GGUFValueType.ARRAY:
            return self._array(self._integer(4), self._integer(8))
        (value,) = self._array(kind, 1)
        # The shortest decimal that rounds to a float32 is the value that the model's config had.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _array(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if self._values > MAX_VALUES:
            raise self._damaged(f"its metadata counts {self._values} values, and the limit is {MAX_VALUES}")
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        values: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values

    def _strings(self, count: int) -> list[str]:
        take = self._take
        try:
            return [take(*_LENGTH.unpack(take(8))).decode() for _ in range(count)]
        except UnicodeDecodeError as error:
            raise self._damaged(f"the text before byte {self._position} is not UTF-8") from error

    def _tensor(self, name: str) -> TensorInfo:
        dimensions = self._integer(4)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name} has {dimensions} dimensions")
        shape = tuple(reversed([self._integer(8) for _ in range(dimensions)]))
        number = self._integer(4)
        if number not in GGML_QUANT_SIZES:
            raise LoadError(f"the tensor {name} in {self._path} has type {number}, which Tercel does not know")
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"the {kind.name} tensor {name} cannot have the shape {list(shape)}")
        return TensorInfo(self._path, shape, kind, self._integer(8))

    def _placed(self, tensors: dict[str, TensorInfo], alignment: object) -> dict[str, TensorInfo]:
        """Make the offsets relative to the file's start. As in llama.cpp, each tensor must follow the one before."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two")
        start = self._position + -self._position % alignment
        end = start
        placed = {}
        for name, tensor in tensors.items():
            placed[name] = replace(tensor, offset=start + tensor.offset)
            if placed[name].offset != end + -end % alignment:
                raise self._damaged(f"the tensor {name} does not start where the one before it ends")
            end = placed[name].end
        if placed and end > self._size:
            remedy = "join its pieces with `cat`" if _FIRST_PIECE.search(self._path.name) else "download it again"
            raise LoadError(f"{self._path} is truncated: it has {self._size} of {end} bytes; {remedy}")
        return placed

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position <= self._limit and len(content := self._file.read(count)) == count:
            return content
        if MAX_BYTES < self._position <= self._size:
            raise self._damaged(f"its header is longer than the limit of {MAX_BYTES >> 20} MB")
        raise LoadError(f"{self._path} is truncated or damaged: its header runs past its end; download it again")

    def _damaged(self, reason: str) -> LoadError:
        return LoadError(f"{self._path} is damaged: {reason}")
