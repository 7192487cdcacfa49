"""Recurrent states on the device. Turns the walks and replays that the host has planned into the kernels' chains."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tercel.backends import Unsupported, base, recurrent
from tercel.backends.checks import check_path, check_walks, forget_trees, replay_as_walk
from tercel.backends.cuda.delta_net import Chain, Chains, DeltaNet, LayerRows, finish_layer, run_chains, start_layer
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.backends.cuda.layout import paths_from_root
from tercel.backends.recurrent import NO_STATE, Replay, Save, StateWalk
from tercel.core.errors import InvariantError


@dataclass(slots=True)
class StateStore(recurrent.StateStore):
    slots: Tensor  # float32 [slot, layer, value]
    trees: dict[int, "_Tree"] = field(default_factory=dict)  # by live slot


@dataclass(slots=True)
class Walks(base.Batch):
    """A pass in a recurrent cache group."""

    slots: Tensor
    stages: Sequence[Chains]  # a tree starts where its run ends, so it is in a later stage
    layers: list[LayerRows] | None  # kept for the replay, if there are trees

    def run(self, net: DeltaNet, qkvz: Tensor, ba: Tensor) -> Tensor:
        layer = start_layer(net, qkvz, ba)
        for chains in self.stages:
            run_chains(self.slots, layer, chains)
        if self.layers is not None:
            self.layers.append(layer)
        return finish_layer(layer)

    def replay(self, chains: Chains) -> None:
        if self.layers is None or len(self.layers) != self.slots.shape[1]:
            raise InvariantError("a tree node has not been through every layer")
        for layer in self.layers:
            run_chains(self.slots, layer, chains)


class _Tree(NamedTuple):
    walks: Walks
    first_row: int
    parents: Sequence[int]


class _ChainList:
    """Collects chains on the host, to upload them as one `Chains`."""

    def __init__(self) -> None:
        self._chains = list[Chain]()
        self._rows = list[int]()
        self._saves = list[int]()

    def add(self, source: int, target: int, rows: Sequence[int], outputs: int, saves: Sequence[Save] = ()) -> None:
        """Add a chain whose last `outputs` rows get an output."""
        chain = Chain(
            source=source,
            target=target,
            rows_at=len(self._rows),
            length=len(rows),
            first_output=len(rows) - outputs,
            saves_at=len(self._saves),
            saves=len(saves),
        )
        self._chains.append(chain)
        self._rows += rows
        self._saves += [number for save in saves for number in save]

    def upload(self, device: Gpu) -> Chains | None:
        if not self._chains:
            return None
        return Chains(
            chains=upload_ints(device, self._chains),
            rows=upload_ints(device, self._rows or [0]),  # an empty tensor has no address
            saves=upload_ints(device, self._saves or [0]),
            most_outputs=max(chain.length - chain.first_output for chain in self._chains),
            writes_states=any(chain.target != NO_STATE for chain in self._chains),
        )


def prepare_walks(device: Gpu, walks: Sequence[StateWalk], store: StateStore) -> Walks:
    """Check the walks, and upload a chain for each run and for each tree node."""
    check_walks(walks, len(store.slots))
    runs = _ChainList()
    nodes = _ChainList()
    first_node_rows = {}
    row = 0
    for walk in walks:
        if walk.new_nodes != len(walk.parents):
            raise Unsupported("a tree must go through a recurrent layer in one pass")
        runs.add(walk.source, walk.live, range(row, row + walk.run), walk.run, walk.saves)
        row += walk.run
        first_node_rows[walk.live] = row
        for path in paths_from_root(walk.parents, range(row, row + walk.new_nodes)):
            nodes.add(walk.live, NO_STATE, path, outputs=1)
        row += walk.new_nodes
    stages = [chains for chains in (runs.upload(device), nodes.upload(device)) if chains]
    planned = Walks(store.slots, stages, layers=[] if any(walk.parents for walk in walks) else None)
    forget_trees(walks, store.trees)
    for walk in walks:
        if walk.parents:
            store.trees[walk.live] = _Tree(planned, first_node_rows[walk.live], walk.parents)
    return planned


def replay(device: Gpu, store: StateStore, replays: Sequence[Replay]) -> None:
    """Advance each state along its accepted path, from the rows that the tree's own pass has kept."""
    as_runs = [replay_as_walk(one) for one in replays]
    check_walks(as_runs, len(store.slots))
    by_pass: dict[int, tuple[Walks, _ChainList]] = {}
    for live, path, saves in replays:
        if not path:
            continue
        tree = store.trees.get(live)
        check_path(path, tree.parents if tree else ())
        assert tree
        _, chains = by_pass.setdefault(id(tree.walks), (tree.walks, _ChainList()))
        chains.add(live, live, [tree.first_row + node for node in path], outputs=0, saves=saves)
    forget_trees(as_runs, store.trees)
    for walks, chains in by_pass.values():
        uploaded = chains.upload(device)
        assert uploaded
        walks.replay(uploaded)
