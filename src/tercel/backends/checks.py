"""Checks of the indices that the host gives to the `torch` and `cuda` backends. The `cpu` backend's are in csrc/."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Ints
from tercel.backends.recurrent import NO_STATE, Replay, Save, StateWalk
from tercel.core.errors import InvariantError
from tercel.core.step import MAX_TREE_NODES, ROOT, Span

TreeT = TypeVar("TreeT")


def checked_indices(values: Sequence[int] | Ints, limit: int, what: str) -> NDArray[np.int64]:
    """Return the values as an array, or raise if one is outside [0, limit)."""
    array = np.array(values, np.int64)
    outside = array[(array < 0) | (array >= limit)]
    if len(outside):
        raise InvariantError(f"{what} {outside[0]} is outside [0, {limit})")
    return array


def check_span(span: Span, group: int, page_size: int) -> None:
    """Raise unless the span's tokens fit its run and its tree, and all of it fits its pages in this cache group."""
    nodes = len(span.parents)
    rows = len(span.tokens)
    end = span.start + span.run + nodes
    if min(span.start, span.run) < 0 or nodes > MAX_TREE_NODES or not span.run <= rows <= span.run + nodes:
        raise InvariantError(f"a span at {span.start} has {rows} tokens for a run of {span.run} and {nodes} nodes")
    if end > min(span.leased, len(span.page_tables[group]) * page_size):
        raise InvariantError(f"the span's length {end} is outside its lease or its pages")
    _check_parents(span.parents)


def check_walks(walks: Sequence[StateWalk], slots: int) -> None:
    """Raise unless the walks are well formed, fit a store of `slots` states, and share no slot that is written."""
    writers: dict[int, int] = {}
    for index, walk in enumerate(walks):
        _check_saves(walk.saves, walk.run)
        if not 0 <= walk.new_nodes <= len(walk.parents) <= MAX_TREE_NODES:
            raise InvariantError(f"the tree size is {len(walk.parents)}, with a new node count of {walk.new_nodes}")
        _check_parents(walk.parents)
        for slot in _written_slots(walk):
            if slot in writers:
                raise InvariantError(f"slot {slot} is written, and has a second user")
            writers[slot] = index
    checked_indices([*writers, *(walk.source for walk in walks if walk.source != NO_STATE)], slots, "slot")
    for index, walk in enumerate(walks):
        if writers.get(walk.source, index) != index:
            raise InvariantError(f"slot {walk.source} is written, and has a second user")


def check_path(path: Sequence[int], parents: Sequence[int]) -> None:
    """Raise unless `path` leads down from the root of the tree that has these parents."""
    checked_indices(path, len(parents), "node")
    if [parents[node] for node in path] != [ROOT, *path][:-1]:
        raise InvariantError("a path must go from the root through each node's child")


def replay_as_walk(replay: Replay) -> StateWalk:
    """Return the run that reads and writes the same slots as the replay."""
    return StateWalk(replay.live, replay.live, len(replay.path), replay.saves)


def forget_trees(walks: Sequence[StateWalk], trees: dict[int, TreeT]) -> None:
    """Drop the tree of every slot that the walks write, so that a later replay of such a stale tree is refused."""
    for walk in walks:
        for slot in _written_slots(walk):
            trees.pop(slot, None)


def _written_slots(walk: StateWalk) -> list[int]:
    return [walk.live, *(save.slot for save in walk.saves)]


def _check_parents(parents: Sequence[int]) -> None:
    for node, parent in enumerate(parents):
        if not ROOT <= parent < node:
            raise InvariantError(f"parent {parent} is outside [{ROOT}, {node})")


def _check_saves(saves: Sequence[Save], run: int) -> None:
    if run < 0:
        raise InvariantError(f"the run {run} is negative")
    earliest = 1
    for save in saves:
        if not earliest <= save.tokens <= run:
            raise InvariantError(f"a save's token count {save.tokens} is outside [{earliest}, {run + 1})")
        earliest = save.tokens
