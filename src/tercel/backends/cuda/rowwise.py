"""Small kernels that work on each row separately: norms, gathers, and the routing and mixing of experts."""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends import base
from tercel.backends.cuda.activations import sigmoid
from tercel.backends.cuda.faults import BAD_ROW, Faults, report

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


def gather(x: Tensor, rows: Tensor, dtype: torch.dtype, faults: Faults) -> Tensor:
    """Return these rows of `x`. Row -1 is padding, and reads as zeros."""
    out = x.new_empty(rows.numel(), x.shape[1], dtype=dtype)
    _copy(x, out, rows, faults, scatters=False)
    return out


def scatter(x: Tensor, out: Tensor, rows: Tensor, faults: Faults) -> None:
    """Write the rows of `x` to these rows of `out`. Row -1 is padding, and is written nowhere."""
    _copy(x, out, rows, faults, scatters=True)


def route(logits: Tensor, k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    choices = logits.new_empty(rows, k, dtype=torch.int32)
    shares = logits.new_empty(rows, k)
    if rows:
        block = triton.next_power_of_2(experts)
        _route[(rows,)](logits, choices, shares, experts, K=k, RENORMALISE=renormalise, BLOCK=block, num_warps=1)
    return choices, shares


def route_sigmoid(
    logits: Tensor, k: int, renormalise: bool, bias: Tensor, groups: int, best_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    choices = logits.new_empty(rows, k, dtype=torch.int32)
    shares = logits.new_empty(rows, k)
    if rows:
        _route_sigmoid[(rows,)](
            logits=logits,
            bias=bias,
            choices=choices,
            shares=shares,
            experts=experts,
            scale=float(scale),
            K=k,
            RENORMALISE=renormalise,
            GROUPS=groups,
            BEST_GROUPS=best_groups,
            BLOCK=triton.next_power_of_2(experts),
            GROUP_BLOCK=triton.next_power_of_2(groups),
            num_warps=1,
        )
    return choices, shares


def mix(results: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
    out = torch.empty_like(residual)
    rows, width = residual.shape
    if rows:
        grid = (rows, triton.cdiv(width, _COLUMNS))
        _mix[grid](results, shares, residual, out, width, K=shares.shape[1], BLOCK=_COLUMNS)
    return out


def _copy(x: Tensor, out: Tensor, rows: Tensor, faults: Faults, scatters: bool) -> None:
    if rows.numel():
        grid = (rows.numel(), triton.cdiv(x.shape[1], _COLUMNS))
        limit = len(out if scatters else x)
        _copy_rows[grid](x, out, rows, faults.flags, limit, x.shape[1], SCATTERS=scatters, BLOCK=_COLUMNS)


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
def _copy_rows(x, out, rows, faults, limit, width, SCATTERS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + index).to(tl.int64)
    inside = column < width
    exists = (row >= 0) & (row < limit)
    report(faults, BAD_ROW, (row < -1) | (row >= limit))
    if SCATTERS:
        tl.store(out + row * width + column, tl.load(x + index * width + column, inside), inside & exists)
    else:
        values = tl.load(x + row * width + column, inside & exists, 0.0).to(tl.float32)
        tl.store(out + index * width + column, values.to(out.dtype.element_ty), inside)


@triton.jit
def _best(scores, index, K: tl.constexpr, BLOCK: tl.constexpr):
    """Mark the K best scores. Ties go to the lowest index, so a row of NaN still names real experts."""
    scores = tl.where(scores == scores, scores, -float("inf"))
    taken = index < 0
    for _ in range(K):
        remaining = tl.where(taken, -float("inf"), scores)
        taken |= index == tl.min(tl.where((remaining == tl.max(remaining, 0)) & ~taken, index, BLOCK), 0)
    return taken


@triton.jit
def _store_choices(choices, shares, expert, share, taken, K: tl.constexpr):
    offsets = tl.program_id(0) * K + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(choices + offsets, expert, taken)
    tl.store(shares + offsets, share, taken)


@triton.jit
def _route(logits, choices, shares, experts, K: tl.constexpr, RENORMALISE: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.arange(0, BLOCK)
    scores = tl.load(logits + tl.program_id(0) * experts + expert, expert < experts, -float("inf"))
    taken = _best(scores, expert, K, BLOCK)
    p = tl.exp(scores - tl.max(scores, 0))
    total = tl.sum(tl.where(taken, p, 0.0) if RENORMALISE else p, 0)
    _store_choices(choices, shares, expert, p / total, taken, K)


@triton.jit
def _route_sigmoid(
    logits, bias, choices, shares, experts, scale, K: tl.constexpr, RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr, BEST_GROUPS: tl.constexpr, BLOCK: tl.constexpr, GROUP_BLOCK: tl.constexpr,
):  # fmt: skip
    expert = tl.arange(0, BLOCK)
    exists = expert < experts
    p = sigmoid(tl.load(logits + tl.program_id(0) * experts + expert, exists, 0.0))
    scores = tl.where(exists, p + tl.load(bias + expert, exists, 0.0), -float("inf"))
    if BEST_GROUPS < GROUPS:
        group = tl.arange(0, GROUP_BLOCK)
        group_of = expert // (experts // GROUPS)
        group_scores = tl.full((GROUP_BLOCK,), -float("inf"), tl.float32)
        for index in range(GROUPS):
            own = group_of == index
            best_two = own & _best(tl.where(own, scores, -float("inf")), expert, 2, BLOCK)
            group_scores = tl.where(group == index, tl.sum(tl.where(best_two, scores, 0.0), 0), group_scores)
        chosen = _best(group_scores, group, BEST_GROUPS, GROUP_BLOCK)
        allowed = tl.max(((group_of[:, None] == group[None, :]) & chosen[None, :]).to(tl.int32), 1) > 0
        scores = tl.where(allowed, scores, -float("inf"))
    taken = _best(scores, expert, K, BLOCK)
    if RENORMALISE:
        p /= tl.sum(tl.where(taken, p, 0.0), 0) + 1e-20
    _store_choices(choices, shares, expert, p * scale, taken, K)


@triton.jit
def _mix(results, shares, residual, out, width, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = tl.load(residual + row * width + column, inside)
    for j in tl.static_range(K):
        total += tl.load(shares + row * K + j) * tl.load(results + (row * K + j) * width + column, inside)
    tl.store(out + row * width + column, total, inside)
