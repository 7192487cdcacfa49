"""The models' kernels against their twins in the `torch` backend."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
import torch

from tercel.backends import Unsupported
from tercel.backends.base import AttentionSpec
from tercel.backends.cuda import products, tiles, trees
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import upload_ints
from tercel.backends.cuda.inputs import Record
from tercel.backends.cuda.layout import DeviceStep
from tercel.backends.cuda.round_chains import state_table, walk_trees
from tercel.backends.recurrent import Save, StateSpec
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT, Span, Step
from tercel.runner.graph.packing import InputBuffer
from tests.cuda.twins import TOLERANCES, assert_twins, backends


@pytest.mark.parametrize("fmt", TOLERANCES)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(device, normal, fmt, gated):
    x = normal(35, 150)
    residual = normal(35, 37 if gated else 74)
    bias = normal(74)
    gains = 1 + normal(150) / 4
    parts = [(normal(37, 150) / 12).astype(ml_dtypes.bfloat16), (normal(37, 150) / 12).astype(ml_dtypes.bfloat16)]

    def compute(ops, fmt):
        full, bare = (ops.make_matrix(parts, fmt, bias=given, gated=gated) for given in (bias, None))
        rows = ops.from_numpy(x)
        norm = ops.make_norm(gains, 1e-2)
        results = [ops.linear(rows, full, norm, ops.from_numpy(residual)), ops.linear(ops.take(rows, [7, 0]), bare)]
        return ops.concat([*results, ops.linear(ops.take(rows, []), full, norm)], 0)

    assert_twins(device, fmt, compute)


@pytest.mark.parametrize("fmt", ["bf16", "int8"])
def test_embed_and_norm(device, normal, fmt):
    table = normal(9, 1100)
    gains = normal(1100)
    assert_twins(
        device,
        fmt,
        lambda ops, fmt: ops.norm(ops.embed(ops.make_matrix([table], fmt), [8, 0, 8]), ops.make_norm(gains, 0.1)),
    )


@pytest.mark.parametrize(("fmt", "rows", "renormalise"), [("f32", 40, True), ("int8", 2, False)])
def test_experts(device, normal, fmt, rows, renormalise):
    """Forty rows give one expert more than a tile, and two give fewer pairs than experts."""
    x = normal(rows, 40)
    logits = normal(rows, 5).round()
    weights = normal(5, 3, 40, 40) / 6
    logits[:, 3] += 4

    def compute(ops, fmt):
        first = ops.make_group([ops.make_matrix(list(expert[:2]), fmt, gated=True) for expert in weights])
        second = ops.make_group([ops.make_matrix([expert[2]], fmt) for expert in weights])
        choices, shares = ops.route(ops.from_numpy(logits), 2, renormalise)
        hidden = ops.grouped_linear(ops.from_numpy(x), first, choices.ravel(), np.arange(rows).repeat(2))
        return ops.mix(ops.grouped_linear(hidden, second, choices.ravel()), shares, ops.from_numpy(x))

    assert_twins(device, fmt, compute)


def test_small_operations_match_numpy_and_leave_tensors_that_kernels_can_read(device, normal):
    """The twin does these with the same calls to PyTorch, so it would be no check."""
    cuda = backends(device)[0]
    x = normal(3, 10)
    left, right = cuda.split(cuda.from_numpy(x), [4, 6])
    joined = cuda.concat([cuda.take(right, [2, 0, 1]), cuda.add(left, cuda.scale(left, 0.5))], 1)
    expected = np.concatenate([x[[2, 0, 1], 4:], x[:, :4] + x[:, :4] / 2], 1)
    np.testing.assert_array_equal(cuda.to_numpy(cuda.reshape(joined, 5)), expected.reshape(6, 5))


def test_sampling_on_the_host_is_refused_by_name(device, normal):
    with pytest.raises(Unsupported, match="no `sample` operation"):
        backends(device)[0].sample(normal(1, 4), [])


def test_activations(device, normal):
    x = 4 * normal(3, 2100)

    def compute(ops, fmt):
        rows = ops.from_numpy(x)
        gated = [ops.sigmoid_gate(rows, ops.from_numpy(gates)) for gates in (x[::-1].copy(), x[:, :1].copy())]
        return ops.concat([ops.geglu(rows), ops.clamped_swiglu(rows, 1.5, 1.3), ops.soft_cap(rows, 3.0), *gated], 1)

    assert_twins(device, "f32", compute)


@pytest.mark.parametrize(("groups", "best_groups", "renormalise"), [(1, 1, True), (6, 2, False), (3, 1, True)])
def test_sigmoid_routing(device, normal, groups, best_groups, renormalise):
    logits = normal(5, 24)
    logits[0] = 0
    bias = normal(24).round()  # so the first row has ties
    (choices, shares), (right_choices, right_shares) = (
        ops.route_sigmoid(ops.from_numpy(logits), 3, renormalise, ops.make_array(bias), groups, best_groups, 2.5)
        for ops in backends(device)
    )
    assert choices.tolist() == right_choices.tolist()
    np.testing.assert_allclose(shares.cpu(), right_shares, rtol=1e-5)


@pytest.mark.parametrize(
    ("members", "rows", "cause"),
    [([0, 3], [0, 0], "an expert outside"), ([0, 1, -1], [0, 0, 0], "an expert outside"), ([1], [2], "a row or")],
)
def test_a_bad_pair_on_the_device_is_an_error(device, normal, members, rows, cause):
    cuda = backends(device)[0]
    group = cuda.make_group([cuda.make_matrix([weights], "f32") for weights in normal(3, 4, 16)])
    x = cuda.from_numpy(normal(2, 16))
    with pytest.raises(InvariantError, match=cause):
        cuda.to_numpy(cuda.grouped_linear(x, group, upload_ints(device, members), upload_ints(device, rows)))


@pytest.mark.parametrize("row", [-2, 2])
def test_a_bad_row_on_the_device_is_an_error_but_padding_is_not(device, normal, row):
    cuda = backends(device)[0]
    x = cuda.from_numpy(normal(2, 4))
    assert not cuda.to_numpy(cuda.take(x, upload_ints(device, [-1]))).any()
    with pytest.raises(InvariantError, match="a row or a token outside"):
        cuda.to_numpy(cuda.take(x, upload_ints(device, [row])))


@pytest.mark.parametrize(
    ("leased", "state_slot", "cause"), [(7, 1, None), (6, 1, "past its request's lease"), (7, 2, "a recurrent state")]
)
def test_a_round_that_leaves_its_lease_or_its_states_is_an_error(device, leased, state_slot, cause):
    cuda = backends(device)[0]
    inputs = InputBuffer(requests=1)
    tables = inputs.add_page_tables([[0], state_table(0, 0, [Save(1, state_slot)])])
    inputs.add(Record(0, start=4, leased=leased, pages=tables, nodes=2, tree=inputs.add_list([1, 1, 0, 0])))
    words = upload_ints(device, [0] * 64)
    inputs.upload(device, words)
    tree = trees.init_trees(words, cuda.faults, words, requests=1, nodes=4)
    trees.lay_out(tree, tree.parents, range(4), 0, cuda.make_kv_store(1, 1, 16, 1, 16), chain=False, shift=0)
    walk_trees(tree, cuda.make_state_store(1, StateSpec(1, 1, 4, 4, 2), slots=2), group=1)
    with pytest.raises(InvariantError, match=cause) if cause else nullcontext():
        cuda.faults.check()


def test_a_device_step_counts_its_rows(device):
    assert DeviceStep({}, upload_ints(device, [[1, 2, 3], [4, 5, 6]])).rows == 6


def test_a_row_of_nan_still_routes_to_real_experts(device):
    cuda = backends(device)[0]
    assert cuda.route(cuda.from_numpy(np.full((1, 5), np.nan)), 3, True)[0].tolist() == [[0, 1, 2]]


def attention_layer(ops, history, heads, kv_heads, dim, page_size, window=None, gains=None):
    """Make a layer over a store that already holds `history`, as [slot, key or value, head, dimension]."""
    norms = [ops.make_norm(gain, 1e-3) for gain in gains] if gains is not None else []
    spec = AttentionSpec(
        1, heads, kv_heads, dim, np.geomspace(1, 1e-3, dim // 2, dtype=np.float32), 1.1, window, *norms
    )
    store = ops.make_kv_store(2, kv_heads, dim, len(history) // page_size, page_size)
    if isinstance(ops, CudaBackend):
        store.slots[1] = ops.from_numpy(history).permute(2, 0, 1, 3)
    else:
        store.slots[:, 1] = ops.from_numpy(history)
    layer = ops.make_attention(spec)
    return store, lambda qkv, *spans: ops.attend(ops.from_numpy(qkv), layer, ops.prepare(Step(spans, ()), store))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "window"),
    [(6, 2, 24, 3, None), (1, 1, 16, 16, 70)],
    ids=["all", "window"],
)
def test_attention(device, normal, heads, kv_heads, dim, page_size, window):
    history = normal(960, 2, kv_heads, dim)
    gains = 1 + normal(2, dim) / 4 if window else None
    pages = np.random.default_rng(0).permutation(960 // page_size).tolist()
    long = pages[: 624 // page_size]
    short = pages[624 // page_size :]
    # A tree whose nodes cross a tile's edge, after more tiles than splits, beside a run of two query tiles.
    first = [Span([long], 624, 572, 2, [0] * 5, [ROOT, ROOT, 1]), Span([short], 300, 3, 66, [0] * 66)]
    second = [Span([long], 624, 574, 0, [0] * 2, [ROOT, ROOT, 1, 2, 0])]
    third = [Span([long], 624, 577, 1, [0]), Span([short], 300, 5, 0, [])]
    qkv = normal(74, (heads + 2 * kv_heads) * dim)

    def compute(ops, fmt):
        store, attend = attention_layer(ops, history, heads, kv_heads, dim, page_size, window, gains)
        results = [attend(qkv[:71], *first), attend(qkv[71:73], *second), attend(qkv[:0])]
        slots = [long[index // page_size] * page_size + index % page_size for index in range(574, 578)]
        ops.move_slots(store, slots[1:], slots[:3])
        return ops.concat([*results, attend(qkv[73:], *third)], 0)

    assert_twins(device, "f32", compute, tolerance=5e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "latent", "options"),
    [
        (2, 1, 16, False, {"sinks": np.array([3.0, -1.0], np.float32), "query_scaling": (0.4, 16), "window": 40}),
        (2, 2, 160, False, {"value_norm": True, "query_norm": True, "score_scale": 0.2}),
        (4, 1, 16, False, {"writes": False}),
        (2, 1, 300, False, {"writes": False, "prefix_only": True, "window": 10}),
        (20, 1, 576, True, {"score_scale": 0.05}),
    ],
    ids=["sinks", "value norm", "shared KV", "prefix only", "latent"],
)
def test_attention_of_other_kinds(device, normal, heads, kv_heads, dim, latent, options):
    """All are partly rotated. The tree crosses a key tile's edge, and the second span has no prefix."""
    parts = 1 if latent else 2
    history = normal(80 * parts * kv_heads * dim).astype(np.float16).view(np.uint16)
    qkv = normal(5, (heads + options.get("writes", True) * parts * kv_heads) * dim)
    gains = 1 + normal(dim) / 4
    start = 30 if dim > 128 else 62
    step = Step([Span([[3, 0, 4, 2, 1]], 70, start, 1, [0] * 4, [ROOT, ROOT, 1]), Span([[5]], 16, 0, 1, [0])], ())

    def compute(ops, fmt):
        own = options | {name: ops.make_norm(gains, 1e-3) for name in options if name.endswith("norm")}
        layer = ops.make_attention(AttentionSpec(0, heads, kv_heads, dim, np.array([1, 0.1], np.float32), 1.1, **own))
        store = ops.make_latent_store(1, dim, 6, 16) if latent else ops.make_kv_store(1, kv_heads, dim, 6, 16)
        ops.import_pages(store, range(5), history)
        return ops.attend(ops.from_numpy(qkv), layer, ops.prepare(step, store))

    assert_twins(device, "f32", compute, tolerance=5e-3)


