"""Matrix products. Each output sums its inputs in order, in one accumulator, whatever the tile and the row count.

The weights are the tensor cores' left operand, so a tile wastes little on few rows. Which tile is fastest is measured,
and a tile is a candidate only after it has given the reference tile's bits.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tercel.backends.cuda.device import Gpu

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(slots=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]; a gated matrix has its two parts interleaved
    scales: Tensor | None = None  # of int8 weights, for each output
    bias: Tensor | None = None
    gated: bool = False


@dataclass(slots=True)
class MatrixGroup:
    weight: Tensor  # [member, outputs, inputs]
    scales: Tensor | None
    gated: bool


class Tile(NamedTuple):
    outputs: int
    rows: int
    inputs: int
    warps: int
    stages: int

    @property
    def shared_memory(self) -> int:
        """The bytes that the tile needs with 16-bit operands."""
        return 2 * (self.outputs + self.rows) * self.inputs * self.stages


REFERENCE = Tile(64, 16, 128, 4, 4)
_FLOAT32 = Tile(64, 32, 32, 4, 2)  # without tensor cores
_GROUPED = Tile(64, 32, 128, 4, 4)
_WIDE = (Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 3), Tile(64, 128, 64, 4, 4))
# By the most rows. With few rows the aim is enough programs and enough bytes in flight; with many, reuse.
CANDIDATES = {
    16: (REFERENCE, Tile(64, 16, 256, 4, 5), Tile(32, 16, 256, 4, 4), Tile(16, 16, 256, 2, 5)),
    32: (Tile(64, 32, 128, 4, 4), Tile(32, 32, 256, 4, 5)),
    64: (Tile(64, 64, 128, 4, 3), Tile(64, 32, 128, 4, 8)),
    128: (Tile(64, 64, 128, 4, 6), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 8, 4)),
    256: _WIDE,
    512: _WIDE,
    2048: _WIDE,
}
_PROBE_ROWS = 256  # enough outputs that a difference in the last bit shows, even after rounding to 16 bits


class Products:
    """Picks a tile for each shape. With `cublas`, speed alone decides, and a row's bits may depend on its batch."""

    def __init__(self, device: Gpu, cublas: bool = False) -> None:
        self._device = device
        self._cublas = cublas
        self.chosen: dict[tuple[object, ...], Tile | None] = {}  # None stands for cuBLAS

    def multiply(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """Return the product in float32. A gated matrix's has the format of `x`, since only a product reads it."""
        if self._device.interpreted:
            return multiply(x, matrix, residual, _GROUPED)
        if x.dtype == torch.float32:
            return multiply(x, matrix, residual, _FLOAT32)
        rows = next((most for most in CANDIDATES if len(x) <= most), max(CANDIDATES))
        key = (*matrix.weight.shape, matrix.weight.dtype, matrix.gated, rows)
        if key not in self.chosen:
            self.chosen[key] = self.tune(matrix, rows, x.dtype)
        return multiply(x, matrix, residual, self.chosen[key])

    def tune(self, matrix: Matrix, rows: int, operand: torch.dtype) -> Tile | None:
        """Return the fastest of the tiles that fit the chip and give the reference's bits."""
        place = self._device.place
        random = torch.Generator(place).manual_seed(0)
        probe = torch.randn(max(rows, _PROBE_ROWS), matrix.weight.shape[1], generator=random, device=place).to(operand)
        tiles: list[Tile | None] = [
            tile for tile in CANDIDATES[rows] if tile.shared_memory <= self._device.shared_memory
        ]
        if not self._cublas:
            expected = multiply(probe[:_PROBE_ROWS], matrix, None, REFERENCE)
            tiles = [tile for tile in tiles if torch.equal(multiply(probe[:_PROBE_ROWS], matrix, None, tile), expected)]
        elif matrix.scales is None:
            tiles.append(None)
        timed = partial(multiply, probe[:rows], matrix, None)
        return min(tiles or [REFERENCE], key=lambda tile: self._device.cold_seconds(partial(timed, tile)))


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None, tile: Tile | None) -> Tensor:
    if tile is None:
        return _multiply_with_cublas(x, matrix, residual)
    out = _result(x, len(x), matrix)
    outputs, inputs = matrix.weight.shape
    if len(x):
        # An absent bias or residual is masked, not compiled out, which keeps the variants few.
        unread = x.new_empty(1, dtype=torch.float32) if matrix.gated else out
        _linear[triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs)](
            x=x,
            weight=matrix.weight,
            scales=matrix.scales,
            out=out,
            bias=unread if matrix.bias is None else matrix.bias,
            residual=unread if residual is None else residual,
            rows=len(x),
            width=out.shape[1],
            inputs=inputs,
            has_bias=int(matrix.bias is not None),
            has_residual=int(residual is not None),
            **_options(tile, matrix),
        )
    return out


def multiply_grouped(x: Tensor, group: MatrixGroup, members: Tensor, rows: Tensor | None) -> Tensor:
    """Multiply each pair of a row and a member. One tile serves every row count, and unchosen members are not read."""
    pairs = len(members)
    experts, outputs, inputs = group.weight.shape
    out = _result(x, pairs, group)
    tile = _FLOAT32 if x.dtype == torch.float32 else _GROUPED
    if pairs:
        lists = min(pairs, experts)
        pair_lists = members.new_empty(lists, pairs)
        headers = members.new_empty(lists, 2)  # each list's expert and length
        _list_pairs[(lists,)](members, pair_lists, headers, pairs, experts, BLOCK=1024)
        _grouped_linear[triton.cdiv(outputs, tile.outputs), lists](
            x=x,
            weight=group.weight,
            scales=group.scales,
            out=out,
            rows=rows,
            pair_lists=pair_lists,
            headers=headers,
            pairs=pairs,
            width=out.shape[1],
            inputs=inputs,
            **_options(tile, group),
        )
    return out


