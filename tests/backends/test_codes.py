"""Matrices that are already quantised, on every path."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tercel.backends.cpu import CpuBackend, instruction_sets
from tercel.core.errors import InvariantError
from tests.backends.test_linear import product
from tests.support.codes import CODINGS, coded, every_coding


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@every_coding
@pytest.mark.parametrize("ordered", [False, True])
def test_values_are_unchanged_also_through_the_packed_bytes(cpu, coding, ordered):
    inputs = 768 if coding.group else 600
    part = coded(coding, 37, inputs, ordered=ordered)
    matrix = cpu.matrix_from_codes([part])
    packed = cpu.packed_bytes(matrix)
    assert len(packed) == cpu.matrix_bytes(37, inputs, coding) + ordered * 4 * inputs
    for made in (matrix, cpu.matrix_from_packed(packed, 37, inputs, coding)):
        np.testing.assert_array_equal(cpu.to_numpy(cpu.embed(made, range(37))), part.widen())


@every_coding
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_product_is_exact_where_activations_need_no_rounding(cpu, coding, rows):
    # Small whole numbers, and a lone 127 in every 32, which makes every block's scale 1.
    x = np.random.default_rng(1).integers(-9, 10, (rows, 1280)).astype(np.float32)
    x[:, ::32] = 127
    x[:, 1::32] = 0
    part = coded(coding, 50, 1280)
    assert error(product(cpu, x, cpu.matrix_from_codes([part])), x @ part.widen().T.astype(np.float64)) < 2e-6


@every_coding
@pytest.mark.parametrize("code", [0, -1])
def test_integer_sums_survive_the_largest_codes_and_activations(cpu, coding, code):
    part = coded(coding, 3, 512)
    part.codes[:] = code % 2**coding.bits
    x = np.ones((20, 512), np.float32)
    x[1::2] = -1
    sizes = np.abs(part.widen()).sum(axis=1)
    for rows in (x[:2], x):
        assert (np.abs(product(cpu, rows, cpu.matrix_from_codes([part])) - rows @ part.widen().T) <= 0.02 * sizes).all()


@every_coding
def test_a_row_has_the_same_bits_among_any_rows_and_threads(cpu, normal, coding):
    x = normal(110, 768)
    parts = [coded(coding, 40, 768, seed) for seed in (0, 1)]

    def run(backend, counts):
        matrix = backend.matrix_from_codes(parts, gated=True)
        return [product(backend, x[-count:], matrix) for count in counts]

    [whole] = run(CpuBackend(1, cpu.instruction_set), [110])
    for result in run(cpu, [*range(1, 19), 31, 33, 96]):
        assert result.tobytes() == whole[-len(result) :].tobytes()


@pytest.mark.skipif("amx" not in instruction_sets(), reason="needs AMX")
@every_coding
def test_amx_has_the_bits_of_avx512(normal, coding):
    x = normal(50, 768 if coding.group else 800)
    part = coded(coding, 70, x.shape[1])
    backends = [CpuBackend(2, path) for path in ("amx", "avx512")]
    np.testing.assert_array_equal(*(product(backend, x, backend.matrix_from_codes([part])) for backend in backends))


@every_coding
def test_a_bad_activation_spoils_only_its_row(cpu, normal, coding):
    x = normal(20, 256)
    x[0] = 0
    x[1, 70] = np.nan
    x[2, 3] = np.inf
    y = product(cpu, x, cpu.matrix_from_codes([coded(coding, 20, 256)]))
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3:]).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_order_norm_bias_gate_and_residual_match_the_twin(cpu, twin, normal, gated, mixed):
    first = coded(CODINGS[4], 41, 512, ordered=True)
    second = coded(CODINGS[12], 41, 512, 1) if mixed else replace(coded(CODINGS[4], 41, 512, 1), order=first.order)
    bias = normal(82)
    if mixed:
        halves = zip((first, second), bias.reshape(2, 41), strict=True)
        matrix = cpu.join_matrices([cpu.matrix_from_codes([part], bias=half) for part, half in halves], gated)
    else:
        matrix = cpu.matrix_from_codes([first, second], bias=bias, gated=gated)
    reference = twin.make_matrix([first.widen(), second.widen()], "f32", bias=bias, gated=gated)
    x = 30 * normal(9, 512)
    scales = normal(512)
    residual = normal(9, 41 if gated else 82)
    actual, expected = (
        product(b, x, m, b.make_norm(scales, 1), residual) for b, m in [(cpu, matrix), (twin, reference)]
    )
    assert error(actual, expected) < 0.015


@pytest.mark.parametrize("mixed", [False, True])
def test_experts_of_any_formats_have_the_bits_of_their_own_products(cpu, normal, mixed):
    experts = [cpu.matrix_from_codes([coded(coding, 20, 256)] * 2, gated=True) for coding in CODINGS[::3]]
    experts.append(cpu.make_matrix([normal(20, 256)] * 2, "bf16", gated=True))
    if mixed:
        experts.append(cpu.join_matrices([cpu.matrix_from_codes([coded(c, 20, 256)]) for c in CODINGS[-2:]], True))
    x = normal(9, 256)
    members, rows = np.random.default_rng(2).integers(0, [[len(experts)], [9]], (2, 60), np.int32)
    actual = cpu.to_numpy(cpu.grouped_linear(cpu.from_numpy(x), cpu.make_group(experts), members, rows))
    expected = [product(cpu, x, experts[member])[row] for member, row in zip(members, rows, strict=True)]
    np.testing.assert_array_equal(actual, expected)


def test_arrays_that_do_not_fit_their_coding_raise(cpu):
    part = coded(CODINGS[14], 4, 256)
    for parts, message in [
        ([replace(part, scales=part.scales[:3])], "size of the scales"),
        ([replace(part, scales=part.scales.astype(ml_dtypes.bfloat16))], "must be f16"),
        ([replace(part, offsets=None)], "size of the offsets"),
        ([replace(part, multipliers=part.multipliers[:, :7])], "number of multipliers"),
        ([replace(part, multipliers=part.multipliers + 64)], "from 0 to 63"),
        ([replace(part, order=np.zeros(256, np.int32))], "same input"),
        ([replace(part, order=np.arange(1, 257, dtype=np.int32))], "input 256"),
        ([replace(part, coding=replace(part.coding, bits=7))], "7 bits"),
        ([part, coded(CODINGS[13], 4, 256)], "one coding"),
    ]:
        with pytest.raises(InvariantError, match=message):
            cpu.matrix_from_codes(parts)
