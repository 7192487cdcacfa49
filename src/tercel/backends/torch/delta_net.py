"""The gated delta net, one token after another. Every node, and every replayed path, is computed afresh."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tercel.backends.base import Floats
from tercel.backends.checks import check_path, check_walks, checked_indices, forget_trees, replay_as_walk
from tercel.backends.recurrent import NO_STATE, DeltaNetSpec, Replay, StateSpec, StateWalk
from tercel.backends.torch.common import Norm, rms_norm
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT

L2_EPS = 1e-6


@dataclass(slots=True)
class DeltaNet:
    layer: int
    state: StateSpec
    convolution: Tensor  # [tap, channel]
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm


class State(NamedTuple):
    matrices: Tensor  # [head, key, value]
    history: Tensor  # [older tap, channel]


class Token(NamedTuple):
    """What one layer needs to advance a state by one row."""

    net: DeltaNet
    qkv: Tensor
    ba: Tensor


@dataclass(slots=True)
class Node:
    parent: int
    tokens: dict[int, Token] = field(default_factory=dict)  # by layer

    def token(self, layer: int) -> Token:
        if layer not in self.tokens:
            raise InvariantError("a tree node has not been through every layer")
        return self.tokens[layer]


@dataclass(slots=True)
class StateStore:
    spec: StateSpec
    slots: Tensor  # [slot, layer, value]
    trees: dict[int, list[Node]] = field(default_factory=dict)  # by live slot

    def read(self, slot: int, layer: int) -> State:
        spec = self.spec
        values = torch.zeros(spec.values) if slot == NO_STATE else self.slots[slot, layer].clone()
        matrices, history = values.tensor_split([spec.value_heads * spec.key_dim * spec.value_dim])
        return State(matrices.view(-1, spec.key_dim, spec.value_dim), history.view(spec.taps - 1, spec.channels))

    def write(self, slot: int, layer: int, state: State) -> None:
        self.slots[slot, layer] = torch.cat([part.detach().flatten() for part in state])


@dataclass(slots=True)
class Walks:
    store: StateStore
    walks: list[tuple[StateWalk, list[Node]]]


def make_state_store(layers: int, spec: StateSpec, slots: int) -> StateStore:
    return StateStore(spec, torch.from_numpy(np.zeros((slots, layers, spec.values), np.float32)))


def make_delta_net(spec: DeltaNetSpec) -> DeltaNet:
    arrays = (spec.convolution.T, spec.a_log, spec.dt_bias, spec.norm_weight)
    convolution, a_log, dt_bias, weight = (torch.tensor(array, dtype=torch.float32) for array in arrays)
    return DeltaNet(spec.layer, spec.state, convolution, a_log, dt_bias, Norm(weight, spec.norm_eps))


def prepare_walks(walks: Sequence[StateWalk], store: StateStore) -> Walks:
    check_walks(walks, len(store.slots))
    planned = [(walk, _grown_tree(walk, store)) for walk in walks]
    forget_trees(walks, store.trees)
    store.trees.update({walk.live: tree for walk, tree in planned if tree})
    return Walks(store, planned)


def delta_net(qkvz: Tensor, ba: Tensor, layer: DeltaNet, batch: Walks) -> Tensor:
    """Gradients reach the rows of this pass, but not the states in the store."""
    store = batch.store
    spec = store.spec
    rows = sum(walk.run + walk.new_nodes for walk, _ in batch.walks)
    checked_indices([layer.layer], store.slots.shape[1], "layer")
    width = spec.channels + spec.value_heads * spec.value_dim
    if layer.state != spec or qkvz.shape != (rows, width) or ba.shape != (rows, 2 * spec.value_heads):
        raise InvariantError(f"{rows} rows of {spec} do not fit {layer.state}, qkvz {qkvz.shape} and ba {ba.shape}")

    tokens = (Token(layer, *row) for row in zip(qkvz[:, : spec.channels], ba, strict=True))
    outputs = []
    for walk, tree in batch.walks:
        root, run_outputs = _run(store, layer.layer, walk, [next(tokens) for _ in range(walk.run)])
        outputs += run_outputs
        states = {ROOT: root}
        for index, node in enumerate(tree):
            new = index >= len(tree) - walk.new_nodes
            if new:
                node.tokens[layer.layer] = next(tokens)
            states[index], output = _advance(states[node.parent], node.token(layer.layer))
            outputs += [output] if new else []
    gates = qkvz[:, spec.channels :]
    if not outputs:
        return gates
    return rms_norm(torch.stack(outputs), layer.norm).flatten(1) * functional.silu(gates)


def replay(store: StateStore, replays: Sequence[Replay]) -> None:
    walks = [replay_as_walk(one) for one in replays]
    check_walks(walks, len(store.slots))
    paths = [_nodes_along(path, store.trees.get(live, [])) for live, path, _ in replays]
    runs = [
        (layer, walk, [node.token(layer) for node in path])
        for walk, path in zip(walks, paths, strict=True)
        for layer in range(store.slots.shape[1])
    ]
    for layer, walk, tokens in runs:
        _run(store, layer, walk, tokens)
    forget_trees(walks, store.trees)


def export_state(store: StateStore, slot: int, out: Floats) -> None:
    out[:] = slot_values(store.slots, slot, len(out)).numpy()


def import_state(store: StateStore, slot: int, data: Floats) -> None:
    slot_values(store.slots, slot, len(data))[:] = torch.tensor(data)
    store.trees.pop(slot, None)


def _advance(state: State, token: Token) -> tuple[State, Tensor]:
    """Return the state after a token, and the token's output before the norm."""
    net = token.net
    spec = net.state
    window = torch.cat([state.history, token.qkv[None]])
    mixed = functional.silu((window * net.convolution).sum(0))
    keys_end = 2 * spec.key_heads * spec.key_dim
    pair = mixed[:keys_end].view(2, spec.key_heads, spec.key_dim)
    pair = pair * torch.rsqrt(pair.square().sum(-1, keepdim=True) + L2_EPS)
    q, k = pair.repeat_interleave(spec.value_heads // spec.key_heads, 1)[..., None]
    v = mixed[keys_end:].view(spec.value_heads, spec.value_dim)
    b, a = token.ba.chunk(2)

    decay = torch.exp(-net.a_log.exp() * functional.softplus(a + net.dt_bias))
    matrices = state.matrices * decay[:, None, None]
    u = b.sigmoid()[:, None] * (v - (matrices * k).sum(1))
    matrices = matrices + k * u[:, None]
    return State(matrices, window[1:]), (matrices * q).sum(1) * spec.key_dim**-0.5


def _run(store: StateStore, layer: int, walk: StateWalk, tokens: Sequence[Token]) -> tuple[State, list[Tensor]]:
    """Take the walk's source through its run, and write its saves and its live slot."""
    state = store.read(walk.source, layer)
    outputs = []
    for count, token in enumerate(tokens, 1):
        state, output = _advance(state, token)
        outputs.append(output)
        for save in walk.saves:
            if save.tokens == count:
                store.write(save.slot, layer, state)
    store.write(walk.live, layer, state)
    return state, outputs


def _grown_tree(walk: StateWalk, store: StateStore) -> list[Node]:
    """Return the walk's whole tree: the nodes that earlier passes left in the store, and then the new ones."""
    old = len(walk.parents) - walk.new_nodes
    kept = [] if walk.run else store.trees.get(walk.live, [])[:old]
    if [node.parent for node in kept] != list(walk.parents[:old]):
        raise InvariantError("a tree's older nodes are not those that its slot was given since its last run")
    return kept + [Node(parent) for parent in walk.parents[old:]]


def _nodes_along(path: Sequence[int], tree: Sequence[Node]) -> list[Node]:
    check_path(path, [node.parent for node in tree])
    return [tree[index] for index in path]


def slot_values(slots: Tensor, slot: int, size: int) -> Tensor:
    """Return a flat view of one slot, which must exist and have `size` values."""
    checked_indices([slot], len(slots), "slot")
    values = slots[slot].view(-1)
    if size != len(values):
        raise InvariantError(f"the size of the state's data is {size}, not {len(values)}")
    return values
