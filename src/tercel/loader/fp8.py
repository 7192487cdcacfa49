"""Block-FP8 checkpoints, as DeepSeek publishes them: each block of a matrix has a scale of its own."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Floats
from tercel.core.errors import LoadError

FP8 = "F8_E4M3"
SCALES = "_scale_inv"  # after the matrix's name

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def block_size(config: dict[str, Any], path: Path) -> tuple[int, int] | None:
    """Rows and columns. None for a checkpoint that is not quantised; any other quantisation is refused."""
    if not (settings := config.get("quantization_config")):
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            for key, supported in (("fmt", "e4m3"), ("activation_scheme", "dynamic")):
                if settings.get(key, supported) != supported:
                    raise LoadError(f"{path}: FP8 checkpoints with the {key} {settings[key]!r} are not supported")
            return rows, columns
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    raise LoadError(
        f"{path}: checkpoints that are already quantised ({method}) are not supported, except fp8 with a "
        "weight_block_size; use the original with --quantization"
    )


class CodeReader:
    """The bytes of a file's FP8 tensors, for which safetensors has no NumPy type. It has checked the header."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            self._header = json.loads(stream.read(length))
            self._start = 8 + length

    def read(self, name: str) -> NDArray[np.uint8]:
        begin, end = self._header[name]["data_offsets"]
        return np.fromfile(self._file, np.uint8, end - begin, offset=self._start + begin).reshape(
            self._header[name]["shape"]
        )


def widen(codes: NDArray[np.uint8], scales: NDArray[Any], block: tuple[int, int]) -> Floats:
    """The last blocks of a row or a column may be partial."""
    rows, columns = block
    matrix = np.empty(codes.shape, np.float32)
    for first, row_of_scales in zip(range(0, len(codes), rows), scales.astype(np.float32), strict=True):
        band = slice(first, first + rows)
        np.multiply(_VALUES[codes[band]], row_of_scales[np.arange(codes.shape[1]) // columns], out=matrix[band])
    return matrix
