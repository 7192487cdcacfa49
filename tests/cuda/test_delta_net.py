"""The delta net's kernels against their twin, and against themselves."""

import numpy as np
import pytest
import torch

from tercel.backends import Unsupported
from tercel.backends.recurrent import NO_STATE, DeltaNetSpec, Replay, Save, StateSpec, StateWalk
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT
from tests.cuda.twins import backends

SMALL = StateSpec(key_heads=1, value_heads=2, key_dim=12, value_dim=40, taps=4)
QWEN = StateSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
TREE = [ROOT, ROOT, 1, 1, 3]


class Layer:
    """One layer over a store of five slots. Equal row numbers have equal inputs."""

    def __init__(self, ops, state):
        rng = np.random.default_rng(0)
        shapes = [(state.channels, state.taps), state.value_heads, state.value_heads, state.value_dim]
        self.ops = ops
        self.state = state
        self.net = ops.make_delta_net(
            DeltaNetSpec(0, state, *(rng.standard_normal(s, np.float32) for s in shapes), 1e-3)
        )
        self.store = ops.make_state_store(1, state, 5)
        self.qkvz = rng.standard_normal((30, state.channels + state.value_heads * state.value_dim), np.float32)
        self.ba = rng.standard_normal((30, 2 * state.value_heads), np.float32) - 1

    def walk(self, rows, *walks):
        ops = self.ops
        batch = ops.prepare_walks(walks, self.store)
        return ops.delta_net(ops.from_numpy(self.qkvz[rows]), ops.from_numpy(self.ba[rows]), self.net, batch).cpu()

    def export(self, slot):
        out = np.empty(self.state.values, np.float32)
        self.ops.export_state(self.store, slot, out)
        return torch.from_numpy(out)


@pytest.fixture
def state(device):
    return SMALL if device.interpreted else QWEN


def test_runs_trees_replays_and_snapshots_match_the_twin(device, state):
    def compute(ops):
        layer = Layer(ops, state)
        first = layer.walk(range(24), StateWalk(NO_STATE, 0, 18, [Save(2, 1)]), StateWalk(NO_STATE, 2, 1, (), TREE, 5))
        ops.replay(layer.store, [Replay(0, []), Replay(2, [1, 3], [Save(1, 3)])])
        ops.import_state(layer.store, 4, layer.export(1).numpy())
        second = layer.walk([24, 25], StateWalk(4, 4, 1), StateWalk(3, 1, 0, (), [ROOT], 1))
        return torch.cat([first.flatten(), second.flatten(), *map(layer.export, range(5))])

    torch.testing.assert_close(*map(compute, backends(device)), atol=1e-3, rtol=1e-3)


def test_a_row_and_a_state_have_the_same_bits_in_a_run_alone_and_in_a_tree(device, state):
    layer = Layer(backends(device)[0], state)
    whole = layer.walk(range(5), StateWalk(NO_STATE, 0, 5, [Save(2, 1)]))
    alone = [layer.walk([row], StateWalk(1 if row == 2 else 2, 2, 1)) for row in (2, 3, 4)]
    tree = layer.walk([9, 2, 8, 3, 4], StateWalk(1, 3, 0, (), TREE, 5))
    layer.ops.replay(layer.store, [Replay(3, [1, 3, 4])])
    assert torch.equal(torch.cat(alone), whole[2:])
    assert torch.equal(tree[[1, 3, 4]], whole[2:])
    assert torch.equal(layer.export(2), layer.export(0))
    assert torch.equal(layer.export(3), layer.export(0))


@pytest.mark.parametrize(
    ("walks", "cause"),
    [
        ([StateWalk(0, NO_STATE, 1)], "slot -1"),
        ([StateWalk(0, 0, -1)], "the run"),
        ([StateWalk(0, 0, 2, [Save(2, 1), Save(1, 2)])], "token count 1"),
        ([StateWalk(0, 0, 1), StateWalk(1, 0, 1)], "second user"),
        ([StateWalk(0, 1, 1), StateWalk(0, 0, 1)], "second user"),
        ([StateWalk(0, 0, 0, (), [0], 1)], "parent 0"),
    ],
)
def test_a_walk_that_the_twin_refuses_is_refused(device, walks, cause):
    for ops in backends(device):
        with pytest.raises(InvariantError, match=cause):
            ops.prepare_walks(walks, ops.make_state_store(1, SMALL, 3))


def test_a_tree_is_forgotten_when_a_save_overwrites_its_slot(device):
    layer = Layer(backends(device)[0], SMALL)
    layer.walk([0], StateWalk(NO_STATE, 0, 0, (), [ROOT], 1))
    layer.walk([1], StateWalk(NO_STATE, 1, 1, [Save(1, 0)]))
    with pytest.raises(InvariantError, match="node 0"):
        layer.ops.replay(layer.store, [Replay(0, [0])])


def test_bad_walks_are_refused(device):
    layer = Layer(backends(device)[0], SMALL)
    with pytest.raises(InvariantError, match=r"slot 5 is outside \[0, 5\)"):
        layer.walk([0], StateWalk(NO_STATE, 5, 1))
    with pytest.raises(Unsupported, match="in one pass"):
        layer.walk([0], StateWalk(0, 0, 0, (), [ROOT, 0], 1))
    layer.walk([0, 1], StateWalk(NO_STATE, 0, 0, (), [ROOT, ROOT], 2))
    with pytest.raises(InvariantError, match="from the root through each node's child"):
        layer.ops.replay(layer.store, [Replay(0, [0, 1])])
