"""Block-FP8 checkpoints, as DeepSeek publishes them: each block of a matrix has a scale of its own."""

import json
import math
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Floats, StoredArray
from tercel.core.errors import LoadError
from tercel.models.settings import Settings
from tercel.models.tensors import StoredTensor, Tensors

FP8 = "F8_E4M3"
SCALES = "_scale_inv"  # after the matrix's name

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def block_size(config: Settings, path: Path) -> tuple[int, int] | None:
    """The rows and columns of a block. None if the checkpoint is not quantised; any other quantisation is refused."""
    settings = config.get("quantization_config")
    if not settings:
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            for key, supported in (("fmt", "e4m3"), ("activation_scheme", "dynamic")):
                if settings.get(key, supported) != supported:
                    raise LoadError(f"{path}: FP8 checkpoints with the {key} {settings[key]!r} are not supported")
            return rows, columns
    method = settings.get("quant_method", settings.get("quant_algo")) if isinstance(settings, dict) else None
    raise LoadError(
        f"{path}: checkpoints that are already quantised ({method}) are not supported, except fp8 with a "
        "weight_block_size; use the original with --quantization"
    )


def with_scales(tensors: Tensors, config: Settings, path: Path) -> Tensors:
    """Join each FP8 matrix with its scales, so that it is read as float32. `path` is that of the config."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype != FP8:
            continue
        block = block_size(config, path)
        if block is None:
            raise LoadError(f"the tensor {name} is FP8, but {path} has no quantization_config")
        if len(codes.shape) != 2:
            raise LoadError(f"the tensor {name} in {path.parent} is FP8, which is supported only for single matrices")
        scales = joined.pop(name + SCALES, None)
        grid = [math.ceil(size / step) for size, step in zip(codes.shape, block, strict=True)]
        if scales is None or list(scales.shape) != grid or scales.dtype not in ("F32", "BF16", "F16"):
            raise LoadError(f"{path.parent} needs the tensor {name}{SCALES}, with shape {grid}, in fp32, bf16 or fp16")
        joined[name] = StoredTensor(codes.shape, FP8, partial(_read_scaled, codes, scales, block), quantised=True)
    return joined


class CodeReader:
    """Reads a file's FP8 tensors, for which safetensors has no NumPy type. safetensors must have checked the header."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            self._header = json.loads(stream.read(length))
            self._start = 8 + length

    def read(self, name: str) -> NDArray[np.uint8]:
        entry = self._header[name]
        begin, end = entry["data_offsets"]
        return np.fromfile(self._file, np.uint8, end - begin, offset=self._start + begin).reshape(entry["shape"])


def _read_scaled(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> StoredArray:
    """Multiply each block by its scale. The last blocks of a row or a column may be partial."""
    rows, columns = block
    stored = np.asarray(codes.read(), np.uint8)
    matrix: Floats = np.empty(stored.shape, np.float32)
    block_of_column = np.arange(stored.shape[1]) // columns
    for first, row_of_scales in zip(range(0, len(stored), rows), scales.read().astype(np.float32), strict=True):
        band = slice(first, first + rows)
        np.multiply(_VALUES[stored[band]], row_of_scales[block_of_column], out=matrix[band])
    return matrix
