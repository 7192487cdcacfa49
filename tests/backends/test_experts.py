import numpy as np
import pytest

from tercel.backends.cpu import CpuBackend
from tercel.core.errors import InvariantError
from tests.backends.test_linear import TOLERANCE, error, every_format, product


def ints(*values):
    return np.array(values, np.int32)


def grouped(backend, x, matrices, members, rows=None):
    return backend.to_numpy(backend.grouped_linear(backend.from_numpy(x), backend.make_group(matrices), members, rows))


def routed(backend, logits, k, renormalise):
    choices, shares = backend.route(backend.from_numpy(logits), k, renormalise)
    return choices, backend.to_numpy(shares)


@every_format
@pytest.mark.parametrize(("gated", "biased"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_pair_has_the_bits_of_a_dense_product_and_matches_the_twin(cpu, twin, normal, fmt, gated, biased):
    x = normal(50, 330)
    rng = np.random.default_rng(0)
    weights = [[normal(41, 330) / 18, normal(41, 330) / 18] for _ in range(5)]
    # No pairs for one matrix, a single pair for another, and more than a block of rows for a third.
    members = rng.permutation(np.repeat(ints(0, 1, 2, 3, 4), [7, 0, 1, 205, 30]))
    rows = rng.integers(len(x), size=len(members), dtype=np.int32)
    experts = [(parts, normal(82) if biased else None) for parts in weights]
    matrices = [cpu.make_matrix(parts, fmt, bias=bias, gated=gated) for parts, bias in experts]
    dense = np.stack([product(cpu, x, matrix) for matrix in matrices])[members, rows]

    for backend in (cpu, CpuBackend(1, cpu.instruction_set), CpuBackend(5, cpu.instruction_set)):
        for count in (0, 1, 3, 20, len(members)):
            result = grouped(backend, x, matrices, members[:count], rows[:count])
            np.testing.assert_array_equal(result, dense[:count], strict=True)
    np.testing.assert_array_equal(grouped(cpu, x[rows], matrices, members), dense)
    twins = [twin.make_matrix(parts, "f32", bias=bias, gated=gated) for parts, bias in experts]
    expected = grouped(twin, x, twins, members, rows)
    assert error(dense, expected) < 2 * TOLERANCE[fmt]


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("rows", "k"), [(0, 3), (9, 1), (9, 8), (9, 33)])
def test_routing_matches_the_twin(cpu, twin, normal, renormalise, rows, k):
    logits = 200 + np.round(3 * normal(rows, 33))  # with ties, and too large for a bare exp
    (choices, shares), expected = (routed(backend, logits, k, renormalise) for backend in (cpu, twin))
    np.testing.assert_array_equal(choices, expected[0], strict=True)
    np.testing.assert_allclose(shares, expected[1], rtol=1e-5, strict=True)


def test_a_row_of_nans_still_chooses_real_experts_and_stays_nan(cpu):
    choices, shares = routed(cpu, np.array([[np.nan] * 4, [0, 2, 1, 2]], np.float32), 2, True)
    assert choices.tolist() == [[0, 1], [1, 3]]
    np.testing.assert_array_equal(shares, [[np.nan, np.nan], [0.5, 0.5]])


def routed_by_sigmoid(backend, logits, bias, k=3, groups=4, best_groups=2, renormalise=True):
    choices, shares = backend.route_sigmoid(backend.from_numpy(logits), k, renormalise, bias, groups, best_groups, 2.5)
    return choices, backend.to_numpy(shares)


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("rows", "k", "groups", "best"), [(0, 3, 4, 2), (40, 5, 6, 2), (9, 8, 12, 4), (9, 24, 1, 1)])
def test_sigmoid_routing_matches_the_twin(cpu, twin, normal, renormalise, rows, k, groups, best):
    arguments = normal(rows, 24), normal(24) - 1, k, groups, best, renormalise  # many biased scores are negative
    (choices, shares), expected = (routed_by_sigmoid(backend, *arguments) for backend in (cpu, twin))
    np.testing.assert_array_equal(choices, expected[0], strict=True)
    np.testing.assert_allclose(shares, expected[1], rtol=1e-5, strict=True)


def test_sigmoid_routing_survives_nans_and_checks_its_groups(cpu, normal):
    choices, shares = routed_by_sigmoid(cpu, np.full((1, 8), np.nan, np.float32), normal(8))
    assert choices.tolist() == [[0, 1, 2]]
    assert np.isnan(shares).all()
    for wrong in ({"k": 5}, {"groups": 3}, {"groups": 0}, {"groups": 8}, {"best_groups": 5}, {"bias": normal(7)}):
        with pytest.raises(InvariantError):
            routed_by_sigmoid(cpu, normal(1, 8), **{"bias": normal(8)} | wrong)


@pytest.mark.parametrize("rows", [0, 1, 70])
def test_mixing_adds_in_the_order_of_the_choices(cpu, twin, normal, rows):
    results = normal(rows * 3, 101)
    shares = normal(rows, 3)
    residual = normal(rows, 101)
    arrays = (results, shares, residual)
    expected = sum(shares[:, place, None] * results[place::3] for place in range(3)) + residual
    ours, theirs = (backend.to_numpy(backend.mix(*map(backend.from_numpy, arrays))) for backend in (cpu, twin))
    np.testing.assert_array_equal(ours, expected, strict=True)
    np.testing.assert_allclose(theirs, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("members", "rows", "message"),
    [
        (ints(0, 2), None, "member 2"),
        (ints(-1), ints(0), "member -1"),
        (ints(0), ints(2), "row 2"),
        (ints(0), None, "number of members"),
        (ints(0), ints(), "number of members"),
    ],
)
def test_pairs_out_of_range_are_refused(cpu, twin, normal, members, rows, message):
    for backend in (cpu, twin):
        with pytest.raises(InvariantError, match=message):
            grouped(backend, normal(2, 8), [backend.make_matrix([normal(4, 8)], "f32")] * 2, members, rows)


def test_shapes_that_disagree_are_refused(cpu, normal):
    matrix = cpu.make_matrix([normal(4, 8)], "f32")
    x = cpu.from_numpy(normal(2, 4))
    for message, call in {
        "at least one": lambda: cpu.make_group([]),
        "one shape": lambda: cpu.make_group([matrix, cpu.make_matrix([normal(5, 8)], "f32")]),
        "input's width": lambda: cpu.grouped_linear(x, cpu.make_group([matrix]), ints(0, 0)),
        "number of choices": lambda: cpu.route(x, 5, True),
        "results' row count": lambda: cpu.mix(x, x, x),
    }.items():
        with pytest.raises(InvariantError, match=message):
            call()
