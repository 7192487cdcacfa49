from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import numpy as np
import psutil
import pytest
import torch
from torch.nn import functional

from tercel.backends.cpu import CpuBackend
from tercel.backends.recurrent import NO_STATE, DeltaNetSpec, Replay, Save, StateSpec, StateWalk
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT
from tests.backends.test_attention import path_to, random_tree

LAYERS = 2
SLOTS = 12
SMALL = StateSpec(2, 4, 8, 24, 4)
REAL = StateSpec(2, 6, 128, 128, 4)
SPECS = [SMALL, REAL, StateSpec(3, 3, 13, 37, 2), StateSpec(1, 2, 24, 5, 1), StateSpec(9, 9, 16, 16, 6)]
every_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: "-".join(map(str, astuple(spec))))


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


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4, equal_nan=False, strict=True)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)


@every_spec
def test_a_run_and_its_state_match_transformers(cpu, twin, normal, spec):
    rows = normal(40, Net(cpu, spec).width)
    for backend in (cpu, twin):
        net = Net(backend, spec)
        outputs, state = by_transformers(net.specs[1], rows)
        assert_close(net.run(rows, StateWalk(NO_STATE, 3, 40))[:, 1], outputs)
        assert_close(net.state(3)[spec.values :], state)


@every_spec
def test_a_ragged_batch_matches_the_twin(cpu, twin, spec):
    def run(backend):
        net = Net(backend, spec)
        rng = np.random.default_rng(2)
        tree = random_tree(20, 3)
        backend.import_state(net.store, 0, rng.standard_normal(LAYERS * spec.values, np.float32))
        steps = [
            [StateWalk(0, 1, 9, [Save(1, 2), Save(9, 3)], tree[:6], 6), StateWalk(0, 4, 0, [], tree[:3], 3)],
            [StateWalk(NO_STATE, 5, 0), StateWalk(3, 1, 0, [], tree, 14), StateWalk(2, 6, 2, [Save(1, 2)])],
            [StateWalk(0, 7, 0)],
            [],
        ]
        results = []
        for walks in steps:
            rows = sum(walk.run + walk.new_nodes for walk in walks)
            results.append(net.run(rng.standard_normal((rows, net.width), np.float32), *walks).ravel())
        net.replay(Replay(4, []), Replay(1, path_to(19, tree), [Save(2, 8)]))
        net.replay()
        return np.concatenate([*results, *map(net.state, range(9))])

    assert_close(run(cpu), run(twin))


class Request:
    """Reads a text by random steps, and checks every row and every written slot against one plain run."""

    def __init__(self, plain, rng, live):
        self.plain = plain
        self.rng = rng
        self.live = live
        self.snapshots = {live + 1: None, live + 2: None}  # the text that each has read
        self.text = self.rows(0)
        self.source = NO_STATE
        self.parents = []
        self.nodes = self.rows(0)

    def rows(self, count):
        return self.rng.standard_normal((count, self.plain.width), np.float32)

    def advance(self, rows):
        """Add rows to the text, and return some saves among them."""
        counts = sorted(self.rng.integers(1, len(rows) + 1, self.rng.integers(3)).tolist()) if len(rows) else []
        saves = list(map(Save, counts, self.rng.permutation(list(self.snapshots)).tolist()))
        for count, slot in saves:
            self.snapshots[slot] = np.concatenate([self.text, rows[:count]])
        self.text = np.concatenate([self.text, rows])
        return saves

    def walk(self):
        """Return the next walk, its rows, and their expected outputs."""
        rng = self.rng
        run = self.rows(rng.choice([0, 0, 1, 2, 5, 35]))
        slot = int(rng.choice(list(self.snapshots)))
        if self.snapshots[slot] is not None and rng.random() < 0.3:
            self.source = slot
            self.text = self.snapshots[slot]
        if len(run) or self.source != self.live:
            self.parents = []
        saves = self.advance(run)
        expected = [self.plain.run(self.text, StateWalk(NO_STATE, 0, len(self.text)))[len(self.text) - len(run) :]]
        old = len(self.parents)
        new = self.rows(rng.integers(7))
        self.parents = self.parents + [int(rng.integers(max(ROOT, n - 4), n)) for n in range(old, old + len(new))]
        self.nodes = np.concatenate([self.nodes[:old], new])
        for node in range(old, len(self.parents)):
            path = path_to(node, self.parents)
            expected.append(self.plain.run(self.nodes[path], StateWalk(0, 1, len(path)))[-1:])
        walk = StateWalk(self.source, self.live, len(run), saves, self.parents, len(new))
        self.source = self.live
        return walk, np.concatenate([run, new]), np.concatenate(expected)

    def accept(self):
        path = path_to(int(self.rng.integers(ROOT, len(self.parents))), self.parents)
        self.parents = []
        return Replay(self.live, path, self.advance(self.nodes[path]))

    def check_slots(self, net):
        for slot, text in {self.live: self.text, **self.snapshots}.items():
            if text is not None:
                self.plain.run(text, StateWalk(NO_STATE, 0, len(text)))
                assert_same_bits(net.state(slot), self.plain.state(0))


