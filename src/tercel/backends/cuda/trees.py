"""Kernels that start, grow, select, lay out and accept trees on the device. One warp serves each request.

A tree is a row of tokens and a row of parents. A parent comes before its children, and unused nodes are ABSENT.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.cuda.attention import KVStore
from tercel.backends.cuda.faults import BAD_PAGE, PAST_LEASE, Faults, any_of, report
from tercel.backends.cuda.inputs import (
    ADJUSTS,
    LEASED,
    MODEL_DRAFTS,
    NODES,
    PAGES,
    RECORD,
    REQUEST_SLOT,
    START,
    TOKEN,
    TREE,
)
from tercel.backends.cuda.layout import ENDLESS, QUERY_TILE, Layout
from tercel.backends.cuda.sampling import NO_COLUMN, Ranking

ABSENT = tl.constexpr(-2)  # as a parent; -1 is the token before the tree
MOST_WIDTH = tl.constexpr(16)  # children of a node
_PAGES_CHECKED_AT_ONCE = tl.constexpr(1024)


class Trees(NamedTuple):
    """A round's requests, and the tree that the target verifies for each."""

    inputs: Tensor  # the input buffer
    faults: Faults
    request_slots: Tensor  # [request]; -1 for padding
    starts: Tensor  # [request]: the root's position
    tokens: Tensor  # [request, node]; node 0 is the root
    parents: Tensor


class DraftBuffers(NamedTuple):
    """The candidates that a draft model has proposed.

    Entry `level * width + i` is the i-th node that was expanded at that level. Level 0 expands only the root.
    """

    expanded: Tensor  # [request, entry]: which candidate the entry is
    parents: Tensor  # [request, entry]: the tree in the draft's KV, which leaves out level 0
    tokens: Tensor  # [request, entry, child]: the candidates
    scores: Tensor  # [request, entry, child]: the logarithm of each candidate's path probability


class Path(NamedTuple):
    """The accepted nodes of each tree, as [request, depth], with -1 past the end. The root is at depth 0."""

    rows: Tensor  # in the target's pass
    tokens: Tensor
    following: Tensor  # the token that was sampled at each node
    parents: Tensor  # of the path as a chain
    targets: Tensor  # the rows in whose slots the nodes' KV belongs
    last: Tensor  # [request]: where the path's last node is in the flattened [request, depth] tensors


def init_trees(inputs: Tensor, faults: Faults, next_roots: Tensor, requests: int, nodes: int) -> Trees:
    """Make trees of the roots, and of the nodes that the host drafted.

    `next_roots` is [request slot, (position, token)], as `accept` left it.
    """
    trees = Trees(
        inputs,
        faults,
        request_slots=inputs.new_empty(requests),
        starts=inputs.new_empty(requests),
        tokens=inputs.new_empty(requests, nodes),
        parents=inputs.new_empty(requests, nodes),
    )
    _init_trees[(requests,)](
        inputs=inputs,
        next_roots=next_roots,
        request_slots=trees.request_slots,
        starts=trees.starts,
        tokens=trees.tokens,
        parents=trees.parents,
        nodes=nodes,
        num_warps=1,
    )
    return trees


def lay_out(trees: Trees, parents: Tensor, nodes: range, group: int, store: KVStore, chain: bool, shift: int) -> Layout:
    """Lay out one row for each of `nodes`, in one cache group.

    `parents` has a tree for each request, whose node 0 has the root's index + `shift`. A `chain` has no branches.
    """
    inputs = trees.inputs
    requests = len(trees.starts)
    rows = requests * len(nodes)
    layout = Layout(
        pages=inputs,
        query_tiles=inputs.new_empty(requests, 4),
        positions=inputs.new_empty(rows),
        prefix_ends=inputs.new_empty(rows),
        slots=inputs.new_empty(rows),
        ancestor_slots=None if chain else inputs.new_empty(rows, QUERY_TILE.value),
        most_tile_rows=len(nodes),
    )
    _lay_out[(requests,)](
        inputs=inputs,
        starts=trees.starts,
        parents=parents,
        query_tiles=layout.query_tiles,
        positions=layout.positions,
        prefix_ends=layout.prefix_ends,
        slots=layout.slots,
        ancestor_slots=layout.ancestor_slots,
        faults=trees.faults.flags,
        stride=parents.stride(0),
        first=nodes.start,
        count=len(nodes),
        shift=shift,
        group=group,
        page_size=store.page_size,
        store_pages=store.pages,
        num_warps=1,
    )
    return layout