@pytest.mark.parametrize("window", [None, 100])
def test_a_row_has_the_same_bits_as_a_decode_a_node_and_in_a_prefill(device, normal, window):
    cuda = backends(device)[0]
    # The interpreter is too slow for a real size, or for every offset in a tile.
    heads, kv_heads, dim, starts = (2, 1, 16, [575]) if device.interpreted else (32, 8, 128, range(500, 640))
    _, attend = attention_layer(cuda, normal(1024, 2, kv_heads, dim), heads, kv_heads, dim, 16, window)
    pages = range(64)
    qkv = normal(25, (heads + 2 * kv_heads) * dim)
    for start in starts:
        prefill = attend(qkv[:23], Span([pages], 1024, start - 20, 23, [0] * 23))[20:]
        decodes = [attend(qkv[20 + row : 21 + row], Span([pages], 1024, start + row, 1, [0])) for row in range(3)]
        tree = attend(qkv[[23, 20, 24, 21, 22]], Span([pages], 1024, start, 0, [0] * 5, [ROOT, ROOT, 1, 1, 3]))
        assert torch.equal(prefill, torch.cat(decodes))
        assert torch.equal(prefill, tree[[1, 3, 4]])


def test_pages_have_the_twins_layout_on_the_wire(device, normal):
    data = normal(2 * 4 * 2 * 2 * 3 * 16).astype(np.float16).view(np.uint16)
    results = []
    for ops in backends(device):
        store = ops.make_kv_store(2, 3, 16, 5, 4)
        out = np.empty_like(data)
        ops.import_pages(store, [3, 1], data)
        ops.move_slots(store, [13], [4])
        ops.export_pages(store, [1, 3], out)
        results.append(out)
    assert np.array_equal(*results)


