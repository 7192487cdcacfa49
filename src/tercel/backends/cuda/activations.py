"""Elementwise activations and the soft cap.

PyTorch has these too, but does not promise that an element gets the same bits in a tensor of another size.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024
_SWIGLU, _GEGLU, _CLAMPED_SWIGLU, _SIGMOID_GATE, _SOFT_CAP = map(tl.constexpr, range(5))


def swiglu(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, 1)
    return _apply(_SWIGLU, gates, values)


def geglu(x: Tensor) -> Tensor:
    gates, values = x.chunk(2, 1)
    return _apply(_GEGLU, gates, values)


def clamped_swiglu(x: Tensor, limit: float, alpha: float) -> Tensor:
    gates, values = x.chunk(2, 1)
    return _apply(_CLAMPED_SWIGLU, gates, values, limit, alpha)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return _apply(_SIGMOID_GATE, gates.expand_as(x), x)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return _apply(_SOFT_CAP, x, x, cap)


def _apply(kind: tl.constexpr, gates: Tensor, values: Tensor, limit: float = 0.0, alpha: float = 0.0) -> Tensor:
    rows, width = values.shape
    out = values.new_empty(rows, width, dtype=torch.float32)
    if rows:
        _activate[rows, triton.cdiv(width, _COLUMNS)](
            gates=gates,
            values=values,
            out=out,
            gate_stride=gates.stride(0),
            gate_step=gates.stride(1),
            value_stride=values.stride(0),
            width=width,
            limit=float(limit),
            alpha=float(alpha),
            KIND=kind.value,
            BLOCK=_COLUMNS,
        )
    return out


@triton.jit
def _activate(
    gates, values, out, gate_stride, gate_step, value_stride, width, limit, alpha,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate = tl.load(gates + row * gate_stride + column * gate_step, inside, 0.0).to(tl.float32)
    value = tl.load(values + row * value_stride + column, inside, 0.0).to(tl.float32)
    if KIND == _SWIGLU:
        result = value * gate * sigmoid(gate)
    elif KIND == _GEGLU:  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        result = value * gate * sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif KIND == _CLAMPED_SWIGLU:  # NaN stays NaN
        gate = tl.where(gate > limit, limit, gate)
        value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
        result = (value + 1) * gate * sigmoid(alpha * gate)
    elif KIND == _SIGMOID_GATE:
        result = value * sigmoid(gate)
    else:
        result = limit * (2 * sigmoid(2 * value / limit) - 1)
    tl.store(out + row * width + column, result, inside)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))
