"""Paged tree attention whose bits depend only on a row's query and on the keys that it sees.

Keys form tiles by position, from 0, and tile t belongs to split t mod SPLITS. A split is summed in order, and the
splits are folded in order. Up to 64 rows of one request, a *piece*, read a split together. But a tile that holds tree
nodes differs from row to row, since each row must find its own ancestors in the lanes of their positions. So each row
of a tree reads the one or two splits with such tiles alone. Prefill, decode and verify run the same compiled kernel.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.base import AttentionSpec
from tercel.core.step import MAX_TREE_NODES

PIECE = tl.constexpr(MAX_TREE_NODES)  # the most rows in a piece, and the most slots in a trail
ENDLESS = tl.constexpr(1 << 30)  # as a position or a window
_TILE = tl.constexpr(64)
_SPLITS = tl.constexpr(8)
_PAIRS = tl.constexpr(64)  # of a row and a query head, in one program
_F16_MAX = tl.constexpr(65504.0)
_FOLDED_HEADS = 8
_MOVED_HEADS = 16
MOST_GROUP = _PAIRS.value
MOST_HEAD_DIM = 256


@dataclass(slots=True)
class KVStore:
    slots: Tensor  # float16 [layer, head, slot, key or value, dimension]
    page_size: int


@dataclass(slots=True)
class Layout:
    """Where a pass's rows are, as int32 on the device. A padding row has position -1, and writes no KV."""

    pages: Tensor  # every request's page numbers
    pieces: Tensor  # [piece, (first row, rows, its request's offset in `pages`, where its tree starts or ENDLESS)]
    positions: Tensor
    slots: Tensor
    trails: Tensor | None  # [row, depth]: the slots of a node's ancestors, then its own; None without trees
    widest: int  # the most rows in a piece