def _multiply_with_cublas(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    y = functional.linear(x, matrix.weight)
    if matrix.bias is not None:
        y = y + matrix.bias
    if matrix.gated:
        y = (functional.silu(y[:, 0::2]) * y[:, 1::2]).to(x.dtype)
    if residual is not None:
        return residual + y
    return y if matrix.gated else y.float()


def _result(x: Tensor, rows: int, matrix: Matrix | MatrixGroup) -> Tensor:
    outputs = matrix.weight.shape[-2]
    return x.new_empty(rows, outputs // 2) if matrix.gated else x.new_empty(rows, outputs, dtype=torch.float32)


def _options(tile: Tile, matrix: Matrix | MatrixGroup) -> dict[str, int]:
    sizes = {"GATED": matrix.gated, "OUTPUTS": tile.outputs, "ROWS": tile.rows, "INPUTS": tile.inputs}
    return {**sizes, "num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}


@triton.jit(do_not_specialize=["rows", "has_bias", "has_residual"])
def _linear(
    x, weight, scales, out, bias, residual, rows, width, inputs, has_bias, has_residual,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * OUTPUTS
    live = row < rows
    outputs = width * (2 if GATED else 1)
    y = _sum(x, weight, scales, row, live, first, outputs, inputs, OUTPUTS, ROWS, INPUTS)
    output = first + tl.arange(0, OUTPUTS)
    y += tl.load(bias + output, (output < outputs) & (has_bias != 0), 0.0)[None, :]
    y, offsets, mask = _finish(y, row, live, first, width, GATED, OUTPUTS, ROWS)
    if has_residual:
        y += tl.load(residual + offsets, mask, 0.0)
    tl.store(out + offsets, y.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["pairs", "experts"])
def _list_pairs(members, pair_lists, headers, pairs, experts, BLOCK: tl.constexpr):
    """Group the pairs by expert. List i has the pairs of expert i.

    With fewer pairs than experts, list i is for pair i's expert instead, and empty if an earlier list has that expert.
    """
    index = tl.program_id(0)
    expert = tl.where(pairs < experts, tl.load(members + index), index)
    count = 0
    earliest = pairs
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        hit = tl.load(members + pair, pair < pairs, -1) == expert
        tl.store(pair_lists + index * pairs + count + tl.cumsum(hit.to(tl.int32), 0) - 1, pair, hit)
        count += tl.sum(hit.to(tl.int32), 0)
        earliest = tl.minimum(earliest, tl.min(tl.where(hit, pair, pairs), 0))
    tl.store(headers + 2 * index, expert)
    tl.store(headers + 2 * index + 1, tl.where((pairs < experts) & (earliest < index), 0, count))


@triton.jit(do_not_specialize=["pairs"])
def _grouped_linear(
    x, weight, scales, out, rows, pair_lists, headers, pairs, width, inputs,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * OUTPUTS
    index = tl.program_id(1)
    outputs = width * (2 if GATED else 1)
    skipped = tl.load(headers + 2 * index).to(tl.int64) * outputs
    count = tl.load(headers + 2 * index + 1)
    weight += skipped * inputs
    if scales is not None:
        scales += skipped
    for start in range(0, count, ROWS):
        entry = start + tl.arange(0, ROWS)
        live = entry < count
        pair = tl.load(pair_lists + index * pairs + entry, live, 0)
        row = pair if rows is None else tl.load(rows + pair, live, 0)
        total = _sum(x, weight, scales, row, live, first, outputs, inputs, OUTPUTS, ROWS, INPUTS)
        y, offsets, mask = _finish(total, pair, live, first, width, GATED, OUTPUTS, ROWS)
        tl.store(out + offsets, y.to(out.dtype.element_ty), mask)


@triton.jit
def _sum(
    x, weight, scales, row, live, first, outputs, inputs,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Return one tile of the product, as [row, output]."""
    output = first + tl.arange(0, OUTPUTS)
    column = tl.arange(0, INPUTS)
    left = weight + output.to(tl.int64)[:, None] * inputs + column[None, :]
    right = x + row.to(tl.int64)[None, :] * inputs + column[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, inputs, INPUTS):
        inside = column < inputs - start
        weights = tl.load(left, (output < outputs)[:, None] & inside[None, :], 0.0)
        values = tl.load(right, inside[:, None] & live[None, :], 0.0)
        if _INTERPRETED:  # NumPy has no bfloat16
            values = values.to(tl.float32)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
        left += INPUTS
        right += INPUTS
    if scales is not None:
        total *= tl.load(scales + output, output < outputs, 0.0)[:, None]
    return tl.trans(total)


@triton.jit
def _finish(y, row, live, first, width, GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr):
    """Apply the gate. Returns the values, their offsets in the result, and which of them exist."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS // 2, 2)))
        result = gate * up / (1 + tl.exp(-gate))
        column = tl.multiple_of(first // 2, OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    else:
        result = y
        column = first + tl.arange(0, OUTPUTS)
    return result, row.to(tl.int64)[:, None] * width + column[None, :], live[:, None] & (column < width)[None, :]
