import ml_dtypes
import numpy as np
import pytest

from tercel.backends.cpu import CpuBackend
from tercel.core.errors import InvariantError

# The root mean square error of one product, relative to its size: a little above what rounding must cost.
TOLERANCE = {"f32": 1e-6, "f16": 3e-4, "bf16": 3e-3, "int8": 1.3e-2, "int6": 0.03, "int5": 0.055, "int4": 0.11}
every_format = pytest.mark.parametrize("fmt", TOLERANCE)


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def product(backend, x, matrix, norm=None, residual=None):
    residual = None if residual is None else backend.from_numpy(residual)
    return backend.to_numpy(backend.linear(backend.from_numpy(x), matrix, norm, residual))


@every_format
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 192, 576), (7, 50, 40), (13, 33, 1100), (200, 3, 65)])
def test_product_matches_the_twin(cpu, twin, normal, fmt, rows, outputs, inputs):
    x = normal(rows, inputs)
    weight = normal(outputs, inputs)
    expected = product(twin, x, twin.make_matrix([weight], "f32"))
    assert error(product(cpu, x, cpu.make_matrix([weight], fmt)), expected) < TOLERANCE[fmt]


@every_format
@pytest.mark.parametrize("gated", [False, True])
def test_norm_bias_gate_and_residual_match_the_twin(cpu, twin, normal, fmt, gated):
    parts = [(normal(41, 200) / 14).astype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16)]
    x = 30 * normal(9, 200)
    scales = normal(200)
    bias = normal(82)
    residual = normal(9, 41 if gated else 82)
    actual, expected = (
        product(b, x, b.make_matrix(parts, f, bias=bias, gated=gated), b.make_norm(scales, 100.0), residual)
        for b, f in [(cpu, fmt), (twin, "f32")]
    )
    assert error(actual, expected) < TOLERANCE[fmt]


@every_format
def test_a_row_has_the_same_bits_among_any_rows_and_threads(cpu, normal, fmt):
    x = normal(205, 700)
    parts = [normal(70, 700), normal(70, 700)]
    scales = normal(700)

    def run(backend, counts):
        matrix = backend.make_matrix(parts, fmt, gated=True)
        norm = backend.make_norm(scales, 1e-5)
        return [product(backend, x[-count:], matrix, norm) for count in counts]

    [whole] = run(CpuBackend(1, cpu.instruction_set), [205])
    for result in run(cpu, [*range(1, 28), 96, 97]) + run(CpuBackend(5, cpu.instruction_set), [1, 205]):
        assert result.tobytes() == whole[-len(result) :].tobytes()


@pytest.mark.parametrize("fmt", ["int8", "int6", "int5", "int4"])
def test_integer_sums_survive_extreme_levels(cpu, fmt):
    # The Hadamard transform turns a lone value into a block that is all at the largest level.
    # In column 2 it gives neighbours of each sign, whose byte products would saturate on AVX2.
    for column, tolerance in ((0, 1e-2), (2, TOLERANCE[fmt])):
        weight = np.zeros((1, 64), np.float32)
        x = np.zeros((2, 64), np.float32)
        weight[0, column] = 1
        x[:, column] = [3, -3]
        np.testing.assert_allclose(product(cpu, x, cpu.make_matrix([weight], fmt))[:, 0], [3, -3], rtol=tolerance)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_int8_sums_survive_activations_that_are_parallel_to_the_weights(cpu, normal, size):
    """That is the worst case for a bound on the two norms. Equal sizes keep the columns from being rescaled."""
    signs = np.sign(normal(500, 64))
    for weight_size, x_size in ((size, 1), (1, -size)):
        y = product(cpu, signs * np.float32(x_size), cpu.make_matrix([signs * np.float32(weight_size)], "int8"))
        np.testing.assert_allclose(y.diagonal(), 64 * weight_size * x_size, rtol=0.03)


@pytest.mark.parametrize("fmt", ["int8", "int6", "int5", "int4"])
def test_outliers_uneven_columns_and_a_common_row_cost_no_accuracy(cpu, normal, fmt):
    spread = np.exp(normal(128) / 2)
    common = 5 * normal(128)
    x = normal(6, 128)
    x[:, 7] = 100
    own = normal(2100, 128) * spread
    matrix = cpu.make_matrix([own + common], fmt)
    x = x / spread
    assert error(product(cpu, x, matrix) - (x @ common)[:, None], x @ own.T) < TOLERANCE[fmt]
    assert error(cpu.to_numpy(cpu.embed(matrix, range(9))) - common, own[:9]) < TOLERANCE[fmt]


@every_format
def test_zeros_give_zeros_and_a_bad_value_spoils_only_its_row(cpu, normal, fmt):
    x = normal(4, 100)
    weight = normal(20, 100)
    x[0] = 0
    x[1, 70] = np.nan
    x[2, 3] = np.inf
    weight[5] = 0
    weight[:, 9] = 0
    y = product(cpu, x, cpu.make_matrix([weight], fmt))
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3]).all()
    assert y[3, 5] == 0


