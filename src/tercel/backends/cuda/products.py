"""Matrix products. Each output sums its inputs in order, in one accumulator, whatever the tile and the row count.

The weights are the tensor cores' left operand, so that a tile wastes little work when there are few rows. Quantised
weights are dequantised in registers.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tercel.backends.cuda.faults import BAD_MEMBER, BAD_ROW, Faults, any_of, report
from tercel.backends.cuda.matrices import Matrix, fixed_zero, is_packed, scale_block

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    outputs: int
    rows: int
    inputs: int
    warps: int
    stages: int

    @property
    def stage_bytes(self) -> int:
        """The shared memory of one stage, with 16-bit operands."""
        return 2 * (self.outputs + self.rows) * self.inputs

    def within(self, shared_memory: int) -> "Tile":
        """The same tile with no more stages than fit. Stages do not change the bits."""
        return self._replace(stages=min(self.stages, shared_memory // self.stage_bytes))


def multiply(x: Tensor, matrix: Matrix, residual: Tensor | None, tile: Tile | None) -> Tensor:
    """Multiply `x` by the matrix, with this tile, or with cuBLAS if the tile is None.

    The result is float32. For a gated matrix it has the type of `x` instead, since only another product reads it.
    """
    if tile is None:
        return _multiply_with_cublas(x, matrix, residual)
    out = _result(x, len(x), matrix)
    if len(x):
        # An absent bias or residual is masked, not compiled out, so that fewer variants need compiling.
        unread = x.new_empty(1, dtype=torch.float32) if matrix.gated else out
        _linear[triton.cdiv(len(x), tile.rows), triton.cdiv(matrix.outputs, tile.outputs)](
            x=x if matrix.order is None else x.index_select(1, matrix.order),
            out=out,
            bias=unread if matrix.bias is None else matrix.bias,
            residual=unread if residual is None else residual,
            rows=len(x),
            width=out.shape[1],
            has_bias=int(matrix.bias is not None),
            has_residual=int(residual is not None),
            **_describe(matrix, tile),
        )
    return out


def multiply_grouped(
    x: Tensor, group: Matrix, members: Tensor, rows: Tensor | None, tile: Tile, faults: Faults
) -> Tensor:
    """Return as row i the product of matrix members[i] with row rows[i] of `x`, by default row i.

    Each such i is a *pair*. The weights of a member that is in no pair are not read.
    """
    pairs = len(members)
    experts = len(group.weight)
    out = _result(x, pairs, group)
    if pairs:
        lists = min(pairs, experts)
        pair_lists = members.new_empty(lists, pairs)
        headers = members.new_empty(lists, 2)  # each list's expert and length
        _list_pairs[(lists,)](members, pair_lists, headers, faults.flags, pairs, experts, AT_ONCE=1024)
        _grouped_linear[triton.cdiv(group.outputs, tile.outputs), lists](
            x=x,
            out=out,
            rows=rows,
            order=group.order,
            pair_lists=pair_lists,
            headers=headers,
            faults=faults.flags,
            pairs=pairs,
            x_rows=len(x),
            width=out.shape[1],
            **_describe(group, tile),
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


def _result(x: Tensor, rows: int, matrix: Matrix) -> Tensor:
    if matrix.gated:
        return x.new_empty(rows, matrix.outputs // 2)
    return x.new_empty(rows, matrix.outputs, dtype=torch.float32)


def _describe(matrix: Matrix, tile: Tile) -> dict[str, object]:
    """The arguments that `_linear` and `_grouped_linear` both take."""
    coding = matrix.coding
    return {
        "weight": matrix.weight,
        "scales": matrix.scales,
        "zero_points": matrix.zero_points,
        "minimums": matrix.minimums,
        "levels": matrix.levels,
        "inputs": matrix.inputs,
        "stride": matrix.weight.shape[-1],
        "BLOCK": scale_block(coding) if coding else 0,
        "PACKED": bool(coding and is_packed(coding)),
        "ZERO": fixed_zero(coding) if coding else 0,
        "GATED": matrix.gated,
        "OUTPUTS": tile.outputs,
        "ROWS": tile.rows,
        "INPUTS": tile.inputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": False,
    }


@triton.jit(do_not_specialize=["rows", "has_bias", "has_residual"])
def _linear(
    x, out, bias, residual, rows, width, has_bias, has_residual,
    weight, scales, zero_points, minimums, levels, inputs, stride,
    BLOCK: tl.constexpr, PACKED: tl.constexpr, ZERO: tl.constexpr,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * OUTPUTS
    live = row < rows
    output = first + tl.arange(0, OUTPUTS)
    exists = output < width * (2 if GATED else 1)
    y = _tile_product(
        x, row, live, None, output.to(tl.int64), exists, weight, scales, zero_points, minimums, levels, inputs, stride,
        BLOCK, PACKED, ZERO, OUTPUTS, ROWS, INPUTS,
    )  # fmt: skip
    y += tl.load(bias + output, exists & (has_bias != 0), 0.0)[None, :]
    y, offsets, mask = _apply_gate(y, row, live, first, width, GATED, OUTPUTS, ROWS)
    if has_residual:
        y += tl.load(residual + offsets, mask, 0.0)
    tl.store(out + offsets, y.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["pairs", "experts"])
def _list_pairs(members, pair_lists, headers, faults, pairs, experts, AT_ONCE: tl.constexpr):
    """Group the pairs by expert. List i has the pairs of expert i.

    With fewer pairs than experts, list i is for pair i's expert instead, and empty if an earlier list has that expert.
    """
    index = tl.program_id(0)
    expert = tl.where(pairs < experts, tl.load(members + index), index)
    count = 0
    earliest = pairs
    for start in range(0, pairs, AT_ONCE):
        pair = start + tl.arange(0, AT_ONCE)
        member = tl.load(members + pair, pair < pairs, 0)
        exists = (member >= 0) & (member < experts)
        report(faults, BAD_MEMBER, any_of(~exists))
        hit = (pair < pairs) & exists & (member == expert)
        tl.store(pair_lists + index * pairs + count + tl.cumsum(hit.to(tl.int32), 0) - 1, pair, hit)
        count += tl.sum(hit.to(tl.int32), 0)
        earliest = tl.minimum(earliest, tl.min(tl.where(hit, pair, pairs), 0))
    tl.store(headers + 2 * index, expert)
    tl.store(headers + 2 * index + 1, tl.where((pairs < experts) & (earliest < index), 0, count))


@triton.jit(do_not_specialize=["pairs", "x_rows"])
def _grouped_linear(
    x, out, rows, order, pair_lists, headers, faults, pairs, x_rows, width,
    weight, scales, zero_points, minimums, levels, inputs, stride,
    BLOCK: tl.constexpr, PACKED: tl.constexpr, ZERO: tl.constexpr,
    GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * OUTPUTS
    index = tl.program_id(1)
    outputs = width * (2 if GATED else 1)
    output = first + tl.arange(0, OUTPUTS)
    expert = tl.load(headers + 2 * index).to(tl.int64)
    count = tl.load(headers + 2 * index + 1)
    if order is not None:
        order += expert * inputs
    for start in range(0, count, ROWS):
        entry = start + tl.arange(0, ROWS)
        listed = entry < count
        pair = tl.load(pair_lists + index * pairs + entry, listed, 0)
        row = pair if rows is None else tl.load(rows + pair, listed, 0)
        live = listed & (row >= 0) & (row < x_rows)
        report(faults, BAD_ROW, any_of(listed & ~live))
        total = _tile_product(
            x, row, live, order, expert * outputs + output, output < outputs,
            weight, scales, zero_points, minimums, levels, inputs, stride, BLOCK, PACKED, ZERO, OUTPUTS, ROWS, INPUTS,
        )  # fmt: skip
        y, offsets, mask = _apply_gate(total, pair, live, first, width, GATED, OUTPUTS, ROWS)
        tl.store(out + offsets, y.to(out.dtype.element_ty), mask)


@triton.jit
def _tile_product(
    x, row, live, order, output, exists, weight, scales, zero_points, minimums, levels, inputs, stride,
    BLOCK: tl.constexpr, PACKED: tl.constexpr, ZERO: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Return one tile of the product, as [row, output]. `output` has the tile's row numbers in `weight`."""
    left = weight + output[:, None] * stride
    right = x + row.to(tl.int64)[None, :] * inputs
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for start in range(0, inputs, INPUTS):
        column = start + tl.arange(0, INPUTS)
        inside = column < inputs
        if PACKED:
            byte = tl.multiple_of(start // 2, INPUTS // 2) + tl.arange(0, INPUTS // 2)[None, :]
            both = tl.load(left + byte, exists[:, None] & (byte < stride), 0)
            weights = tl.interleave(both & 15, both >> 4)
        else:
            weights = tl.load(left + column[None, :], exists[:, None] & inside[None, :], 0.0)
        if BLOCK:
            weights = _dequantise(
                weights, output, exists, start, inputs, scales, zero_points, minimums, levels,
                BLOCK, ZERO, OUTPUTS, INPUTS,
            )  # fmt: skip
        if order is not None:
            column = tl.load(order + column, inside, 0).to(tl.int32)
        values = tl.load(right + column[:, None], inside[:, None] & live[None, :], 0.0)
        if _INTERPRETED:  # NumPy has no bfloat16
            values = values.to(tl.float32)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    if scales is not None and not BLOCK:
        total *= tl.load(scales + output, exists, 0.0)[:, None]
    return tl.trans(total)


@triton.jit
def _dequantise(
    codes, output, exists, start, inputs, scales, zero_points, minimums, levels,
    BLOCK: tl.constexpr, ZERO: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Turn a tile of codes, from input `start` on, into float32 weights."""
    blocks = (inputs + BLOCK - 1) // BLOCK
    block = start // BLOCK + tl.arange(0, INPUTS // BLOCK)[None, :]
    places = output[:, None] * blocks + block
    mask = exists[:, None] & (block < blocks)
    level = codes.to(tl.float32) - ZERO if levels is None else tl.load(levels + codes.to(tl.int32))
    weights = tl.reshape(level, (OUTPUTS, INPUTS // BLOCK, BLOCK))
    if zero_points is not None:
        weights -= tl.load(zero_points + places, mask, 0.0).to(tl.float32)[:, :, None]
    weights *= tl.load(scales + places, mask, 0.0).to(tl.float32)[:, :, None]
    if minimums is not None:
        weights += tl.load(minimums + places, mask, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (OUTPUTS, INPUTS))


@triton.jit
def _apply_gate(y, row, live, first, width, GATED: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr):
    """Apply the gate. Returns the values, their offsets in the result, and which of them exist."""
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS // 2, 2)))
        result = gate * up / (1 + tl.exp(-gate))
        column = tl.multiple_of(first // 2, OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    else:
        result = y
        column = first + tl.arange(0, OUTPUTS)
    return result, row.to(tl.int64)[:, None] * width + column[None, :], live[:, None] & (column < width)[None, :]