def test_a_page_outside_the_store_is_an_error(device, normal):
    _, attend = attention_layer(backends(device)[0], normal(32, 2, 1, 16), 1, 1, 16, 16)
    with pytest.raises(InvariantError, match=r"page 2 is outside \[0, 2\)"):
        attend(normal(1, 48), Span([[2]], 16, 0, 1, [0]))


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span([[0]], 16, -1, 1, [0]), "a span at -1"),
        (Span([[0]], 16, 0, 0, [0], [0]), "parent 0"),
        (Span([[0]], 16, 0, 0, [0], [-2]), "parent -2"),
    ],
)
def test_a_span_that_the_twin_refuses_is_refused(device, span, cause):
    for ops in backends(device):
        with pytest.raises(InvariantError, match=cause):
            ops.prepare(Step([span], ()), ops.make_kv_store(1, 1, 16, 4, 16))


@pytest.mark.parametrize("rows", [None, np.array([0, 1], np.int32)])
def test_a_grouped_product_needs_one_member_for_each_row(device, normal, rows):
    for ops in backends(device):
        group = ops.make_group([ops.make_matrix([normal(4, 16)], "f32")])
        with pytest.raises(InvariantError, match="the number of members is 3, not 2"):
            ops.grouped_linear(ops.from_numpy(normal(2, 16)), group, np.zeros(3, np.int32), rows)