@every_format
def test_a_nan_weight_is_not_hidden(cpu, normal, fmt):
    weight = normal(20, 100)
    weight[7, 80] = np.nan
    assert np.isnan(product(cpu, normal(1, 100), cpu.make_matrix([weight], fmt))[0]).nonzero()[0].tolist() == [7]


@every_format
def test_embedding_returns_the_rows(cpu, normal, fmt):
    weight = normal(70, 100)
    tokens = [69, 0, 33, 33, 17]
    assert error(cpu.to_numpy(cpu.embed(cpu.make_matrix([weight], fmt), tokens)), weight[tokens]) < TOLERANCE[fmt]


@pytest.mark.parametrize(("fmt", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_sixteen_bit_formats_round_as_numpy_does(cpu, normal, fmt, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    between = normal(500, 64) * np.logspace(-9, 5, 64, dtype=np.float32)
    for weight in (every, between):
        with np.errstate(over="ignore", invalid="ignore"):
            expected = weight.astype(dtype).astype(np.float32)
        actual = cpu.to_numpy(cpu.embed(cpu.make_matrix([weight], fmt), range(len(weight))))
        np.testing.assert_array_equal(actual, expected)


@every_format
@pytest.mark.parametrize("gated", [False, True])
def test_packed_bytes_restore_the_matrix(cpu, normal, fmt, gated):
    parts = [normal(21, 130), normal(21, 130)]
    bias = normal(42)
    x = normal(3, 130)
    matrix = cpu.make_matrix(parts, fmt, bias=bias, gated=gated)
    packed = cpu.packed_bytes(matrix).tobytes()
    expected = product(cpu, x, matrix)
    assert len(packed) == cpu.matrix_bytes(42, 130, fmt)
    assert (product(cpu, x, cpu.matrix_from_packed(packed, 42, 130, fmt, bias=bias, gated=gated)) == expected).all()
    with pytest.raises(InvariantError, match="size of the packed matrix"):
        cpu.matrix_from_packed(packed[:-1], 42, 130, fmt)


def test_small_operations_match_the_twin(cpu, twin, normal):
    x = normal(5, 37)
    y = normal(5, 3)
    scales = normal(37)

    def run(b):
        normed = b.norm(b.from_numpy(x), b.make_norm(scales, 0.5))
        wide = b.concat([normed, b.from_numpy(y)], 1)
        return b.to_numpy(b.concat([b.take(wide, [4, 0, 4]), b.take(wide, []), b.take(wide, None)], 0))

    np.testing.assert_allclose(run(cpu), run(twin), rtol=1e-5)


@every_format
def test_no_rows_are_legal(cpu, normal, fmt):
    matrix = cpu.make_matrix([normal(9, 9)], fmt)
    norm = cpu.make_norm(normal(9), 1e-5)
    x = cpu.norm(cpu.embed(matrix, []), norm)
    assert cpu.to_numpy(cpu.linear(x, matrix, norm, x)).shape == (0, 9)


def test_wrong_shapes_and_indices_raise(cpu, normal):
    matrix = cpu.make_matrix([normal(5, 8)], "int8")
    x = cpu.from_numpy(normal(2, 8))
    square = normal(4, 4)
    for call, message in [
        (lambda: cpu.embed(matrix, [5]), "token 5"),
        (lambda: cpu.embed(matrix, [-1]), "token -1"),
        (lambda: cpu.embed(matrix, [2**32]), "token 4294967296"),
        (lambda: cpu.take(x, [2]), "row 2"),
        (lambda: cpu.linear(cpu.from_numpy(normal(2, 9)), matrix), "input's width"),
        (lambda: cpu.linear(x, matrix, None, x), "residual's width"),
        (lambda: cpu.linear(x, matrix, None, cpu.from_numpy(normal(1, 5))), "residual's row count"),
        (lambda: cpu.linear(x, matrix, cpu.make_norm(normal(7), 1)), "norm's width"),
        (lambda: cpu.concat([x, cpu.from_numpy(square)], 0), "width"),
        (lambda: cpu.concat([x, cpu.from_numpy(square)], 1), "row count"),
        (lambda: cpu.make_matrix([square, normal(4, 5)], "f32"), "input count"),
        (lambda: cpu.make_matrix([square, normal(2, 4)], "f32", gated=True), "two equal parts"),
        (lambda: cpu.make_matrix([square], "f32", bias=normal(3)), "bias"),
        (lambda: cpu.make_matrix([square.astype(np.int32)], "f32"), "int32"),
        (lambda: cpu.make_matrix([square], "int2"), "int2"),
    ]:
        with pytest.raises(InvariantError, match=message):
            call()
