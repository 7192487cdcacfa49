"""The positions and KV slots of a pass's rows, in the form that the attention kernels read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import triton.language as tl
from torch import Tensor

from tercel.backends import base
from tercel.backends.checks import check_span, checked_indices
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.core.errors import InvariantError
from tercel.core.step import MAX_TREE_NODES, ROOT, Span

QUERY_TILE = tl.constexpr(MAX_TREE_NODES)  # the most rows in a query tile, and the most ancestor slots of a node
ENDLESS = tl.constexpr(1 << 30)  # stands for infinity: a window with no limit, or the start of no tree


@dataclass(slots=True)
class Layout:
    """A pass's rows in one cache group, as int32 on the device. A padding row has position -1, and writes no KV.

    A query tile is some consecutive rows of one request: a part of its run, or the nodes of its tree.
    """

    pages: Tensor  # every request's page numbers
    query_tiles: Tensor  # [tile, (first row, rows, its request's offset in `pages`, where its tree starts or ENDLESS)]
    positions: Tensor
    prefix_ends: Tensor  # for each row, the last position before its span
    slots: Tensor
    ancestor_slots: Tensor | None  # [row, depth]: the slots of a node's ancestors, then its own; None without trees
    most_tile_rows: int


@dataclass(slots=True)
class DeviceStep:
    """A `ModelInput` whose tokens and layouts only the device knows."""

    layouts: Mapping[int, Layout]  # by cache group
    tokens: Tensor
    output_rows: Tensor | None = None  # by default every row
    taps: Sequence[int] = ()
    features: base.Tensor | None = None

    @property
    def rows(self) -> int:
        """The number of rows, padding included."""
        return self.tokens.numel()

    def token_ids(self) -> Tensor:
        return self.tokens


def lay_out_spans(device: Gpu, spans: Sequence[Span], group: int, store_pages: int, page_size: int) -> Layout:
    """Check the spans of a step that the host planned, and upload their layout in one cache group."""
    tile_rows = QUERY_TILE.value
    pages = list[int]()
    positions = list[int]()
    prefix_ends = list[int]()
    slots = list[int]()
    query_tiles = []
    paths_by_row = {}
    for span in spans:
        page_table = span.page_tables[group]
        tree_start = span.start + span.run
        nodes = len(span.parents)
        new_nodes = len(span.tokens) - span.run
        check_span(span, group, page_size)
        if span.leased > len(page_table) * page_size:
            raise InvariantError(f"a span at {span.start} has a lease of {span.leased} slots, which its pages lack")
        indices = np.arange(span.start, tree_start + nodes)
        span_pages = checked_indices(page_table, store_pages, "page")[indices // page_size]
        span_slots = (span_pages * page_size + indices % page_size).tolist()

        for done in range(0, span.run, tile_rows):
            query_tiles.append((len(slots) + done, min(span.run - done, tile_rows), len(pages), ENDLESS.value))
        positions += range(span.start, tree_start)
        slots += span_slots[: span.run]

        paths = paths_from_root(span.parents, span_slots[span.run :])
        if new_nodes:
            query_tiles.append((len(slots), new_nodes, len(pages), tree_start))
        for node in range(nodes - new_nodes, nodes):
            paths_by_row[len(slots)] = paths[node]
            positions.append(tree_start + len(paths[node]) - 1)
            slots.append(paths[node][-1])
        pages += page_table
        prefix_ends += [span.start - 1] * len(span.tokens)

    ancestor_slots = np.zeros((len(slots) if paths_by_row else 0, tile_rows), np.int32)
    for row, path in paths_by_row.items():
        ancestor_slots[row, : len(path)] = path
    return Layout(
        pages=upload_ints(device, pages),
        query_tiles=upload_ints(device, query_tiles),
        positions=upload_ints(device, positions),
        prefix_ends=upload_ints(device, prefix_ends),
        slots=upload_ints(device, slots),
        ancestor_slots=device.upload(ancestor_slots) if paths_by_row else None,
        most_tile_rows=max((rows for _, rows, _, _ in query_tiles), default=0),
    )


def paths_from_root(parents: Sequence[int], labels: Sequence[int]) -> list[list[int]]:
    """Return, for each node of a tree, the labels of its ancestors from the top down, and then its own label."""
    paths: list[list[int]] = []
    for parent, label in zip(parents, labels, strict=True):
        paths.append([label] if parent == ROOT else [*paths[parent], label])
    return paths
