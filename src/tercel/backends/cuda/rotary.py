"""The step before attention: norm and rotate the queries and keys, and store the keys and values."""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends import base
from tercel.backends.base import AttentionSpec
from tercel.backends.cuda.layout import Layout
from tercel.backends.cuda.rowwise import Norm
from tercel.core.errors import InvariantError

_F16_MAX = tl.constexpr(65504.0)
_VALUES_AT_ONCE = 2048


class Rotation(NamedTuple):
    """The parts of an `AttentionSpec` that this step reads on the device."""

    frequencies: Tensor
    query_norm: Norm | None
    key_norm: Norm | None
    value_norm: Norm | None

    @classmethod
    def of(cls, spec: AttentionSpec, frequencies: Tensor) -> "Rotation":
        return cls(frequencies, _own(spec.query_norm), _own(spec.key_norm), _own(spec.value_norm))


def rotate_and_store(qkv: Tensor, spec: AttentionSpec, rotation: Rotation, store: Tensor, layout: Layout) -> Tensor:
    """Write the keys and values to `store`, which is one layer's slots. Return the rotated queries in float16."""
    _, capacity, parts, _ = store.shape
    written_parts = parts if spec.writes else 0
    shape = (len(layout.positions), (spec.heads + written_parts * spec.kv_heads) * spec.head_dim)
    if qkv.shape != shape:
        raise InvariantError(f"attention's input has the shape {tuple(qkv.shape)}, not {shape}")
    queries = qkv.new_empty(len(qkv), spec.heads * spec.head_dim, dtype=torch.float16)
    dim_block = triton.next_power_of_2(spec.head_dim)
    head_block = min(_VALUES_AT_ONCE // dim_block, triton.next_power_of_2(spec.heads))
    beta, length = spec.query_scaling or (0.0, 1)
    _rotate_and_store[len(qkv), triton.cdiv(spec.heads, head_block)](
        qkv=qkv,
        queries=queries,
        store=store,
        positions=layout.positions,
        slots=layout.slots,
        frequencies=rotation.frequencies,
        **_norm_arguments("query", rotation.query_norm),
        **_norm_arguments("key", rotation.key_norm),
        **_norm_arguments("value", rotation.value_norm),
        scale=float(spec.rotary_scale),
        beta=float(beta),
        length=length,
        capacity=capacity,
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        DIM=spec.head_dim,
        PAIRS=len(spec.frequencies),
        PARTS=written_parts,
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
    )
    return queries


def _own(norm: base.Norm | None) -> Norm | None:
    assert norm is None or isinstance(norm, Norm)
    return norm


def _norm_arguments(name: str, norm: Norm | None) -> dict[str, object]:
    return {f"{name}_norm": norm.weight if norm else None, f"{name}_eps": norm.eps if norm else 0.0}


@triton.jit(do_not_specialize=["length", "capacity"])
def _rotate_and_store(
    qkv, queries, store, positions, slots, frequencies, query_norm, query_eps, key_norm, key_eps, value_norm, value_eps,
    scale, beta, length, capacity, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    PARTS: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Process HEAD_BLOCK query heads of one row, and the KV heads that have the same numbers.

    PARTS is the number of vectors to store for each KV head: 2 for a key and a value, 1 for a latent key, or 0.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, DIM_BLOCK)[None, :]
    position = tl.load(positions + row)
    is_first = column < PAIRS
    rotates = column < 2 * PAIRS
    partner = tl.where(is_first, column + PAIRS, tl.where(rotates, column - PAIRS, column))
    angles = position.to(tl.float32) * tl.load(frequencies + tl.minimum(column, partner), rotates, 0.0)
    cos = tl.where(rotates, tl.cos(angles) * scale, 1.0)
    sin = tl.sin(angles) * tl.where(is_first, -scale, scale)
    source = qkv + (row * (HEADS + PARTS * KV_HEADS) + head) * DIM

    mask = (head < HEADS) & (column < DIM)
    query, other = _load_normed(source, column, partner, mask, query_norm, query_eps, DIM)
    factor = 1 + beta * tl.log(1 + (tl.maximum(position, 0) // length).to(tl.float32))
    tl.store(queries + (row * HEADS + head) * DIM + column, to_half((query * cos + other * sin) * factor), mask)
    if PARTS > 0:
        slot = tl.load(slots + row)
        mask = (head < KV_HEADS) & (column < DIM) & (slot >= 0)
        stored = store + (head.to(tl.int64) * capacity + slot) * (PARTS * DIM) + column
        key, other = _load_normed(source + HEADS * DIM, column, partner, mask, key_norm, key_eps, DIM)
        tl.store(stored, to_half(key * cos + other * sin), mask)
        if PARTS > 1:
            value, _ = _load_normed(source + (HEADS + KV_HEADS) * DIM, column, column, mask, value_norm, value_eps, DIM)
            tl.store(stored + DIM, to_half(value), mask)


@triton.jit
def _load_normed(heads, column, partner, mask, norm, eps, DIM: tl.constexpr):
    """Return each dimension of some heads, and the dimension that it rotates with."""
    x = tl.load(heads + column, mask, 0.0)
    other = tl.load(heads + partner, mask, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= factor * tl.load(norm + column, column < DIM, 0.0)
        other *= factor * tl.load(norm + partner, column < DIM, 0.0)
    return x, other


@triton.jit
def to_half(x):
    """Convert to float16, clamped to its range. NaN stays NaN."""
    return tl.where(x > _F16_MAX, _F16_MAX, tl.where(x < -_F16_MAX, -_F16_MAX, x)).to(tl.float16)
