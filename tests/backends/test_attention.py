from dataclasses import replace

import numpy as np
import pytest
import torch

from tercel.backends.base import MAX_HEAD_DIM, AttentionSpec
from tercel.backends.cpu import CpuBackend
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT, Span, Step

SLOTS = 768  # three segments
# Heads, KV heads, head dimension, window, and optionally a variant.
SHAPES = [(9, 3, 64, None), (2, 2, 16, 5), (4, 1, 22, 37), (2, 1, 256, None), (40, 1, 80, 1), (2, 1, 8, 260)]
SHAPES += [(6, 2, 16, 300, "sinks"), (4, 2, 16, None, "scaled queries")]
SHAPES += [(3, 1, 576, None, "latent"), (40, 1, 22, None, "latent"), (4, 2, 42, 9, "partial")]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


class Layer:
    """The second layer of a store whose pages are shuffled, and start out full of NaN."""

    def __init__(self, backend, shape, page_size=16, normed=False):
        heads, kv_heads, dim, window, *variant = shape
        latent = variant == ["latent"]
        self.backend = backend
        self.page_size = page_size
        self.width = (heads + (1 if latent else 2) * kv_heads) * dim
        rng = np.random.default_rng(1)
        norms = [backend.make_norm(rng.standard_normal(dim, np.float32), 1e-6) if normed else None for _ in "qk"]
        frequencies = (1e4 ** (-np.arange(0, dim, 2) / dim)).astype(np.float32)
        self.spec = AttentionSpec(1, heads, kv_heads, dim, frequencies, 1.1, window, *norms)
        if variant == ["sinks"]:
            self.spec = replace(self.spec, sinks=np.array([-200, -1, 0, 2, 5, 200], np.float32))
        elif variant == ["scaled queries"]:
            self.spec = replace(self.spec, query_scaling=(0.3, 84))
        elif variant:
            value_norm = None if latent else norms[0]
            self.spec = replace(self.spec, frequencies=frequencies[:5], score_scale=0.07, value_norm=value_norm)
        self.attention = backend.make_attention(self.spec)
        self.pages = rng.permutation(SLOTS // page_size).tolist()
        if latent:
            self.store = backend.make_latent_store(2, dim, len(self.pages), page_size)
        else:
            self.store = backend.make_kv_store(2, kv_heads, dim, len(self.pages), page_size)
        everything = len(self.pages) * page_size
        self.run(np.full((everything, self.width), np.nan, np.float32), self.span(0, everything))

    def span(self, start, run, parents=(), new_nodes=None, pages=None):
        pages = pages or self.pages
        rows = run + (len(parents) if new_nodes is None else new_nodes)
        return Span([pages], len(pages) * self.page_size, start, run, [0] * rows, parents)

    def slot(self, index):
        return self.pages[index // self.page_size] * self.page_size + index % self.page_size

    def run(self, qkv, *spans, **changes):
        attention = self.backend.make_attention(replace(self.spec, **changes)) if changes else self.attention
        batch = self.backend.prepare(Step(spans, []), self.store)
        return self.backend.to_numpy(self.backend.attend(self.backend.from_numpy(qkv), attention, batch))


def random_tree(nodes, seed):
    rng = np.random.default_rng(seed)
    return [int(rng.integers(max(ROOT, node - 6), node)) for node in range(nodes)]


def path_to(node, parents):
    return [] if node == ROOT else [*path_to(parents[node], parents), node]


@every_shape
@pytest.mark.parametrize(("page_size", "normed"), [(16, False), (5, True)])
def test_a_ragged_batch_matches_the_twin(cpu, twin, shape, page_size, normed):
    def run(backend):
        layer = Layer(backend, shape, page_size, normed)
        rng = np.random.default_rng(2)
        tree = random_tree(64, 3)
        other = layer.pages[::-1][: 100 // page_size]
        steps = [
            [layer.span(0, 500), layer.span(0, 0), layer.span(0, 0, tree[:9], pages=other)],
            [layer.span(0, 3, pages=other), layer.span(500, 2, tree[:20])],
            [layer.span(502, 0, tree, new_nodes=44), layer.span(3, 1, pages=other)],
            [],
        ]
        rows = [sum(len(span.tokens) for span in spans) for spans in steps]
        inputs = [rng.standard_normal((count, layer.width), np.float32) for count in rows]
        return np.concatenate([layer.run(qkv, *spans) for qkv, spans in zip(inputs, steps, strict=True)])

    # A key may round to the neighbouring float16.
    np.testing.assert_allclose(run(cpu), run(twin), atol=3e-3, equal_nan=False)


@every_shape
def test_a_row_has_the_same_bits_in_any_chunk_page_size_and_thread_count(cpu, normal, shape):
    layer = Layer(cpu, shape)
    qkv = normal(530, layer.width)
    whole = layer.run(qkv, layer.span(0, 530))
    for threads, page_size, chunk in [(1, 16, 1), (1, 1, 7), (3, 24, 50), (2, 64, 33), (2, 3, 150), (5, 16, 2)]:
        layer = Layer(CpuBackend(threads, cpu.instruction_set), shape, page_size)
        parts = [layer.run(qkv[i : i + chunk], layer.span(i, min(chunk, 530 - i))) for i in range(0, 530, chunk)]
        assert np.concatenate(parts).tobytes() == whole.tobytes()


@every_shape
def test_a_tree_node_has_the_bits_of_its_path_at_every_offset(cpu, normal, shape):
    layer = Layer(cpu, shape)
    prefix = normal(270, layer.width)
    nodes = normal(24, layer.width)
    for length in [0, *range(230, 265)]:
        tree = random_tree(24, length)
        first = layer.run(np.concatenate([prefix[:length], nodes[:10]]), layer.span(0, length, tree[:10]))
        results = np.concatenate([first[length:], layer.run(nodes[10:], layer.span(length, 0, tree, new_nodes=14))])
        for leaf in set(range(24)) - set(tree):
            path = path_to(leaf, tree)
            assert layer.run(nodes[path], layer.span(length, len(path))).tobytes() == results[path].tobytes()


@pytest.mark.parametrize("page_size", [16, 3])
@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[-2]], ids=str)
def test_moved_slots_continue_as_if_decoded(cpu, twin, normal, shape, page_size):
    for backend, tolerance in [(cpu, 0), (twin, 1e-5)]:
        layer = Layer(backend, shape, page_size)
        tree = random_tree(20, 4)
        qkv = normal(51, layer.width)
        path = [30 + node for node in path_to(19, tree)]
        layer.run(qkv[:50], layer.span(0, 30, tree))
        backend.move_slots(layer.store, [layer.slot(i) for i in path], [layer.slot(30 + i) for i in range(len(path))])
        moved = layer.run(qkv[50:], layer.span(30 + len(path), 1))
        plain = layer.run(qkv[[*range(30), *path, 50]], layer.span(0, 31 + len(path)))
        assert np.abs(moved - plain[-1]).max() <= tolerance


def test_a_layer_that_only_reads_gets_the_bits_of_the_one_that_wrote(cpu, twin, normal):
    for backend in (cpu, twin):
        layer = Layer(backend, (4, 2, 16, 40))
        qkv = normal(280, layer.width)
        span = layer.span(0, 260, random_tree(20, 5))
        written = layer.run(qkv, span)
        assert layer.run(qkv[:, :64].copy(), span, writes=False).tobytes() == written.tobytes()


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("length", [0, 1, 256, 257])
def test_rows_that_see_only_the_prefix_ignore_the_stale_slots_after_it(cpu, twin, normal, window, length):
    prefix = normal(length, 128)
    queries = normal(5, 64)

    def run(backend, rows=slice(None)):
        layer = Layer(backend, (4, 2, 16, window))
        layer.run(prefix, layer.span(0, length))
        span = layer.span(length, 0, [ROOT] * len(queries[rows]))
        return layer.run(queries[rows], span, writes=False, prefix_only=True)

    together = run(cpu)
    np.testing.assert_allclose(together, run(twin), atol=3e-3, equal_nan=False)
    assert together.any() == (length > 0)
    assert run(cpu, slice(3, 4)).tobytes() == together[3].tobytes()


def test_latent_pages_hold_each_key_once_and_mean_the_same_to_both_backends(cpu, twin, normal):
    source, copy = (Layer(backend, SHAPES[-2], page_size=5) for backend in (cpu, twin))
    qkv = normal(11, source.width)
    data = np.empty(10 * 2 * 22, np.uint16)
    expected = source.run(qkv, source.span(0, 11))[10:]
    cpu.export_pages(source.store, source.pages[:2], data)
    assert np.array_equal(data.view(np.float16).reshape(10, 2, 22)[:, 1, 10:], qkv[:10, -12:].astype(np.float16))
    for layer in (copy, Layer(cpu, SHAPES[-2], page_size=5)):
        layer.backend.import_pages(layer.store, layer.pages[:2], data)
        np.testing.assert_allclose(layer.run(qkv[10:], layer.span(10, 1)), expected, atol=3e-3, equal_nan=False)


def test_a_span_sees_what_a_later_span_of_its_step_writes(cpu, normal):
    layer = Layer(cpu, SHAPES[0])
    qkv = normal(33, layer.width)
    together = layer.run(np.concatenate([qkv[32:], qkv[:32]]), layer.span(32, 1), layer.span(0, 32))
    assert together[0].tobytes() == layer.run(qkv, layer.span(0, 33))[32].tobytes()


def test_a_sink_takes_its_share_of_the_softmax(cpu, twin):
    qkv = np.repeat(np.array([[0, 1, 1]] * 4, np.float32), 16, 1)  # every score is 0, and every value 1
    for backend in (cpu, twin):
        layer = Layer(backend, (1, 1, 16, None))
        result = layer.run(qkv, layer.span(0, 4), sinks=np.log(np.array([3], np.float32)))
        np.testing.assert_allclose(result[:, 0], [1 / 4, 2 / 5, 3 / 6, 4 / 7], rtol=1e-6)


def test_values_are_clamped_to_float16(cpu, twin):
    for backend in (cpu, twin):
        layer = Layer(backend, (1, 1, 16, None))
        assert (layer.run(np.full((1, 48), -1e6, np.float32), layer.span(0, 1)) == -65504).all()


def test_the_twin_passes_gradients_to_queries_keys_and_values(twin):
    layer = Layer(twin, (1, 1, 16, None))
    qkv = torch.randn(5, 48, requires_grad=True)
    twin.attend(qkv, layer.attention, twin.prepare(Step([layer.span(0, 5)], []), layer.store))[-1].sum().backward()
    assert all(part.abs().sum() > 0 for part in qkv.grad.chunk(3, 1))


@pytest.mark.parametrize(
    "span",
    [
        Span([[4]], 16, 0, 1, [0]),
        Span([[-1]], 16, 0, 1, [0]),
        Span([[0]], 99, 16, 1, [0]),
        Span([[0]], 16, -1, 1, [0]),
        Span([[0]], 16, 0, 2, [0]),
        Span([[0]], 16, 0, 0, [0, 0], [ROOT]),
        Span([[0]], 16, 0, 0, [0], [0]),
        Span([[0]], 16, 0, 0, [0], [-2]),
        Span([[0, 1, 2, 3, 0]], 80, 0, 0, [0], [ROOT] * 65),
    ],
)
def test_a_span_out_of_range_raises(cpu, twin, span):
    for backend in (cpu, twin):
        with pytest.raises(InvariantError):
            backend.prepare(Step([span], []), backend.make_kv_store(1, 1, 16, 4, 16))


def test_a_layer_that_does_not_fit_its_store_raises(cpu, normal):
    store = cpu.make_kv_store(1, 2, 16, 4, 16)
    batch = cpu.prepare(Step([Span([[0]], 16, 0, 1, [0])], []), store)

    def attend(layer=0, heads=2, kv_heads=2, dim=16, frequencies=8, rows=1, width=96):
        attention = cpu.make_attention(AttentionSpec(layer, heads, kv_heads, dim, normal(frequencies)))
        return cpu.attend(cpu.from_numpy(normal(rows, width)), attention, batch)

    assert attend().shape == (1, 32)
    wrong = {"layer": 1, "heads": 3, "kv_heads": 1, "dim": 32, "frequencies": 9, "rows": 2, "width": 95}
    for name, value in wrong.items():
        with pytest.raises(InvariantError):
            attend(**{name: value})
    with pytest.raises(InvariantError, match="slot 64"):
        cpu.move_slots(store, [0], [64])
    with pytest.raises(InvariantError, match="even"):
        cpu.make_kv_store(1, 1, 15, 1, 16)
    with pytest.raises(InvariantError, match="the head dimension"):
        cpu.make_latent_store(1, MAX_HEAD_DIM + 2, 1, 16)
    layer = Layer(cpu, (1, 1, 16, None, "latent"))
    for cause, width, changes in [
        ("the width of qkv", 48, {}),
        ("the width of qkv", 32, {"writes": False}),
        ("the number of sinks", 32, {"sinks": normal(2)}),
        ("the original context", 32, {"query_scaling": (0.1, 0)}),
        ("writes no KV", 32, {"prefix_only": True}),
        ("no values", 32, {"value_norm": cpu.make_norm(normal(16), 1e-6)}),
    ]:
        with pytest.raises(InvariantError, match=cause):
            layer.run(normal(1, width), layer.span(0, 1), **changes)
