"""Paged tree attention whose bits depend only on a row's query and on the keys that it sees.

Keys form tiles by position, from 0, and key tile t belongs to split t mod SPLITS. A split is summed in order, and the
splits are combined in order. The rows of a query tile (up to 64, of one request) read a split together. But a key tile
that holds tree nodes differs from row to row, since each row must find its own ancestors in the lanes of their
positions. So each row of a tree reads the one or two splits with such key tiles alone.

Prefill, decode and verify run the same compiled kernel. Its online softmax has FlashAttention's names.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends import Unsupported, base
from tercel.backends.base import AttentionSpec
from tercel.backends.cuda.layout import ENDLESS, QUERY_TILE, Layout
from tercel.backends.cuda.rowwise import Norm

_KEY_TILE = tl.constexpr(64)
_SPLITS = tl.constexpr(8)
_QUERIES = tl.constexpr(64)  # in one program. A query is one head of one row
_F16_MAX = tl.constexpr(65504.0)
_HEADS_COMBINED_AT_ONCE = 8
_HEADS_MOVED_AT_ONCE = 16
MOST_GROUP = _QUERIES.value  # query heads that share a KV head
MOST_HEAD_DIM = 256


@dataclass(slots=True)
class KVStore(base.KVStore):
    slots: Tensor  # float16 [layer, head, slot, key or value, dimension]
    page_size: int

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self.slots.shape[2]

    @property
    def pages(self) -> int:
        return self.capacity // self.page_size


@dataclass(slots=True)
class Attention:
    spec: AttentionSpec
    frequencies: Tensor
    query_norm: Norm | None
    key_norm: Norm | None


def check_supported(spec: AttentionSpec) -> None:
    """Raise `Unsupported` for a layer that these kernels would not compute as the spec says."""
    if spec.head_dim > MOST_HEAD_DIM or spec.heads > MOST_GROUP * spec.kv_heads:
        limits = f"{MOST_HEAD_DIM} dimensions, and {MOST_GROUP} of them share a KV head"
        raise Unsupported(f"its attention heads have at most {limits}")
    reads_only = spec.prefix_only or not spec.writes
    if spec.value_norm or spec.score_scale or reads_only or 2 * len(spec.frequencies) < spec.head_dim:
        raise Unsupported("it has no latent, read-only or partly rotated attention")
    if spec.sinks is not None or spec.query_scaling:
        raise Unsupported("its attention has no sinks, and does not scale queries by position")


def attend(qkv: Tensor, attention: Attention, store: KVStore, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Store the rows' keys and values, attend in each split, and combine the splits."""
    spec = attention.spec
    rows = len(qkv)
    heads = spec.heads
    head_dim = spec.head_dim
    group = spec.heads // spec.kv_heads
    out = qkv.new_empty(rows, heads * head_dim, dtype=dtype)
    if not rows:
        return out
    layer = store.slots[spec.layer]
    dim_block = max(triton.next_power_of_2(head_dim), 16)
    queries = torch.empty_like(out, dtype=torch.float16)
    query_norm = attention.query_norm
    key_norm = attention.key_norm
    _rotate_and_store[(rows,)](
        qkv=qkv,
        queries=queries,
        store=layer,
        positions=layout.positions,
        slots=layout.slots,
        frequencies=attention.frequencies,
        query_norm=query_norm.weight if query_norm else None,
        key_norm=key_norm.weight if key_norm else None,
        query_eps=query_norm.eps if query_norm else 0.0,
        key_eps=key_norm.eps if key_norm else 0.0,
        scale=float(spec.rotary_scale),
        capacity=store.capacity,
        HEADS=heads,
        KV_HEADS=spec.kv_heads,
        DIM=head_dim,
        HEAD_BLOCK=triton.next_power_of_2(heads),
        KV_BLOCK=triton.next_power_of_2(spec.kv_heads),
        HALF_BLOCK=dim_block // 2,
        num_warps=8,
    )

    split_outputs = queries.new_empty(rows, heads, _SPLITS.value, head_dim)
    split_lse = qkv.new_empty(rows, heads, _SPLITS.value)  # the log2 of each split's sum of exponentials
    shared_programs = triton.cdiv(layout.most_tile_rows * group, _QUERIES.value) * _SPLITS.value
    tile_programs = shared_programs + (0 if layout.ancestor_slots is None else layout.most_tile_rows)
    _attend[len(layout.query_tiles) * tile_programs, spec.kv_heads](
        queries=queries,
        store=layer,
        pages=layout.pages,
        query_tiles=layout.query_tiles,
        positions=layout.positions,
        ancestor_slots=layout.slots if layout.ancestor_slots is None else layout.ancestor_slots,  # unread without trees
        split_outputs=split_outputs,
        split_lse=split_lse,
        shared_programs=shared_programs,
        tile_programs=tile_programs,
        window=min(spec.window or ENDLESS.value, ENDLESS.value),
        capacity=store.capacity,
        scale=math.log2(math.e) / math.sqrt(head_dim),
        HEADS=heads,
        GROUP=group,
        DIM=head_dim,
        DIM_BLOCK=dim_block,
        PAGE=store.page_size,
        num_warps=4,
        num_stages=5 if dim_block <= 128 else 2,  # finding the pages takes half of the stages
        enable_fp_fusion=False,
    )
    _combine_splits[rows, triton.cdiv(heads, _HEADS_COMBINED_AT_ONCE)](
        split_outputs=split_outputs,
        split_lse=split_lse,
        positions=layout.positions,
        out=out,
        HEADS=heads,
        DIM=head_dim,
        DIM_BLOCK=dim_block,
        HEAD_BLOCK=_HEADS_COMBINED_AT_ONCE,
    )
    return out