def attend(
    qkv: Tensor, spec: AttentionSpec, frequencies: Tensor, store: KVStore, layout: Layout, dtype: torch.dtype
) -> Tensor:
    rows = len(qkv)
    heads = spec.heads
    dim = spec.head_dim
    group = spec.heads // spec.kv_heads
    out = qkv.new_empty(rows, heads * dim, dtype=dtype)
    if not rows:
        return out
    layer = store.slots[spec.layer]
    wide = max(triton.next_power_of_2(dim), 16)
    queries = torch.empty_like(out, dtype=torch.float16)
    query_norm = spec.query_norm
    key_norm = spec.key_norm
    _rotate_and_store[(rows,)](
        *(qkv, queries, layer, layout.positions, layout.slots, frequencies),
        *(query_norm and query_norm.weight, key_norm and key_norm.weight),
        *(query_norm.eps if query_norm else 0.0, key_norm.eps if key_norm else 0.0),
        *(float(spec.rotary_scale), layer.shape[1], heads, spec.kv_heads, dim),
        *(triton.next_power_of_2(heads), triton.next_power_of_2(spec.kv_heads), wide // 2),
        num_warps=8,
    )
    parts = queries.new_empty(rows, heads, _SPLITS.value, dim)
    weights = qkv.new_empty(rows, heads, _SPLITS.value)
    together = triton.cdiv(layout.widest * group, _PAIRS.value) * _SPLITS.value
    items = together + (0 if layout.trails is None else layout.widest)
    _attend[len(layout.pieces) * items, spec.kv_heads](
        *(queries, layer, layout.pages, layout.pieces, layout.positions),
        *(layout.slots if layout.trails is None else layout.trails, parts, weights),
        *(together, items, min(spec.window or ENDLESS.value, ENDLESS.value), layer.shape[1]),
        *(math.log2(math.e) / math.sqrt(dim), heads, group, dim, wide, store.page_size),
        num_warps=4,
        num_stages=5 if wide <= 128 else 2,  # finding the pages takes half of the stages
        enable_fp_fusion=False,
    )
    grid = (rows, triton.cdiv(heads, _FOLDED_HEADS))
    _fold[grid](parts, weights, layout.positions, out, heads, dim, wide, _FOLDED_HEADS)
    return out


def move_slots(store: KVStore, sources: Tensor, targets: Tensor, row_slots: Tensor | None = None) -> None:
    """Copy slots. Both are [lists, pairs], and name slots, or with `row_slots` the rows whose slots are meant.

    A list's pairs are copied in turn, and lists must not meet. Source -1 is skipped.
    """
    layers, heads, slots, _, dim = store.slots.shape
    if sources.numel():
        _move_slots[len(sources), triton.cdiv(layers * heads, _MOVED_HEADS)](
            *(store.slots, sources, targets, row_slots, sources.shape[1], layers * heads, slots),
            *(2 * dim, triton.next_power_of_2(2 * dim), _MOVED_HEADS),
        )


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    qkv, queries, store, positions, slots, frequencies, query_norm, key_norm, query_eps, key_eps, scale, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, HALF_BLOCK)[None, :]
    slot = tl.load(slots + row)
    inside = column < DIM // 2
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + column, inside, 0.0)
    cos = tl.cos(angles) * scale
    sin = tl.sin(angles) * scale
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM

    head = tl.arange(0, HEAD_BLOCK)[:, None]
    places = head * DIM + column
    source = qkv + places
    target = queries + row * HEADS * DIM + places
    _rotate(source, target, inside & (head < HEADS), column, cos, sin, query_norm, query_eps, DIM)

    kv_head = tl.arange(0, KV_BLOCK)[:, None]
    writes = inside & (kv_head < KV_HEADS) & (slot >= 0) & (slot < capacity)
    keys = qkv + (HEADS + kv_head) * DIM + column
    stored = store + (kv_head.to(tl.int64) * capacity + slot) * (2 * DIM) + column
    _rotate(keys, stored, writes, column, cos, sin, key_norm, key_eps, DIM)
    for half in tl.static_range(2):
        values = tl.load(keys + KV_HEADS * DIM + half * (DIM // 2), writes, 0.0)
        tl.store(stored + DIM + half * (DIM // 2), _to_half(values), writes)


@triton.jit
def _rotate(source, target, mask, column, cos, sin, norm, eps, DIM: tl.constexpr):
    first = tl.load(source, mask, 0.0)
    second = tl.load(source + DIM // 2, mask, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
        first *= factor * tl.load(norm + column, column < DIM // 2, 0.0)
        second *= factor * tl.load(norm + DIM // 2 + column, column < DIM // 2, 0.0)
    tl.store(target, _to_half(first * cos - second * sin), mask)
    tl.store(target + DIM // 2, _to_half(second * cos + first * sin), mask)


@triton.jit
def _to_half(x):
    """Clamped to the format's range. NaN stays NaN."""
    return tl.where(x > _F16_MAX, _F16_MAX, tl.where(x < -_F16_MAX, -_F16_MAX, x)).to(tl.float16)


@triton.jit(do_not_specialize=["together", "items", "window", "capacity"])
def _attend(
    queries, store, pages, pieces, positions, trails, parts, weights, together, items, window, capacity, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """A piece has `items` programs: `together` for a block of its pairs and a split each, then one for each row."""
    piece = pieces + tl.program_id(0) // items * 4
    item = tl.program_id(0) % items
    kv_head = tl.program_id(1)
    first = tl.load(piece)
    rows = tl.load(piece + 1)
    table = pages + tl.load(piece + 2)
    tree = tl.load(piece + 3)
    lane = tl.arange(0, _PAIRS)
    alone = item >= together
    pair = tl.where(alone, (item - together) * GROUP, item // _SPLITS * _PAIRS) + lane
    live = (pair < rows * GROUP) & (lane < tl.where(alone, GROUP, _PAIRS))
    position = tl.load(positions + first + pair // GROUP, live, -1)
    deepest = tl.max(tl.load(positions + first + tl.arange(0, PIECE), tl.arange(0, PIECE) < rows, -1), 0)
    tree_tiles = tl.where(deepest < tree, 0, deepest // _TILE - tree // _TILE + 1)
    has_nodes = ((item - tree // _TILE) & (_SPLITS - 1)) < tree_tiles
    last = tl.max(position, 0)
    turns = tl.where(last < 0, 0, tl.where(alone, tree_tiles, tl.where(has_nodes, 0, 1)))
    if turns > 0:
        column = tl.arange(0, WIDE)[None, :]
        head = (first + pair // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + pair % GROUP
        mask = (position >= 0)[:, None] & (column < DIM)
        query = tl.load(queries + head[:, None] * DIM + column, mask, 0.0)
        earliest = tl.maximum(tl.min(tl.where(position < 0, last, position), 0) - window + 1, 0) // _TILE
        trail = trails + (first + item - together) * PIECE - tree
        stored = store + kv_head.to(tl.int64) * capacity * (2 * DIM)
        for turn in range(turns):
            split = (tl.where(alone, tree // _TILE, item) + turn) & (_SPLITS - 1)
            top = tl.full((_PAIRS,), -1e30, tl.float32)
            mass = tl.zeros((_PAIRS,), tl.float32)
            total = tl.zeros((_PAIRS, WIDE), tl.float32)
            # A tile that a row cannot see multiplies its sums by exactly 1, and adds exactly 0.
            for tile in range(earliest + ((split - earliest) & (_SPLITS - 1)), last // _TILE + 1, _SPLITS):
                at = tile * _TILE + tl.arange(0, _TILE)
                page = tl.load(table + at // PAGE, (at <= last) & (at < tree), 0)
                node = tl.load(trail + at, (at <= last) & (at >= tree), 0)
                slot = tl.where(at < tree, page * PAGE + at % PAGE, node)
                places = stored + slot.to(tl.int64)[:, None] * (2 * DIM) + column
                present = (at <= last)[:, None] & (column < DIM)
                keys = tl.load(places, present, 0.0)
                values = tl.load(places + DIM, present, 0.0)
                behind = position[:, None] - at[None, :]
                scores = tl.dot(query, tl.trans(keys)) * scale
                scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                odds = tl.exp2(scores - new_top[:, None])
                fade = tl.exp2(top - new_top)
                mass = mass * fade + tl.sum(odds, 1)
                total = tl.dot(odds.to(tl.float16), values, total * fade[:, None])
                top = new_top
            place = head * _SPLITS + split
            empty = mass == 0
            mass = tl.where(empty, 1.0, mass)
            tl.store(weights + place, tl.where(empty, -float("inf"), top + tl.log2(mass)), position >= 0)
            tl.store(parts + place[:, None] * DIM + column, _to_half(total / mass[:, None]), mask & ~empty[:, None])


@triton.jit
def _fold(
    parts, weights, positions, out, HEADS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    head = row * HEADS + own
    column = tl.arange(0, WIDE)[None, :]
    live = (own < HEADS) & (tl.load(positions + row) >= 0)
    top = tl.full((BLOCK, 1), -1e30, tl.float32)
    for split in tl.static_range(_SPLITS):
        top = tl.maximum(top, tl.load(weights + head * _SPLITS + split, live, -float("inf")))
    mass = tl.zeros((BLOCK, 1), tl.float32)
    total = tl.zeros((BLOCK, WIDE), tl.float32)
    for split in tl.static_range(_SPLITS):
        odds = tl.exp2(tl.load(weights + head * _SPLITS + split, live, -float("inf")) - top)
        part = tl.load(parts + (head * _SPLITS + split) * DIM + column, (odds != 0) & (column < DIM), 0.0)
        mass += odds
        total += odds * part.to(tl.float32)
    total /= tl.where(mass == 0, 1.0, mass)
    tl.store(out + head * DIM + column, total.to(out.dtype.element_ty), (own < HEADS) & (column < DIM))


@triton.jit(do_not_specialize=["pairs", "heads", "capacity"])
def _move_slots(
    store, sources, targets, row_slots, pairs, heads, capacity,
    SIZE: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, WIDE)[None, :]
    places = store + head.to(tl.int64) * capacity * SIZE + column
    mask = (head < heads) & (column < SIZE)
    for pair in range(tl.program_id(0) * pairs, (tl.program_id(0) + 1) * pairs):
        source = tl.load(sources + pair).to(tl.int64)
        target = tl.load(targets + pair).to(tl.int64)
        if row_slots is not None:
            source = tl.load(row_slots + source, source >= 0, -1).to(tl.int64)
            target = tl.load(row_slots + target, target >= 0, -1).to(tl.int64)
        if (source >= 0) & (source != target):
            tl.store(places + target * SIZE, tl.load(places + source * SIZE, mask), mask)
            tl.debug_barrier()  # the next pair may overwrite this one's source