def grow(
    trees: Trees, buffers: DraftBuffers, children: Ranking, token_ids: Tensor | None, level: int
) -> tuple[Tensor, Tensor]:
    """Add one level's children to the candidates, and choose the best of them to expand next.

    Return the chosen children's tokens, and their parents' rows in the draft pass that has just run.
    """
    requests = len(trees.starts)
    width = children.columns.shape[1]
    next_tokens = trees.inputs.new_empty(requests * width)
    next_rows = trees.inputs.new_empty(requests * width)
    _grow[(requests,)](
        inputs=trees.inputs,
        expanded=buffers.expanded,
        parents=buffers.parents,
        tokens=buffers.tokens,
        scores=buffers.scores,
        columns=children.columns,
        logprobs=children.logprobs,
        token_ids=token_ids,
        next_tokens=next_tokens,
        next_rows=next_rows,
        entries=buffers.expanded.stride(0),
        candidates=buffers.tokens.stride(0),
        level=level,
        width=width,
        num_warps=1,
    )
    return next_tokens, next_rows


def select(trees: Trees, buffers: DraftBuffers, levels: int, width: int) -> None:
    """Fill the trees with the likeliest candidates, best first."""
    requests, nodes = trees.tokens.shape
    count = levels * width * width
    _select[(requests,)](
        inputs=trees.inputs,
        expanded=buffers.expanded,
        tokens=buffers.tokens,
        scores=buffers.scores,
        tree_tokens=trees.tokens,
        tree_parents=trees.parents,
        entries=buffers.expanded.stride(0),
        candidates=buffers.tokens.stride(0),
        count=count,
        width=width,
        nodes=nodes,
        BLOCK=max(triton.next_power_of_2(count), 128),
        num_warps=1,
    )


def accept(trees: Trees, sampled: Tensor, next_roots: Tensor, counts: Tensor, outputs: Tensor) -> Path:
    """Follow the sampled tokens down the trees, and update each request slot's next root and token `counts`.

    A row of `outputs` gets the number of drafts in the tree, then the path's sampled tokens, and then its nodes.
    """
    inputs = trees.inputs
    requests, nodes = trees.tokens.shape
    longest = outputs.shape[1] // 2
    path = Path(
        rows=inputs.new_empty(requests, longest),
        tokens=inputs.new_empty(requests, longest),
        following=inputs.new_empty(requests, longest),
        parents=inputs.new_empty(requests, longest),
        targets=inputs.new_empty(requests, longest),
        last=inputs.new_empty(requests),
    )
    _accept[(requests,)](
        inputs=inputs,
        starts=trees.starts,
        tokens=trees.tokens,
        parents=trees.parents,
        sampled=sampled,
        next_roots=next_roots,
        counts=counts,
        outputs=outputs,
        rows=path.rows,
        path_tokens=path.tokens,
        following=path.following,
        chain=path.parents,
        targets=path.targets,
        last=path.last,
        nodes=nodes,
        longest=longest,
        vocabulary=counts.shape[1],
        num_warps=1,
    )
    return path


@triton.jit(do_not_specialize=["nodes"])
def _init_trees(inputs, next_roots, request_slots, starts, tokens, parents, nodes):
    request = tl.program_id(0)
    node = tl.arange(0, QUERY_TILE)
    record = inputs + request * RECORD
    request_slot = tl.load(record + REQUEST_SLOT)
    start = tl.load(record + START)
    count = tl.load(record + NODES)
    root = tl.where(start < 0, tl.load(next_roots + 2 * request_slot + 1, start < 0, 0), tl.load(record + TOKEN))
    tl.store(request_slots + request, request_slot)
    tl.store(starts + request, tl.where(start < 0, tl.load(next_roots + 2 * request_slot, start < 0, 0), start))
    given = inputs + tl.load(record + TREE) + node - 1
    drafted = (node > 0) & (node <= count)
    token = tl.where(node == 0, root, tl.load(given, drafted, 0))
    parent = tl.where((node == 0) & (request_slot >= 0), -1, tl.load(given + count, drafted, ABSENT))
    tl.store(tokens + request * nodes + node, token, node < nodes)
    tl.store(parents + request * nodes + node, parent, node < nodes)


