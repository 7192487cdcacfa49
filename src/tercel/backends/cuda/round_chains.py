"""Builds the delta net's chains on the device, for a round that a CUDA graph captures.

Here a request's root is node 0 of its tree, so the replay of an accepted path includes the root.

For a recurrent cache group, a request's record points to a `state_table` in place of a page table.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from collections.abc import Sequence

import triton
import triton.language as tl

from tercel.backends.cuda.delta_net import (
    CHAIN,
    FIRST_OUTPUT,
    LENGTH,
    ROWS_AT,
    SAVES,
    SAVES_AT,
    SOURCE,
    TARGET,
    Chains,
)
from tercel.backends.cuda.faults import BAD_STATE, any_of, report
from tercel.backends.cuda.inputs import PAGES, RECORD, REQUEST_SLOT
from tercel.backends.cuda.layout import QUERY_TILE
from tercel.backends.cuda.states import StateStore, Walks
from tercel.backends.cuda.trees import ABSENT, Path, Trees, depths_of
from tercel.backends.recurrent import Save
from tercel.core.step import MAX_TREE_NODES

MOST_TABLE_WORDS = 3 + 2 * MAX_TREE_NODES


def state_table(source: int, live: int, saves: Sequence[Save]) -> list[int]:
    """Encode a request's state slots for the input buffer."""
    return [source, live, len(saves), *(number for save in saves for number in save)]


def walk_trees(trees: Trees, store: StateStore, group: int) -> Walks:
    """Give each node a chain. A root without a tree is sure to be accepted, so it writes its state at once."""
    requests, nodes = trees.parents.shape
    chains = Chains(
        chains=trees.inputs.new_empty(requests * nodes, CHAIN.value),
        rows=trees.inputs.new_empty(requests * nodes, QUERY_TILE.value),
        saves=trees.inputs,
        most_outputs=1,
        writes_states=nodes == 1,
    )
    _chain_nodes[(requests,)](
        inputs=trees.inputs,
        parents=trees.parents,
        chains=chains.chains,
        rows=chains.rows,
        faults=trees.faults.flags,
        nodes=nodes,
        group=group,
        slots=len(store.slots),
        num_warps=1,
    )
    return Walks(store.slots, [chains], layers=None if chains.writes_states else [])


def replay_paths(trees: Trees, path: Path, walks: Walks, group: int) -> None:
    """Take each request's state along its accepted path."""
    if walks.layers is None:
        return
    requests, longest = path.rows.shape
    chains = trees.inputs.new_empty(requests, CHAIN.value)
    _chain_paths[(requests,)](
        inputs=trees.inputs,
        path_rows=path.rows,
        chains=chains,
        faults=trees.faults.flags,
        longest=longest,
        group=group,
        slots=len(walks.slots),
        num_warps=1,
    )
    walks.replay(Chains(chains, path.rows, trees.inputs, most_outputs=0, writes_states=True))


@triton.jit
def _write_chains(inputs, chain, mask, rows_at, length, first_output, writes, faults, group, slots):
    """Write the chains of this program's request. They are empty for padding, or if a slot is outside the store."""
    record = inputs + tl.program_id(0) * RECORD
    present = tl.load(record + REQUEST_SLOT) >= 0
    table = tl.load(inputs + tl.load(record + PAGES) + group, present, 0)
    source = tl.load(inputs + table, present, -1)
    live = tl.load(inputs + table + 1, present, 0)
    saves = tl.load(inputs + table + 2, present, 0)
    save = tl.arange(0, QUERY_TILE)
    saved = tl.load(inputs + table + 4 + 2 * save, save < saves, 0)
    bad = (source >= slots) | (live < 0) | (live >= slots) | any_of((saved < 0) | (saved >= slots))
    report(faults, BAD_STATE, bad)
    runs = present & ~bad & (length > 0)
    tl.store(chain + SOURCE, tl.where(runs, source, -1), mask)
    tl.store(chain + TARGET, tl.where(runs & writes, live, -1), mask)
    tl.store(chain + ROWS_AT, rows_at, mask)
    tl.store(chain + LENGTH, tl.where(runs, length, 0), mask)
    tl.store(chain + FIRST_OUTPUT, first_output, mask)
    tl.store(chain + SAVES_AT, table + 3, mask)
    tl.store(chain + SAVES, tl.where(runs & writes, saves, 0), mask)


@triton.jit(do_not_specialize=["nodes", "group", "slots"])
def _chain_nodes(inputs, parents, chains, rows, faults, nodes, group, slots):
    root = tl.program_id(0) * nodes
    own = tl.arange(0, QUERY_TILE)
    row = root + own
    parents += root
    parent = tl.load(parents + own, own < nodes, ABSENT)
    live = parent != ABSENT
    depth = depths_of(parents, parent)
    node = own
    for up in range(tl.max(depth, 0) + 1):
        climbs = live & (up <= depth)
        tl.store(rows + row * QUERY_TILE + depth - up, root + node, climbs)
        node = tl.load(parents + node, climbs, 0)
    length = tl.where(live, depth + 1, 0)
    _write_chains(
        inputs, chains + row * CHAIN, own < nodes, row * QUERY_TILE, length, depth, nodes == 1, faults, group, slots
    )


@triton.jit(do_not_specialize=["longest", "group", "slots"])
def _chain_paths(inputs, path_rows, chains, faults, longest, group, slots):
    request = tl.program_id(0)
    depth = tl.arange(0, QUERY_TILE)
    length = tl.sum((tl.load(path_rows + request * longest + depth, depth < longest, -1) >= 0).to(tl.int32), 0)
    chain = chains + request * CHAIN
    _write_chains(inputs, chain, None, request * longest, length, length, length > 0, faults, group, slots)
