from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tercel.backends.recurrent import NO_STATE, DeltaNetSpec, Replay, Save, StateSpec, StateWalk
from tests.backends.test_attention import path_to, random_tree

LAYERS = 2
SLOTS = 12
SMALL = StateSpec(2, 4, 8, 24, 4)


class Net:
    """Two layers over one store. A row holds [q | k | v | z | b | a], and both layers read the same rows."""

    def __init__(self, backend, spec=SMALL, **changes):
        self.backend = backend
        self.spec = spec
        self.width = spec.channels + spec.value_heads * (spec.value_dim + 2)
        rng = np.random.default_rng(1)
        self.specs = []
        for layer in range(LAYERS):
            shapes = [(spec.channels, spec.taps), spec.value_heads, spec.value_heads, spec.value_dim]
            convolution, a_log, dt_bias, weight = (rng.standard_normal(shape, np.float32) for shape in shapes)
            made = DeltaNetSpec(layer, spec, convolution / 2, a_log - 2, dt_bias, weight, 1e-6)
            self.specs.append(replace(made, **changes))
        self.layers = [backend.make_delta_net(layer) for layer in self.specs]
        self.store = backend.make_state_store(LAYERS, spec, SLOTS)

    def run(self, rows, *walks):
        """Return the outputs as [row, layer, value]."""
        ops = self.backend
        batch = ops.prepare_walks(walks, self.store)
        qkvz, ba = (ops.from_numpy(part.copy()) for part in np.split(rows, [-2 * self.spec.value_heads], 1))
        return np.stack([ops.to_numpy(ops.delta_net(qkvz, ba, layer, batch)) for layer in self.layers], 1)

    def replay(self, *replays):
        self.backend.replay(self.store, replays)

    def state(self, slot):
        out = np.full(LAYERS * self.spec.values, np.nan, np.float32)
        self.backend.export_state(self.store, slot, out)
        return out


def by_transformers(layer, rows):
    """Return the outputs and the last state of one layer."""
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    spec = layer.state
    keys = spec.key_heads * spec.key_dim
    values = spec.value_heads * spec.value_dim
    qkv, z, b, a = torch.tensor(rows)[None].split([spec.channels, values, spec.value_heads, spec.value_heads], -1)
    padded = functional.pad(qkv.mT, (spec.taps - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, torch.tensor(layer.convolution)[:, None], groups=spec.channels))
    q, k, v = mixed.mT.split([keys, keys, values], -1)
    q, k = (x.unflatten(-1, (spec.key_heads, -1)) for x in (q, k))
    v, z = (x.unflatten(-1, (spec.value_heads, -1)) for x in (v, z))
    g = -torch.tensor(layer.a_log).exp() * functional.softplus(a + torch.tensor(layer.dt_bias))
    outputs, state = modeling.torch_recurrent_gated_delta_rule(
        q, k, v, g, b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    norm = modeling.Qwen3_5RMSNormGated(spec.value_dim, layer.norm_eps).requires_grad_(False)
    norm.weight[:] = torch.tensor(layer.norm_weight)
    history = padded[0].T[len(rows) :]
    return norm(outputs, z)[0].flatten(1).numpy(), torch.cat([state.flatten(), history.flatten()]).numpy()


def test_twin(twin, normal):
    net = Net(twin)
    rows = normal(30, net.width)
    tree = random_tree(10, 0)
    a = net.run(rows[:25], StateWalk(NO_STATE, 1, 20, [Save(3, 2)], tree[:5], 5))
    b = net.run(rows[25:], StateWalk(1, 1, 0, [], tree, 5))
    path = path_to(9, tree)
    net.replay(Replay(1, path))
    pick = [*range(20), *(20 + n for n in path)]
    out, state = by_transformers(net.specs[1], rows[pick])
    np.testing.assert_allclose(np.concatenate([a, b])[pick, 1], out, atol=1e-4)
    np.testing.assert_allclose(net.state(1)[SMALL.values :], state, atol=1e-5)
    assert net.run(rows[:0]).shape == (0, 2, 96)
    net.replay(Replay(1, []))