def move_slots(store: KVStore, sources: Tensor, targets: Tensor, row_slots: Tensor | None = None) -> None:
    """Copy slots. `sources` and `targets` are [lists, pairs] of slots, or with `row_slots` of rows that stand for them.

    A list's pairs are copied in turn, and no two lists may share a slot. Source -1 is skipped.
    """
    layers, heads, capacity, _, head_dim = store.slots.shape
    if sources.numel():
        _move_slots[len(sources), triton.cdiv(layers * heads, _HEADS_MOVED_AT_ONCE)](
            store=store.slots,
            sources=sources,
            targets=targets,
            row_slots=row_slots,
            pairs=sources.shape[1],
            heads=layers * heads,
            capacity=capacity,
            SIZE=2 * head_dim,
            SIZE_BLOCK=triton.next_power_of_2(2 * head_dim),
            HEAD_BLOCK=_HEADS_MOVED_AT_ONCE,
        )


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    qkv, queries, store, positions, slots, frequencies, query_norm, key_norm, query_eps, key_eps, scale, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write one row's rotated queries to `queries`, and its rotated keys and its values to its slot."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, HALF_BLOCK)[None, :]
    slot = tl.load(slots + row)
    inside = column < DIM // 2
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + column, inside, 0.0)
    cos = tl.cos(angles) * scale
    sin = tl.sin(angles) * scale
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM

    head = tl.arange(0, HEAD_BLOCK)[:, None]
    offsets = head * DIM + column
    source = qkv + offsets
    target = queries + row * HEADS * DIM + offsets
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
    """Convert to float16, clamped to its range. NaN stays NaN."""
    return tl.where(x > _F16_MAX, _F16_MAX, tl.where(x < -_F16_MAX, -_F16_MAX, x)).to(tl.float16)


