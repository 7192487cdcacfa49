"""Paged attention with tree masks. A row's result depends, to the bit, only on its query and on the keys that it sees.

This is split-KV attention, as in Flash-Decoding, except that the splits do not depend on the batch. Keys are cut into
tiles by position, starting at 0, and key tile t belongs to split t mod `_SPLITS`. One kernel runs an online softmax
over each split's tiles in order, and a second kernel combines the splits in order.

A query tile is up to 64 consecutive rows of one request, which normally share their loads of keys. Rows of a tree
cannot share a key tile that reaches into the tree: to get the bits of plain decoding, each row must load its own
ancestors into the lanes of their positions. So the splits with such a key tile are computed for each row separately.

Prefill, decode and verify run the same compiled kernel. The online softmax's variables are named as in FlashAttention.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends import base
from tercel.backends.base import AttentionSpec
from tercel.backends.cuda.layout import ENDLESS, QUERY_TILE, Layout
from tercel.backends.cuda.rotary import Rotation, rotate_and_store, to_half

_SPLITS = tl.constexpr(8)
_VALUES_COMBINED_AT_ONCE = 1024
_VALUES_MOVED_AT_ONCE = 4096


class AttentionTile(NamedTuple):
    queries: int  # in one program. A query is one head of one row
    keys: int
    warps: int

    def stages(self, dim_block: int, shared_memory: int) -> int:
        """Return the most pipeline stages (`num_stages`) that fit in shared memory. Stages do not change the bits.

        A tile's page numbers are loaded a stage before its keys, so each further buffer of keys takes two stages.
        """
        key_and_value = 4 * self.keys * dim_block
        buffers = (shared_memory - 2 * self.queries * (dim_block + self.keys)) // key_and_value
        return 5 if buffers >= 3 else 3 if buffers == 2 else 1


# By the head dimension, rounded up to a power of two. With one pipeline stage, each tile fits in 99 KB of shared
# memory, which is the least that a supported GPU has.
_TILES = {
    128: AttentionTile(queries=64, keys=64, warps=4),
    256: AttentionTile(queries=32, keys=32, warps=4),
    512: AttentionTile(queries=16, keys=32, warps=4),
    1024: AttentionTile(queries=16, keys=16, warps=8),
}


@dataclass(slots=True)
class KVStore(base.KVStore):
    slots: Tensor  # float16 [layer, head, slot, key or value, dimension]; a latent store has only keys
    page_size: int

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self.slots.shape[2]

    @property
    def pages(self) -> int:
        return self.capacity // self.page_size

    @property
    def latent(self) -> bool:
        return self.slots.shape[3] == 1


@dataclass(slots=True)
class Attention:
    spec: AttentionSpec
    rotation: Rotation
    sinks: Tensor | None  # multiplied by log2(e), since the kernels use exp2

    @property
    def form(self) -> Hashable:
        """A key that is equal for those of a model's layers that the kernels run in the same way."""
        spec = self.spec
        return spec.heads, spec.kv_heads, spec.head_dim, spec.window, spec.writes, spec.prefix_only