def test_a_tile_with_other_bits_is_never_chosen_unless_speed_alone_decides(device, normal, monkeypatch):
    cuda = backends(device, "bf16")[0]
    matrix = cuda.make_matrix([normal(16, 16)], "bf16")
    odd = tiles.CANDIDATES[16][2]
    seconds = []

    def multiply(x, matrix, residual, tile):
        seconds.append({None: 1, odd: 2, tiles.REFERENCE: 3}.get(tile, 4))
        return x + (tile == odd)

    def cold_seconds(region):
        region()
        return seconds[-1]

    monkeypatch.setattr(products, "multiply", multiply)
    monkeypatch.setattr(device, "cold_seconds", cold_seconds)
    assert tiles.TileChooser(device).tune(matrix, 16, torch.bfloat16) == tiles.REFERENCE
    assert tiles.TileChooser(device, cublas=True).tune(matrix, 16, torch.bfloat16) is None


def test_falling_back_on_the_slow_tile_is_logged_once(device, normal, monkeypatch, caplog):
    matrix = backends(device, "bf16")[0].make_matrix([normal(16, 16)], "bf16")
    monkeypatch.setattr(products, "multiply", lambda x, matrix, residual, tile: x + (tile.rows > 16))
    chooser = tiles.TileChooser(device)
    assert [chooser.tune(matrix, rows, torch.bfloat16) for rows in (256, 512)] == [tiles.REFERENCE] * 2
    assert caplog.text.count("no tile of their size gives the same bits") == 1


@pytest.mark.parametrize("gated", [False, True])
def test_cublas_computes_the_same_product(device, normal, gated):
    cuda = backends(device, "f16")[0]
    matrix = cuda.make_matrix(list(normal(2, 16, 32) / 6), "f16", bias=normal(32), gated=gated)
    x = cuda.from_numpy(normal(3, 32)).half()
    residual = None if gated else cuda.from_numpy(normal(3, 32))
    found, expected = (products.multiply(x, matrix, residual, tile) for tile in (None, tiles.REFERENCE))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("fmt", "gated"), [("bf16", False), ("bf16", True), ("int8", False)])
def test_a_products_bits_do_not_depend_on_the_row_count(normal, fmt, gated):
    from tercel.backends.cuda.device import Gpu

    cuda = backends(Gpu(), fmt)[0]
    matrix = cuda.make_matrix(list(normal(2, 2048, 4096) / 64), fmt, gated=gated)
    x = cuda.from_numpy(normal(3000, 4096))
    whole = cuda.linear(x, matrix)
    for rows in (1, 2, 16, 17, 33, 100, 200, 512):
        assert torch.equal(cuda.linear(x[5 : 5 + rows], matrix), whole[5 : 5 + rows])


@pytest.mark.triton
def test_the_interpreters_product_adds_its_terms_in_order():
    """In float32, 2**24 + 1 is 2**24. So the ones are lost if, and only if, each meets the large term before it."""
    from tests.support.interpreter import interpreting

    terms = torch.tensor([2.0**24, *[1.0] * 254, -(2.0**24)])  # two tiles of inputs
    with interpreting() as device:
        cuda = CudaBackend(device, 1)
        matrix = cuda.make_matrix([np.ones((64, len(terms)), np.float32)], "f32")
        assert not cuda.linear(terms.repeat(32, 1), matrix).any()
        assert cuda.linear(terms.roll(1).repeat(32, 1), matrix).eq(254).all()