@triton.jit(do_not_specialize=["shared_programs", "tile_programs", "window", "capacity"])
def _attend(
    queries, store, pages, query_tiles, positions, ancestor_slots, split_outputs, split_lse,
    shared_programs, tile_programs, window, capacity, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Attend some queries of one KV head to one or two splits, and store each split's output and log-sum-exp.

    Each query tile has `tile_programs` programs. The first `shared_programs` take 64 queries and one split each, and
    skip a split that holds tree nodes. Each later program takes one row of a tree, and the splits that were skipped.
    """
    query_tile = query_tiles + tl.program_id(0) // tile_programs * 4
    program = tl.program_id(0) % tile_programs
    kv_head = tl.program_id(1)
    first_row = tl.load(query_tile)
    rows = tl.load(query_tile + 1)
    page_table = pages + tl.load(query_tile + 2)
    tree_start = tl.load(query_tile + 3)
    lane = tl.arange(0, _QUERIES)
    one_row = program >= shared_programs
    query = tl.where(one_row, (program - shared_programs) * GROUP, program // _SPLITS * _QUERIES) + lane
    live = (query < rows * GROUP) & (lane < tl.where(one_row, GROUP, _QUERIES))
    position = tl.load(positions + first_row + query // GROUP, live, -1)
    tile_row = tl.arange(0, QUERY_TILE)
    deepest = tl.max(tl.load(positions + first_row + tile_row, tile_row < rows, -1), 0)
    tree_tiles = tl.where(deepest < tree_start, 0, deepest // _KEY_TILE - tree_start // _KEY_TILE + 1)
    has_nodes = ((program - tree_start // _KEY_TILE) & (_SPLITS - 1)) < tree_tiles
    last = tl.max(position, 0)
    splits = tl.where(last < 0, 0, tl.where(one_row, tree_tiles, tl.where(has_nodes, 0, 1)))
    if splits > 0:
        column = tl.arange(0, DIM_BLOCK)[None, :]
        head = (first_row + query // GROUP).to(tl.int64) * HEADS + kv_head * GROUP + query % GROUP
        mask = (position >= 0)[:, None] & (column < DIM)
        q = tl.load(queries + head[:, None] * DIM + column, mask, 0.0)
        first_tile = tl.maximum(tl.min(tl.where(position < 0, last, position), 0) - window + 1, 0) // _KEY_TILE
        ancestors = ancestor_slots + (first_row + program - shared_programs) * QUERY_TILE - tree_start  # by position
        stored = store + kv_head.to(tl.int64) * capacity * (2 * DIM)
        for done in range(splits):
            split = (tl.where(one_row, tree_start // _KEY_TILE, program) + done) & (_SPLITS - 1)
            row_max = tl.full((_QUERIES,), -1e30, tl.float32)
            row_sum = tl.zeros((_QUERIES,), tl.float32)
            acc = tl.zeros((_QUERIES, DIM_BLOCK), tl.float32)
            # A key tile that a row cannot see multiplies the row's sums by exactly 1, and adds exactly 0.
            for tile in range(first_tile + ((split - first_tile) & (_SPLITS - 1)), last // _KEY_TILE + 1, _SPLITS):
                key_position = tile * _KEY_TILE + tl.arange(0, _KEY_TILE)
                present = key_position <= last
                in_tree = key_position >= tree_start
                page = tl.load(page_table + key_position // PAGE, present & ~in_tree, 0)
                node_slot = tl.load(ancestors + key_position, present & in_tree, 0)
                slot = tl.where(in_tree, node_slot, page * PAGE + key_position % PAGE)
                keys = stored + slot.to(tl.int64)[:, None] * (2 * DIM) + column
                key_mask = present[:, None] & (column < DIM)
                k = tl.load(keys, key_mask, 0.0)
                v = tl.load(keys + DIM, key_mask, 0.0)
                distance = position[:, None] - key_position[None, :]
                scores = tl.dot(q, tl.trans(k)) * scale
                scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                p = tl.exp2(scores - new_max[:, None])
                alpha = tl.exp2(row_max - new_max)
                row_sum = row_sum * alpha + tl.sum(p, 1)
                acc = tl.dot(p.to(tl.float16), v, acc * alpha[:, None])
                row_max = new_max
            entry = head * _SPLITS + split
            empty = row_sum == 0
            row_sum = tl.where(empty, 1.0, row_sum)
            tl.store(split_lse + entry, tl.where(empty, -float("inf"), row_max + tl.log2(row_sum)), position >= 0)
            outputs = split_outputs + entry[:, None] * DIM + column
            tl.store(outputs, _to_half(acc / row_sum[:, None]), mask & ~empty[:, None])


@triton.jit
def _combine_splits(
    split_outputs, split_lse, positions, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    """Average the splits' outputs for some heads of one row, each weighted by its sum of exponentials."""
    row = tl.program_id(0).to(tl.int64)
    head_in_row = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    head = row * HEADS + head_in_row
    column = tl.arange(0, DIM_BLOCK)[None, :]
    live = (head_in_row < HEADS) & (tl.load(positions + row) >= 0)
    row_max = tl.full((HEAD_BLOCK, 1), -1e30, tl.float32)
    for split in tl.static_range(_SPLITS):
        row_max = tl.maximum(row_max, tl.load(split_lse + head * _SPLITS + split, live, -float("inf")))
    row_sum = tl.zeros((HEAD_BLOCK, 1), tl.float32)
    acc = tl.zeros((HEAD_BLOCK, DIM_BLOCK), tl.float32)
    for split in tl.static_range(_SPLITS):
        p = tl.exp2(tl.load(split_lse + head * _SPLITS + split, live, -float("inf")) - row_max)
        output = tl.load(split_outputs + (head * _SPLITS + split) * DIM + column, (p != 0) & (column < DIM), 0.0)
        row_sum += p
        acc += p * output.to(tl.float32)
    acc /= tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(out + head * DIM + column, acc.to(out.dtype.element_ty), (head_in_row < HEADS) & (column < DIM))


@triton.jit(do_not_specialize=["pairs", "heads", "capacity"])
def _move_slots(
    store, sources, targets, row_slots, pairs, heads, capacity,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, SIZE_BLOCK)[None, :]
    slot_zero = store + head.to(tl.int64) * capacity * SIZE + column
    mask = (head < heads) & (column < SIZE)
    for pair in range(tl.program_id(0) * pairs, (tl.program_id(0) + 1) * pairs):
        source = tl.load(sources + pair).to(tl.int64)
        target = tl.load(targets + pair).to(tl.int64)
        if row_slots is not None:
            source = tl.load(row_slots + source, source >= 0, -1).to(tl.int64)
            target = tl.load(row_slots + target, target >= 0, -1).to(tl.int64)
        if (source >= 0) & (source != target):
            tl.store(slot_zero + target * SIZE, tl.load(slot_zero + source * SIZE, mask), mask)
            tl.debug_barrier()  # the next pair may overwrite this one's source