def attend(
    qkv: Tensor, attention: Attention, store: KVStore, layout: Layout, dtype: torch.dtype, shared_memory: int
) -> Tensor:
    """Store the rows' keys and values, attend in each split, and combine the splits."""
    spec = attention.spec
    rows = len(qkv)
    heads = spec.heads
    head_dim = spec.head_dim
    out = qkv.new_empty(rows, heads * head_dim, dtype=dtype)
    if not rows:
        return out
    layer = store.slots[spec.layer]
    queries = rotate_and_store(qkv, spec, attention.rotation, layer, layout)

    dim_block = max(triton.next_power_of_2(head_dim), 16)
    tile = _TILES[max(dim_block, min(_TILES))]
    sharing = heads // spec.kv_heads  # query heads for each KV head
    # A program takes `group` query heads of one KV head, so that they share their loads of keys.
    group = max(size for size in range(1, tile.queries + 1) if sharing % size == 0)
    positions = layout.prefix_ends if spec.prefix_only else layout.positions
    has_trees = layout.ancestor_slots is not None and not spec.prefix_only
    split_outputs = queries.new_empty(rows, heads, _SPLITS.value, head_dim)
    split_lse = qkv.new_empty(rows, heads, _SPLITS.value)  # the log2 of each split's sum of exponentials
    shared_programs = triton.cdiv(layout.most_tile_rows * group, tile.queries) * _SPLITS.value
    tile_programs = shared_programs + (layout.most_tile_rows if has_trees else 0)
    _attend[len(layout.query_tiles) * tile_programs, heads // group](
        queries=queries,
        store=layer,
        pages=layout.pages,
        query_tiles=layout.query_tiles,
        positions=positions,
        ancestor_slots=layout.ancestor_slots if has_trees else layout.slots,  # unread without trees
        split_outputs=split_outputs,
        split_lse=split_lse,
        shared_programs=shared_programs,
        tile_programs=tile_programs,
        window=min(spec.window or ENDLESS.value, ENDLESS.value),
        capacity=store.capacity,
        scale=math.log2(math.e) * (spec.score_scale or head_dim**-0.5),
        HEADS=heads,
        SHARING=sharing,
        GROUP=group,
        DIM=head_dim,
        DIM_BLOCK=dim_block,
        LATENT=store.latent,
        PAGE=store.page_size,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages(dim_block, shared_memory),
        enable_fp_fusion=False,
    )
    head_block = _VALUES_COMBINED_AT_ONCE // dim_block
    _combine_splits[rows, triton.cdiv(heads, head_block)](
        split_outputs=split_outputs,
        split_lse=split_lse,
        positions=positions,
        sinks=attention.sinks,
        out=out,
        HEADS=heads,
        DIM=head_dim,
        DIM_BLOCK=dim_block,
        HEAD_BLOCK=head_block,
    )
    return out


def move_slots(store: KVStore, sources: Tensor, targets: Tensor, row_slots: Tensor | None = None) -> None:
    """Copy the KV in slots `sources` to slots `targets`, in every layer. A source of -1 is skipped.

    Both are [lists, pairs]. The pairs of a list are copied in turn, but lists run in parallel, so no two lists may
    share a slot. With `row_slots`, both hold row numbers instead, and `row_slots` has each row's slot.
    """
    layers, heads, capacity, parts, head_dim = store.slots.shape
    size_block = triton.next_power_of_2(parts * head_dim)
    head_block = _VALUES_MOVED_AT_ONCE // size_block
    if sources.numel():
        _move_slots[len(sources), triton.cdiv(layers * heads, head_block)](
            store=store.slots,
            sources=sources,
            targets=targets,
            row_slots=row_slots,
            pairs=sources.shape[1],
            heads=layers * heads,
            capacity=capacity,
            SIZE=parts * head_dim,
            SIZE_BLOCK=size_block,
            HEAD_BLOCK=head_block,
        )


