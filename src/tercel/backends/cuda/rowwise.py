"""The small kernels, each with one program for a row: norms, gathers, and the routing and mixing of experts."""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends import base

_COLUMNS = 1024


@dataclass(slots=True)
class Norm(base.Norm):
    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    block = triton.next_power_of_2(x.shape[1])
    if len(x):
        _rms_norm[(len(x),)](x.contiguous(), norm.weight, out, x.shape[1], norm.eps, BLOCK=block, num_warps=8)
    return out


def gather(x: Tensor, rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Return these rows of `x`, each times its scale. A row that `x` lacks, such as -1, reads as zeros."""
    out = x.new_empty(rows.numel(), x.shape[1], dtype=dtype)
    _copy(x, out, rows, scales, scatters=False)
    return out


def scatter(x: Tensor, out: Tensor, rows: Tensor) -> None:
    """Write the rows of `x` to these rows of `out`. A row that `out` lacks is written nowhere."""
    _copy(x, out, rows, None, scatters=True)


def route(logits: Tensor, k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    choices = logits.new_empty(rows, k, dtype=torch.int32)
    shares = logits.new_empty(rows, k)
    if rows:
        block = triton.next_power_of_2(experts)
        _route[(rows,)](logits, choices, shares, experts, K=k, RENORMALISE=renormalise, BLOCK=block, num_warps=1)
    return choices, shares


def mix(results: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
    out = torch.empty_like(residual)
    rows, width = residual.shape
    if rows:
        grid = (rows, triton.cdiv(width, _COLUMNS))
        _mix[grid](results, shares, residual, out, width, K=shares.shape[1], BLOCK=_COLUMNS)
    return out


def _copy(x: Tensor, out: Tensor, rows: Tensor, scales: Tensor | None, scatters: bool) -> None:
    if rows.numel():
        grid = (rows.numel(), triton.cdiv(x.shape[1], _COLUMNS))
        limit = len(out if scatters else x)
        _copy_rows[grid](x, out, rows, scales, limit=limit, width=x.shape[1], SCATTERS=scatters, BLOCK=_COLUMNS)


@triton.jit
def _rms_norm(x, weight, out, width, eps, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + column
    inside = column < width
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + column, inside, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    tl.store(out + offsets, (values * weights).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["limit"])
def _copy_rows(x, out, rows, scales, limit, width, SCATTERS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index).to(tl.int64)
    inside = column < width
    exists = (row >= 0) & (row < limit)
    if SCATTERS:
        tl.store(out + row * width + column, tl.load(x + index * width + column, inside), inside & exists)
    else:
        values = tl.load(x + row * width + column, inside & exists, 0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + row, exists, 0.0)
        tl.store(out + index * width + column, values.to(out.dtype.element_ty), inside)


@triton.jit
def _route(logits, choices, shares, experts, K: tl.constexpr, RENORMALISE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    raw = tl.load(logits + row * experts + expert, expert < experts, -float("inf"))
    scores = tl.where(raw == raw, raw, -float("inf"))  # a row of NaN must still name real experts
    taken = expert < 0
    for _ in range(K):
        remaining = tl.where(taken, -float("inf"), scores)
        taken |= expert == tl.min(tl.where((remaining == tl.max(remaining, 0)) & ~taken, expert, BLOCK), 0)
    p = tl.exp(raw - tl.max(scores, 0))
    total = tl.sum(tl.where(taken, p, 0.0) if RENORMALISE else p, 0)
    offsets = row * K + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(choices + offsets, expert, taken)
    tl.store(shares + offsets, p / total, taken)


@triton.jit
def _mix(results, shares, residual, out, width, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = tl.load(residual + row * width + column, inside)
    for j in tl.static_range(K):
        total += tl.load(shares + row * K + j) * tl.load(results + (row * K + j) * width + column, inside)
    tl.store(out + row * width + column, total, inside)
