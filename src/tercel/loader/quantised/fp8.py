"""FP8, with a scale for each tensor, row or block. No integer kernel holds its values, so it is widened."""

from collections.abc import Collection
from typing import Literal

import ml_dtypes
import numpy as np
from msgspec import Struct

from tercel.backends.base import Floats, StoredArray
from tercel.core.errors import LoadError
from tercel.loader.quantised.parts import FLOATS, WHOLE, Block, Size, find_block, grid, take, take_optional
from tercel.models.tensors import StackIndex, StoredTensor, Tensors

FP8 = "F8_E4M3"

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_BAND = 64  # rows that are widened at a time, so that their indices stay in the CPU's cache


class Fp8(Struct):
    """The settings of DeepSeek's, Qwen's and Mistral's releases, and of NVIDIA's ModelOpt."""

    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_scale_semantics: str | None = None

    def __post_init__(self) -> None:
        if self.weight_scale_semantics:  # GPTQModel divides by a tensor that the others multiply by
            raise LoadError(f"FP8 with the weight_scale_semantics {self.weight_scale_semantics!r} is not supported")

    def join(self, tensors: Tensors) -> None:
        join_fp8(tensors, [self.weight_block_size] if self.weight_block_size else [(WHOLE, WHOLE), (1, WHOLE)])


def join_fp8(tensors: Tensors, blocks: Collection[Block]) -> None:
    """Join each FP8 matrix, or stack of experts, with its scales. `blocks` are those that the config allows."""
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        if not name.endswith(("_zero_point", "_scale")):
            tensors[name] = _widened(tensors, name, blocks)


def _widened(tensors: Tensors, name: str, blocks: Collection[Block]) -> StoredTensor:
    codes = take(tensors, name, [FP8])
    shape = codes.sides(2, 3)
    # Codes are multiplied by the scale, even if it is called `_scale_inv`.
    scale_name = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
    scales = take(tensors, scale_name, (*FLOATS, "F8_E8M0"))
    zero_points = take_optional(tensors, f"{name}_zero_point", (*FLOATS, FP8))
    if len(shape) == 3 and name.endswith("gate_up_proj") and (WHOLE, WHOLE) in blocks and shape[1] % 2 == 0:
        blocks = [*blocks, (shape[1] // 2, WHOLE)]  # the gate and the up projection each keep their own scale
    block = find_block(scales, shape, blocks)

    def read_scales() -> Floats:
        if zero_points and zero_points.read().astype(np.float32).any():
            raise zero_points.error("is not 0, and FP8 with zero points is not supported")
        return scales.read_finite().astype(np.float32).reshape(-1, *grid(shape[-2:], block))

    def read_slice(where: StackIndex) -> Floats:
        index, rows = where
        return _widen(codes.read_rows(index, rows), read_scales()[index], block, rows.start or 0)

    def read() -> Floats:
        if len(shape) == 3:
            return np.stack([read_slice((index, slice(None))) for index in range(shape[0])])
        return _widen(codes.read(), read_scales()[0], block, 0)

    return StoredTensor(shape, FP8, read, read_slice if len(shape) == 3 else None, quantised=True)


def _widen(codes: StoredArray, scales: Floats, block: Block, first_row: int) -> Floats:
    """Multiply each block by its scale. `codes` are the matrix's rows from `first_row` on."""
    matrix = np.empty(codes.shape, np.float32)
    block_of_row = (first_row + np.arange(len(codes))) // block[0]
    for top in range(0, len(codes), _BAND):
        band = slice(top, top + _BAND)
        _VALUES.take(codes[band].view(np.uint8), out=matrix[band], mode="wrap")
        matrix[band] *= scales[block_of_row[band]].repeat(block[1], axis=1)[:, : codes.shape[1]]
    return matrix