@triton.jit(do_not_specialize=["stride", "first", "count", "shift", "group", "page_size", "store_pages"])
def _lay_out(
    inputs, starts, parents, query_tiles, positions, prefix_ends, slots, ancestor_slots, faults,
    stride, first, count, shift, group, page_size, store_pages,
):  # fmt: skip
    request = tl.program_id(0)
    own = tl.arange(0, QUERY_TILE)
    record = inputs + request * RECORD
    row = request * count + own
    start = tl.load(starts + request) + shift
    pages = tl.load(inputs + tl.load(record + PAGES) + group)
    parents += request * stride
    node = first + own
    parent = tl.load(parents + node, own < count, ABSENT)
    leased = tl.load(record + LEASED)
    fits = start + node < leased
    report(faults, PAST_LEASE, any_of((parent != ABSENT) & ~fits))
    bad_pages = _count_outside(inputs + pages, (leased + page_size - 1) // page_size, store_pages)
    report(faults, BAD_PAGE, bad_pages > 0)
    live = (parent != ABSENT) & fits & (bad_pages == 0)  # so attention need not check a slot
    tl.store(slots + row, _slot(inputs + pages, start + node, live, page_size), own < count)
    depth = node
    if ancestor_slots is not None:
        depth = depths_of(parents, parent)
        for up in range(tl.max(depth, 0) + 1):
            climbs = live & (up <= depth)
            slot = _slot(inputs + pages, start + node, climbs, page_size)
            tl.store(ancestor_slots + row * QUERY_TILE + depth - up, slot, climbs)
            node = tl.load(parents + node, climbs, 0)
    tl.store(positions + row, tl.where(live, start + depth, -1), own < count)
    tl.store(prefix_ends + row, tl.where(live, start - 1, -1), own < count)
    tl.store(query_tiles + 4 * request, request * count)
    tl.store(query_tiles + 4 * request + 1, count)
    tl.store(query_tiles + 4 * request + 2, pages)
    tl.store(query_tiles + 4 * request + 3, ENDLESS if ancestor_slots is None else start)


@triton.jit
def depths_of(parents, parent):
    """How many ancestors the nodes with these parents have in their tree."""
    depth = tl.zeros_like(parent)
    while tl.max(parent, 0) >= 0:
        depth += (parent >= 0).to(tl.int32)
        parent = tl.load(parents + parent, parent >= 0, -1)
    return depth


@triton.jit
def _count_outside(values, count, limit):
    outside = 0
    for start in range(0, count, _PAGES_CHECKED_AT_ONCE):
        index = start + tl.arange(0, _PAGES_CHECKED_AT_ONCE)
        value = tl.load(values + index, index < count, 0)
        outside += tl.sum(((value < 0) | (value >= limit)).to(tl.int32), 0)
    return outside


@triton.jit
def _slot(pages, index, live, page_size):
    return tl.where(live, tl.load(pages + index // page_size, live, 0) * page_size + index % page_size, -1)


@triton.jit(do_not_specialize=["entries", "candidates", "level", "width"])
def _grow(
    inputs, expanded, parents, tokens, scores, columns, logprobs, token_ids, next_tokens, next_rows,
    entries, candidates, level, width,
):  # fmt: skip
    request = tl.program_id(0)
    child = tl.arange(0, MOST_WIDTH * MOST_WIDTH)
    expanded = expanded + request * entries
    parents = parents + request * entries
    tokens = tokens + request * candidates
    scores = scores + request * candidates
    first = level * width * width
    ranked = tl.where(level == 0, 1, width)
    real = (child < ranked * width) & (tl.load(inputs + request * RECORD + NODES) == MODEL_DRAFTS)
    origin = tl.load(expanded + level * width + child // width, real & (level > 0), -1)
    before = tl.where(level == 0, 0.0, tl.load(scores + origin, origin >= 0, -float("inf")))
    column = tl.load(columns + request * ranked * width + child, real, NO_COLUMN)
    logprob = tl.load(logprobs + request * ranked * width + child, real, 0.0)
    real &= (column < NO_COLUMN) & (logprob == logprob)
    score = tl.where(real, before + tl.minimum(logprob, 0.0), -float("inf"))
    token = column if token_ids is None else tl.load(token_ids + column, real, 0)
    tl.store(tokens + first + child, token, child < width * width)
    tl.store(scores + first + child, score, child < width * width)
    for index in range(width):
        top = tl.max(score, 0)
        best = tl.min(tl.where(score == top, child, NO_COLUMN), 0)
        found = top > -float("inf")
        score = tl.where(child == best, -float("inf"), score)
        parent = tl.where(level == 0, -1, (level - 1) * width + best // width)
        tl.store(parents + level * width + index, tl.where(found, parent, ABSENT))
        entry = (level + 1) * width + index
        tl.store(expanded + entry, tl.where(found, first + best, -1), entry < entries)
        tl.store(next_tokens + request * width + index, tl.sum(tl.where(found & (child == best), token, 0), 0))
        tl.store(next_rows + request * width + index, tl.where(found, request * ranked + best // width, -1))


@triton.jit(do_not_specialize=["entries", "candidates", "count", "width", "nodes"])
def _select(
    inputs, expanded, tokens, scores, tree_tokens, tree_parents, entries, candidates, count, width, nodes,
    BLOCK: tl.constexpr,
):  # fmt: skip
    # A child never outscores its parent, and ties go to the earlier level, so any prefix of the best is a tree.
    request = tl.program_id(0)
    candidate = tl.arange(0, BLOCK)
    if tl.load(inputs + request * RECORD + NODES) == MODEL_DRAFTS:
        score = tl.load(scores + request * candidates + candidate, candidate < count, -float("inf"))
        token = tl.load(tokens + request * candidates + candidate, candidate < count, 0)
        deep = (candidate >= width * width) & (candidate < count)
        origin = tl.load(expanded + request * entries + candidate // width, deep, -1)
        parent = tl.zeros((BLOCK,), tl.int32)
        for node in range(1, nodes):
            top = tl.max(score, 0)
            best = tl.min(tl.where(score == top, candidate, BLOCK), 0)
            found = top > -float("inf")
            chosen = candidate == best
            tl.store(tree_tokens + request * nodes + node, tl.sum(tl.where(chosen, token, 0), 0), found)
            tl.store(tree_parents + request * nodes + node, tl.sum(tl.where(chosen, parent, 0), 0), found)
            score = tl.where(chosen, -float("inf"), score)
            parent = tl.where(origin == best, node, parent)


@triton.jit(do_not_specialize=["nodes", "longest", "vocabulary"])
def _accept(
    inputs, starts, tokens, parents, sampled, next_roots, counts, outputs,
    rows, path_tokens, following, chain, targets, last, nodes, longest, vocabulary,
):  # fmt: skip
    request = tl.program_id(0)
    index = tl.arange(0, QUERY_TILE)
    root = request * nodes
    record = inputs + request * RECORD
    request_slot = tl.load(record + REQUEST_SLOT)
    token = tl.load(tokens + root + index, index < nodes)
    parent = tl.load(parents + root + index, index < nodes, ABSENT)
    picks = tl.load(sampled + root + index, index < nodes, -1)
    path = tl.full((QUERY_TILE,), -1, tl.int32)
    node = tl.where(request_slot < 0, -1, 0)
    length = tl.zeros_like(node)
    pick = tl.zeros_like(node)
    while (node >= 0) & (length < longest):
        path = tl.where(index == length, node, path)
        pick = tl.sum(tl.where(index == node, picks, 0), 0)
        node = tl.max(tl.where((parent == node) & (token == pick), index, -1), 0)
        length += 1
    on_path = path >= 0
    wanted = index < longest
    places = request * longest + index
    emitted = tl.load(sampled + root + path, on_path, -1)
    outputs += request * (1 + 2 * longest)
    tl.store(outputs, tl.sum((parent >= 0).to(tl.int32), 0))
    tl.store(outputs + 1 + index, emitted, wanted)
    tl.store(outputs + 1 + longest + index, path, wanted)
    tl.store(rows + places, tl.where(on_path, root + path, -1), wanted)
    tl.store(path_tokens + places, tl.load(tokens + root + path, on_path, -1), wanted)
    tl.store(following + places, emitted, wanted)
    tl.store(chain + places, tl.where(on_path, index - 1, ABSENT), wanted)
    tl.store(targets + places, tl.where(on_path, root + index, -1), wanted)
    tl.store(last + request, tl.where(request_slot < 0, -1, request * longest + length - 1))
    tl.store(next_roots + 2 * request_slot, tl.load(starts + request) + length, request_slot >= 0)
    tl.store(next_roots + 2 * request_slot + 1, pick, request_slot >= 0)
    counted = (emitted >= 0) & (tl.load(record + ADJUSTS) != 0)
    tl.atomic_add(counts + request_slot.to(tl.int64) * vocabulary + emitted, 1, counted)
