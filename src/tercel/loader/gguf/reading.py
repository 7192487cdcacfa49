"""Reads a tensor's bytes. The file is never mapped, since its pages would count as our memory."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import DTypeLike, NDArray

from tercel.backends.base import StoredArray
from tercel.backends.coded import CodedMatrix
from tercel.core.errors import LoadError
from tercel.loader.gguf.blocks import FORMATS, Arrays, Bytes
from tercel.loader.gguf.header import TensorInfo
from tercel.models.tensors import StoredTensor

_FLOATS: dict[GGMLQuantizationType, DTypeLike] = {
    GGMLQuantizationType.F32: np.float32,
    GGMLQuantizationType.F16: np.float16,
    GGMLQuantizationType.BF16: ml_dtypes.bfloat16,
}
_PIECE_BYTES = 1 << 18  # decoded at a time, so that the temporaries stay in the processor's cache


def is_readable(tensor: TensorInfo) -> bool:
    return tensor.type in _FLOATS or (len(tensor.shape) > 1 and _can_be_widened(tensor.type))


def stored(tensor: TensorInfo) -> StoredTensor:
    """A readable tensor, which keeps its codes if it is a matrix in one of `FORMATS`."""
    name = tensor.type.name
    if tensor.type in _FLOATS:
        return StoredTensor(tensor.shape, name, partial(_read_floats, tensor))
    if tensor.type in FORMATS and len(tensor.shape) == 2:
        outputs, inputs = tensor.shape
        return StoredTensor.coded((outputs, inputs), name, FORMATS[tensor.type].coding, partial(_read_codes, tensor))
    return StoredTensor(tensor.shape, name, partial(_read_widened, tensor), quantised=True)


@cache
def _can_be_widened(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _read_floats(tensor: TensorInfo) -> StoredArray:
    return _read_rows(tensor, 0, math.prod(tensor.shape[:-1])).view(_FLOATS[tensor.type]).reshape(tensor.shape)


def _read_codes(tensor: TensorInfo) -> CodedMatrix:
    block = FORMATS[tensor.type]
    return CodedMatrix(block.coding, **_decode(tensor, lambda rows: block.decode(rows.reshape(-1).view(block.layout))))


def _read_widened(tensor: TensorInfo) -> StoredArray:
    return _decode(tensor, lambda rows: {"values": dequantize(rows, tensor.type)})["values"].reshape(tensor.shape)


def _decode(tensor: TensorInfo, decode: Callable[[Bytes], Arrays]) -> dict[str, NDArray[Any]]:
    """Decode a few rows at a time, into arrays that have a row for each."""
    total = math.prod(tensor.shape[:-1])
    step = max(_PIECE_BYTES // tensor.row_bytes, 1)
    whole: Arrays = {}
    for first in range(0, total, step):
        count = min(step, total - first)
        for name, piece in decode(_read_rows(tensor, first, count)).items():
            if name not in whole:
                whole[name] = np.empty((total, piece.size // count), piece.dtype)
            whole[name][first : first + count] = piece.reshape(count, -1)
    return whole


def _read_rows(tensor: TensorInfo, first: int, count: int) -> Bytes:
    rows = np.empty((count, tensor.row_bytes), np.uint8)
    try:
        with tensor.file.open("rb") as file:
            file.seek(tensor.offset + first * tensor.row_bytes)
            found = file.readinto(rows.data)
    except OSError as error:
        raise LoadError(f"cannot read {tensor.file}: {error.strerror}") from error
    if found < rows.size:
        raise LoadError(f"{tensor.file} became shorter while it was read")
    return rows