@every_spec
@pytest.mark.parametrize("threads", [2, 5])
def test_any_schedule_has_the_bits_of_one_plain_run(cpu, spec, threads):
    rng = np.random.default_rng([threads, *astuple(spec)])
    plain = Net(CpuBackend(1, cpu.instruction_set), spec)
    net = Net(CpuBackend(threads, cpu.instruction_set), spec)
    requests = [Request(plain, rng, live) for live in (0, 3, 6)]
    for _ in range(4 if spec == REAL else 12):
        chosen = [requests[index] for index in rng.permutation(3)[: rng.integers(1, 4)]]
        walks, rows, expected = zip(*(request.walk() for request in chosen), strict=True)
        assert_same_bits(net.run(np.concatenate(rows), *walks), np.concatenate(expected))
        net.replay(*(request.accept() for request in chosen if rng.random() < 0.5))
        for request in chosen:
            request.check_slots(net)


@pytest.mark.parametrize(
    "tree",
    [
        [ROOT] * 64,
        list(range(ROOT, 63)),
        [n // 2 - 1 for n in range(64)],
        [max(ROOT, n - 2 - n % 4) for n in range(64)],
    ],
    ids=["star", "chain", "binary", "forks"],
)
def test_every_node_of_a_full_tree_has_the_bits_of_its_path(cpu, normal, tree):
    net = Net(cpu)
    rows = normal(66, net.width)
    outputs = net.run(rows, StateWalk(NO_STATE, 0, 2, [], tree, 64))[2:]
    for node in range(64):
        path = path_to(node, tree)
        assert_same_bits(net.run(rows[2:][path], StateWalk(0, 1, len(path))), outputs[path])
    net.replay(Replay(0, path))
    assert_same_bits(net.state(0), net.state(1))


def test_extreme_gates_match_the_twin(cpu, twin, normal):
    rows = normal(12, Net(cpu).width)
    rows[:, -8:] = np.random.default_rng(0).choice([-1e30, -200, -30, 30, 200, 1e30], (12, 8))
    assert_close(*(Net(backend).run(rows, StateWalk(NO_STATE, 0, 12)) for backend in (cpu, twin)))


def test_a_decaying_state_skips_the_denormals_and_other_kernels_keep_them(cpu):
    net = Net(cpu, REAL, a_log=np.zeros(6, np.float32), dt_bias=np.ones(6, np.float32))
    data = np.zeros((LAYERS, REAL.values), np.float32)
    data[:, : 6 * 128 * 128] = 2e-38
    cpu.import_state(net.store, 0, data.ravel())
    net.run(np.zeros((2, net.width), np.float32), StateWalk(0, 0, 2))
    assert not net.state(0).view(np.uint32).any()
    tiny = cpu.from_numpy(np.full((64, 512), 1e-40, np.float32))  # enough rows for every thread
    assert cpu.to_numpy(cpu.sigmoid_gate(tiny, tiny)).view(np.uint32).all()


def test_a_state_moves_beside_steps_that_write_other_slots(cpu, normal):
    net = Net(cpu, REAL)
    rows = normal(8, net.width)
    data = normal(LAYERS * REAL.values)
    walk = StateWalk(NO_STATE, 0, 4, [], [ROOT, 0, 0, 1], 4)
    expected = net.run(rows, walk)

    def move():
        for _ in range(10):
            cpu.import_state(net.store, 1, data)
            assert_same_bits(net.state(1), data)

    with ThreadPoolExecutor(1) as other:
        moving = other.submit(move)
        for _ in range(20):
            assert_same_bits(net.run(rows, walk), expected)
        moving.result()


def test_only_written_slots_and_waiting_trees_take_memory(normal):
    backend = CpuBackend(1)
    net = Net(backend, StateSpec(16, 16, 32, 32, 4))
    rows = normal(64, net.width)
    process = psutil.Process()
    before = process.memory_info().rss
    net.store = backend.make_state_store(LAYERS, net.spec, 10_000)  # 1.7 GB
    for live in range(100):  # 17 MB of states, and 200 MB of nodes
        net.run(rows, StateWalk(NO_STATE, live, 0, [], [ROOT] * 64, 64))
        net.replay(Replay(live, [live % 64]))
    assert process.memory_info().rss - before < 80e6


@pytest.mark.parametrize(
    ("walks", "message"),
    [
        ([StateWalk(SLOTS, 1, 1)], f"slot {SLOTS}"),
        ([StateWalk(-2, 1, 1)], "slot -2"),
        ([StateWalk(1, NO_STATE, 1)], "slot -1"),
        ([StateWalk(1, 2**32 + 1, 1)], "slot 4294967297"),
        ([StateWalk(1, 1, -1)], "the run"),
        ([StateWalk(1, 1, 2, [Save(1, SLOTS)])], f"slot {SLOTS}"),
        ([StateWalk(1, 1, 2, [Save(0, 2)])], "token count 0"),
        ([StateWalk(1, 1, 2, [Save(3, 2)])], "token count 3"),
        ([StateWalk(1, 1, 2, [Save(2, 2), Save(1, 3)])], "token count 1"),
        ([StateWalk(1, 1, 2, [Save(1, 1)])], "second user"),
        ([StateWalk(1, 1, 1), StateWalk(2, 1, 1)], "second user"),
        ([StateWalk(1, 2, 1), StateWalk(1, 1, 1)], "second user"),
        ([StateWalk(1, 1, 1, [Save(1, 3)]), StateWalk(3, 2, 1)], "second user"),
        ([StateWalk(1, 1, 0, [], [0], 1)], "parent 0"),
        ([StateWalk(1, 1, 0, [], [-2], 1)], "parent -2"),
        ([StateWalk(1, 1, 0, [], [ROOT] * 65, 65)], "tree size"),
        ([StateWalk(1, 1, 0, [], [ROOT], 2)], "new node count"),
        ([StateWalk(1, 1, 0, [], [ROOT], -1)], "new node count"),
        ([StateWalk(0, 0, 1), StateWalk(1, 1, 0, [], [ROOT, 0], 1)], "older nodes"),
        ([StateWalk(0, 0, 1, [], [ROOT, 0, 0], 1)], "older nodes"),
        ([StateWalk(0, 0, 0, [], [ROOT, ROOT, 0], 1)], "older nodes"),
        ([StateWalk(0, 0, 0, [], [ROOT, 0, 0, 0], 1)], "older nodes"),
    ],
)
def test_a_bad_walk_raises_and_leaves_the_trees_alone(twin, normal, walks, message):
    for backend in (CpuBackend(1), twin):
        net = Net(backend)
        net.run(normal(2, net.width), StateWalk(NO_STATE, 0, 0, [], [ROOT, 0], 2))
        with pytest.raises(InvariantError, match=message):
            backend.prepare_walks(walks, net.store)
        net.replay(Replay(0, [0, 1]))


@pytest.mark.parametrize(
    ("replays", "message"),
    [
        ([Replay(SLOTS, [])], f"slot {SLOTS}"),
        ([Replay(0, [0]), Replay(1, [0])], "node 0"),
        ([Replay(0, [0, 3])], "node 3"),
        ([Replay(0, [-1])], "node -1"),
        ([Replay(0, [1])], "from the root"),
        ([Replay(0, [0, 1, 2])], "from the root"),
        ([Replay(0, [0], [Save(2, 1)])], "token count 2"),
        ([Replay(0, [0]), Replay(0, [0])], "second user"),
    ],
)
def test_a_bad_replay_raises_and_changes_no_state(twin, normal, replays, message):
    for backend in (CpuBackend(1), twin):
        net = Net(backend)
        net.run(normal(3, net.width), StateWalk(NO_STATE, 0, 0, [], [ROOT, 0, 0], 3))
        with pytest.raises(InvariantError, match=message):
            net.replay(*replays)
        assert not net.state(0).any()


def test_a_tree_is_forgotten_when_its_slot_is_written(twin, normal):
    for backend in (CpuBackend(1), twin):
        net = Net(backend)
        row = normal(1, net.width)
        for write, *arguments in [
            (net.run, row, StateWalk(0, 0, 1)),
            (net.run, row, StateWalk(1, 1, 1, [Save(1, 0)])),
            (net.replay, Replay(0, [])),
            (backend.import_state, net.store, 0, net.state(1)),
        ]:
            net.run(row, StateWalk(0, 0, 0, [], [ROOT], 1))
            write(*arguments)
            with pytest.raises(InvariantError, match="node 0"):
                net.replay(Replay(0, [0]))


def test_a_node_that_no_pass_computed_cannot_be_used(twin, normal):
    for backend in (CpuBackend(1), twin):
        net = Net(backend)
        backend.prepare_walks([StateWalk(0, 0, 0, [], [ROOT], 1)], net.store)
        with pytest.raises(InvariantError, match="every layer"):
            net.replay(Replay(0, [0]))
        with pytest.raises(InvariantError, match="every layer"):
            net.run(normal(1, net.width), StateWalk(0, 0, 0, [], [ROOT, 0], 1))


def test_sizes_that_do_not_fit_raise(twin, normal):
    cpu = CpuBackend(1)
    for backend in (cpu, twin):
        net = Net(backend)
        batch = backend.prepare_walks([StateWalk(0, 0, 1)], net.store)
        qkvz, ba, longer_qkvz, longer_ba = (backend.from_numpy(normal(n, width)) for n in (1, 2) for width in (224, 8))
        size = LAYERS * SMALL.values
        for operation, *arguments in [
            (backend.delta_net, longer_qkvz, ba, net.layers[0], batch),
            (backend.delta_net, qkvz, longer_ba, net.layers[0], batch),
            (backend.delta_net, ba, ba, net.layers[0], batch),
            (backend.delta_net, qkvz, qkvz, net.layers[0], batch),
            (backend.delta_net, qkvz, ba, Net(backend, layer=LAYERS).layers[0], batch),
            (backend.delta_net, qkvz, ba, Net(backend, replace(SMALL, taps=3)).layers[0], batch),
            (backend.export_state, net.store, SLOTS, normal(size)),
            (backend.export_state, net.store, 0, normal(size - 1)),
            (backend.import_state, net.store, NO_STATE, normal(size)),
            (backend.import_state, net.store, 0, normal(size + 1)),
        ]:
            with pytest.raises(InvariantError):
                operation(*arguments)
        assert backend.delta_net(qkvz, ba, net.layers[0], batch).shape == (1, 96)

    shapes = [("convolution", (4, 128)), ("convolution", (127, 4)), ("a_log", [3]), ("dt_bias", [5])]
    for name, shape in [*shapes, ("norm_weight", [23])]:
        with pytest.raises(InvariantError, match=name.split("_")[0]):
            Net(cpu, **{name: normal(*shape)})
    for change in ({"value_heads": 3}, {"key_heads": 0}, {"key_dim": 0}, {"value_dim": 2**32 + 8}, {"taps": 0}):
        with pytest.raises(InvariantError):
            cpu.make_state_store(1, replace(SMALL, **change), 1)
    with pytest.raises(InvariantError, match="the slot count"):
        cpu.make_state_store(1, SMALL, 2**60)