@triton.jit(do_not_specialize=["shared_programs", "tile_programs", "window", "capacity"])
def _attend(
    queries, store, pages, query_tiles, positions, ancestor_slots, split_outputs, split_lse,
    shared_programs, tile_programs, window, capacity, scale,
    HEADS: tl.constexpr, SHARING: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    LATENT: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Compute attention within each split, and store the split's output and its log-sum-exp.

    Axis 1 of the grid picks GROUP query heads. On axis 0, each query tile has `tile_programs` programs, of two kinds:

    - Each of the first `shared_programs` takes up to QUERIES queries and one split. It does nothing if that split has
      a key tile that reaches into the tree.
    - Each later program (`one_row`) takes one row of the tree, and all the splits that the first kind leaves out.
    """
    query_tile = query_tiles + tl.program_id(0) // tile_programs * 4
    program = tl.program_id(0) % tile_programs
    first_head = tl.program_id(1) * GROUP
    slot_size: tl.constexpr = DIM if LATENT else 2 * DIM
    first_row = tl.load(query_tile)
    rows = tl.load(query_tile + 1)
    page_table = pages + tl.load(query_tile + 2)
    tree_start = tl.load(query_tile + 3)
    lane = tl.arange(0, QUERIES)
    one_row = program >= shared_programs
    query = tl.where(one_row, (program - shared_programs) * GROUP, program // _SPLITS * QUERIES) + lane
    live = (query < rows * GROUP) & (lane < tl.where(one_row, GROUP, QUERIES))
    position = tl.load(positions + first_row + query // GROUP, live, -1)
    tile_row = tl.arange(0, QUERY_TILE)
    deepest = tl.max(tl.load(positions + first_row + tile_row, tile_row < rows, -1), 0)
    # How many key tiles reach into the tree, and whether a shared program's split has one of them.
    tree_tiles = tl.where(deepest < tree_start, 0, deepest // KEYS - tree_start // KEYS + 1)
    has_nodes = ((program - tree_start // KEYS) & (_SPLITS - 1)) < tree_tiles
    last = tl.max(position, 0)
    # How many splits this program computes.
    splits = tl.where(last < 0, 0, tl.where(one_row, tree_tiles, tl.where(has_nodes, 0, 1)))
    if splits > 0:
        column = tl.arange(0, DIM_BLOCK)[None, :]
        head = (first_row + query // GROUP).to(tl.int64) * HEADS + first_head + query % GROUP
        mask = (position >= 0)[:, None] & (column < DIM)
        q = tl.load(queries + head[:, None] * DIM + column, mask, 0.0)
        first_tile = tl.maximum(tl.min(tl.where(position < 0, last, position), 0) - window + 1, 0) // KEYS
        ancestors = ancestor_slots + (first_row + program - shared_programs) * QUERY_TILE - tree_start  # by position
        stored = store + (first_head // SHARING).to(tl.int64) * capacity * slot_size
        for done in range(splits):
            split = (tl.where(one_row, tree_start // KEYS, program) + done) & (_SPLITS - 1)
            row_max = tl.full((QUERIES,), -1e30, tl.float32)
            row_sum = tl.zeros((QUERIES,), tl.float32)
            acc = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
            # A key tile that a row cannot see multiplies the row's sums by exactly 1, and adds exactly 0.
            for tile in range(first_tile + ((split - first_tile) & (_SPLITS - 1)), last // KEYS + 1, _SPLITS):
                key_position = tile * KEYS + tl.arange(0, KEYS)
                present = key_position <= last
                in_tree = key_position >= tree_start
                page = tl.load(page_table + key_position // PAGE, present & ~in_tree, 0)
                node_slot = tl.load(ancestors + key_position, present & in_tree, 0)
                slot = tl.where(in_tree, node_slot, page * PAGE + key_position % PAGE)
                keys = stored + slot.to(tl.int64)[:, None] * slot_size + column
                key_mask = present[:, None] & (column < DIM)
                k = tl.load(keys, key_mask, 0.0)
                v = k if LATENT else tl.load(keys + DIM, key_mask, 0.0)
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
            tl.store(outputs, to_half(acc / row_sum[:, None]), mask & ~empty[:, None])


@triton.jit
def _combine_splits(
    split_outputs, split_lse, positions, sinks, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    """Average the splits' outputs for some heads of one row, each weighted by its sum of exponentials."""
    row = tl.program_id(0).to(tl.int64)
    head_in_row = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    head = row * HEADS + head_in_row
    column = tl.arange(0, DIM_BLOCK)[None, :]
    live = (head_in_row < HEADS) & (tl.load(positions + row) >= 0)
    sink = tl.full((HEAD_BLOCK, 1), -float("inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head_in_row, live, -float("inf"))
    row_max = tl.maximum(sink, -1e30)
    for split in tl.static_range(_SPLITS):
        row_max = tl.maximum(row_max, tl.load(split_lse + head * _SPLITS + split, live, -float("inf")))
    row_sum = tl.exp2(sink - row_max)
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
