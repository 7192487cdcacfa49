"""Trees on the device: planting, growing, selecting, laying out and accepting. One warp serves each request.

A tree is a row of tokens and a row of parents. A parent comes before its children, and unused nodes are ABSENT.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.cuda.inbox import ADJUSTS, DRAFTS, LANE, LEASED, NODES, PAGES, RECORD, START, TOKEN, TREE
from tercel.backends.cuda.layout import ENDLESS, QUERY_TILE, Layout
from tercel.backends.cuda.sampling import NO_COLUMN, Ranking

ABSENT = tl.constexpr(-2)  # as a parent; -1 is the token before the tree
MOST_WIDTH = tl.constexpr(16)


class Trees(NamedTuple):
    lanes: Tensor  # [request]; -1 for padding
    starts: Tensor  # [request]: the root's position
    tokens: Tensor  # [request, node]; node 0 is the root
    parents: Tensor


class Growth(NamedTuple):
    """A round's draft buffers. Entry level * width + i is a level's i-th expanded node, and level 0 has the root."""

    expanded: Tensor  # [request, entry]: which candidate it is
    parents: Tensor  # [request, entry]: the tree in the draft's KV, which leaves out level 0
    tokens: Tensor  # [request, entry, child]: the candidates
    scores: Tensor  # [request, entry, child]: the logarithm of their path's probability


class Path(NamedTuple):
    """The accepted nodes of each tree, as [request, depth], with -1 past the end. The root is at depth 0."""

    rows: Tensor  # in the target's pass
    tokens: Tensor
    following: Tensor  # the token that was sampled there
    parents: Tensor  # of the path as a chain
    targets: Tensor  # the rows in whose slots their KV belongs
    last: Tensor  # [request]: the path's end, counted through all the paths


def plant(inbox: Tensor, latest: Tensor, requests: int, nodes: int) -> Trees:
    """The roots, and the nodes that the host drafted. `latest` is [lane, (start, root)], as `accept` left it."""
    trees = Trees(*(inbox.new_empty(shape) for shape in [(requests,)] * 2 + [(requests, nodes)] * 2))
    _plant[(requests,)](inbox, latest, *trees, nodes, num_warps=1)
    return trees


def lay_out(
    inbox: Tensor,
    starts: Tensor,
    parents: Tensor,
    nodes: range,
    group: int,
    page_size: int,
    chain: bool,
    shift: int = 0,
) -> Layout:
    """Rows for some nodes of trees whose node 0 has the index start + shift. A `chain` has no branches."""
    requests = len(starts)
    rows = len(starts) * len(nodes)
    pieces = inbox.new_empty(requests, 4)
    positions = inbox.new_empty(rows)
    slots = inbox.new_empty(rows)
    trails = None if chain else inbox.new_empty(rows, QUERY_TILE.value)
    _lay_out[(requests,)](
        *(inbox, starts, parents, pieces, positions, slots, trails),
        *(parents.stride(0), nodes.start, len(nodes), shift, group, page_size),
        num_warps=1,
    )
    return Layout(inbox, pieces, positions, slots, trails, len(nodes))


def grow(
    inbox: Tensor, growth: Growth, children: Ranking, token_ids: Tensor | None, level: int, requests: int
) -> tuple[Tensor, Tensor]:
    """Add a level's children. Returns the best of them, to expand next: their tokens, and their parents' rows."""
    width = children.columns.shape[1]
    tokens = inbox.new_empty(requests * width)
    rows = inbox.new_empty(requests * width)
    _grow[(requests,)](
        *(inbox, *growth, children.columns, children.logprobs, token_ids, tokens, rows),
        *(growth.expanded.stride(0), growth.tokens.stride(0), level, width),
        num_warps=1,
    )
    return tokens, rows


def select(inbox: Tensor, growth: Growth, trees: Trees, levels: int, width: int) -> None:
    """Fill the trees with the likeliest candidates, best first."""
    requests, nodes = trees.tokens.shape
    count = levels * width * width
    _select[(requests,)](
        *(inbox, growth.expanded, growth.tokens, growth.scores, trees.tokens, trees.parents),
        *(growth.expanded.stride(0), growth.tokens.stride(0), count, width, nodes),
        BLOCK=max(triton.next_power_of_2(count), 128),
        num_warps=1,
    )


def accept(inbox: Tensor, trees: Trees, sampled: Tensor, latest: Tensor, counts: Tensor, outbox: Tensor) -> Path:
    """Follow the sampled tokens down the trees, and advance the lanes.

    A row of `outbox` gets the number of drafts in the tree, and then the path's following tokens and its nodes.
    """
    (requests, nodes) = trees.tokens.shape
    longest = outbox.shape[1] // 2
    path = Path._make([*(inbox.new_empty(requests, longest) for _ in Path._fields[:-1]), inbox.new_empty(requests)])
    _accept[(requests,)](
        inbox, *trees[1:], sampled, latest, counts, outbox, *path, nodes, longest, counts.shape[1], num_warps=1
    )
    return path


@triton.jit(do_not_specialize=["nodes"])
def _plant(inbox, latest, lanes, starts, tokens, parents, nodes):
    request = tl.program_id(0)
    node = tl.arange(0, QUERY_TILE)
    record = inbox + request * RECORD
    lane = tl.load(record + LANE)
    start = tl.load(record + START)
    count = tl.load(record + NODES)
    root = tl.where(start < 0, tl.load(latest + 2 * lane + 1, start < 0, 0), tl.load(record + TOKEN))
    tl.store(lanes + request, lane)
    tl.store(starts + request, tl.where(start < 0, tl.load(latest + 2 * lane, start < 0, 0), start))
    given = inbox + tl.load(record + TREE) + node - 1
    drafted = (node > 0) & (node <= count)
    token = tl.where(node == 0, root, tl.load(given, drafted, 0))
    parent = tl.where((node == 0) & (lane >= 0), -1, tl.load(given + count, drafted, ABSENT))
    tl.store(tokens + request * nodes + node, token, node < nodes)
    tl.store(parents + request * nodes + node, parent, node < nodes)


@triton.jit(do_not_specialize=["stride", "first", "count", "shift", "group", "page_size"])
def _lay_out(inbox, starts, parents, pieces, positions, slots, trails, stride, first, count, shift, group, page_size):
    request = tl.program_id(0)
    own = tl.arange(0, QUERY_TILE)
    record = inbox + request * RECORD
    row = request * count + own
    start = tl.load(starts + request) + shift
    pages = tl.load(inbox + tl.load(record + PAGES) + group)
    parents += request * stride
    node = first + own
    parent = tl.load(parents + node, own < count, ABSENT)
    live = (parent != ABSENT) & (start + node < tl.load(record + LEASED))
    tl.store(slots + row, _slot(inbox + pages, start + node, live, page_size), own < count)
    depth = node
    if trails is not None:
        depth = tl.zeros_like(node)
        while tl.max(parent, 0) >= 0:
            depth += (parent >= 0).to(tl.int32)
            parent = tl.load(parents + parent, parent >= 0, -1)
        for up in range(tl.max(depth, 0) + 1):
            climbs = live & (up <= depth)
            tl.store(
                trails + row * QUERY_TILE + depth - up, _slot(inbox + pages, start + node, climbs, page_size), climbs
            )
            node = tl.load(parents + node, climbs, 0)
    tl.store(positions + row, tl.where(live, start + depth, -1), own < count)
    tl.store(pieces + 4 * request, request * count)
    tl.store(pieces + 4 * request + 1, count)
    tl.store(pieces + 4 * request + 2, pages)
    tl.store(pieces + 4 * request + 3, ENDLESS if trails is None else start)


@triton.jit
def _slot(pages, index, live, page_size):
    return tl.where(live, tl.load(pages + index // page_size, live, 0) * page_size + index % page_size, -1)


@triton.jit(do_not_specialize=["entries", "candidates", "level", "width"])
def _grow(
    inbox, expanded, parents, tokens, scores, columns, logprobs, token_ids, next_tokens, next_rows,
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
    real = (child < ranked * width) & (tl.load(inbox + request * RECORD + NODES) == DRAFTS)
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
    inbox, expanded, tokens, scores, tree_tokens, tree_parents, entries, candidates, count, width, nodes,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A child never outscores its parent, and ties go to the earlier level, so any prefix is a tree."""
    request = tl.program_id(0)
    candidate = tl.arange(0, BLOCK)
    if tl.load(inbox + request * RECORD + NODES) == DRAFTS:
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
    inbox, starts, tokens, parents, sampled, latest, counts, outbox,
    rows, path_tokens, following, chain, targets, last, nodes, longest, vocabulary,
):  # fmt: skip
    request = tl.program_id(0)
    index = tl.arange(0, QUERY_TILE)
    root = request * nodes
    record = inbox + request * RECORD
    lane = tl.load(record + LANE)
    token = tl.load(tokens + root + index, index < nodes)
    parent = tl.load(parents + root + index, index < nodes, ABSENT)
    picks = tl.load(sampled + root + index, index < nodes, -1)
    path = tl.full((QUERY_TILE,), -1, tl.int32)
    node = tl.where(lane < 0, -1, 0)
    length = tl.zeros_like(node)
    pick = tl.zeros_like(node)
    while (node >= 0) & (length < longest):
        path = tl.where(index == length, node, path)
        pick = tl.sum(tl.where(index == node, picks, 0), 0)
        node = tl.max(tl.where((parent == node) & (token == pick), index, -1), 0)
        length += 1
    on = path >= 0
    wanted = index < longest
    places = request * longest + index
    emitted = tl.load(sampled + root + path, on, -1)
    outbox += request * (1 + 2 * longest)
    tl.store(outbox, tl.sum((parent >= 0).to(tl.int32), 0))
    tl.store(outbox + 1 + index, emitted, wanted)
    tl.store(outbox + 1 + longest + index, path, wanted)
    tl.store(rows + places, tl.where(on, root + path, -1), wanted)
    tl.store(path_tokens + places, tl.load(tokens + root + path, on, -1), wanted)
    tl.store(following + places, emitted, wanted)
    tl.store(chain + places, tl.where(on, index - 1, ABSENT), wanted)
    tl.store(targets + places, tl.where(on, root + index, -1), wanted)
    tl.store(last + request, tl.where(lane < 0, -1, request * longest + length - 1))
    tl.store(latest + 2 * lane, tl.load(starts + request) + length, lane >= 0)
    tl.store(latest + 2 * lane + 1, pick, lane >= 0)
    tl.atomic_add(
        counts + lane.to(tl.int64) * vocabulary + emitted, 1, (emitted >= 0) & (tl.load(record + ADJUSTS) != 0)
    )
