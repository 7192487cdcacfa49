"""Quantised matrices stay quantised on the device, and stand for the weights that their files mean."""

import numpy as np
import pytest

from tercel.backends import Unsupported
from tercel.backends.coded import Coding
from tests.cuda.twins import backends
from tests.support.codes import coded, every_coding

AWQ = Coding(4, 64, "f16", "zero_points")
Q6_K = Coding(6, 256, group=16)


def assert_close(found, expected):
    """A scale times its multiplier is rounded to float16."""
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def swiglu(x, gate, up):
    gates = x @ gate.widen().T
    return gates / (1 + np.exp(-gates)) * (x @ up.widen().T)


@every_coding
def test_products_and_embeddings(device, normal, coding):
    cuda = backends(device)[0]
    inputs = 256 if coding.group else 139
    part = coded(coding, 37, inputs, ordered=coding.offsets == "zero_points")
    matrix = cuda.matrix_from_codes([part])
    x = normal(3, inputs)
    assert_close(cuda.to_numpy(cuda.linear(cuda.from_numpy(x), matrix)), x @ part.widen().T)
    assert_close(cuda.to_numpy(cuda.embed(matrix, [36, 2])), part.widen()[[36, 2]])
    held = [matrix.weight, matrix.scales, matrix.zero_points, matrix.minimums]
    assert sum(tensor.nbytes for tensor in held if tensor is not None) == cuda.matrix_bytes(37, inputs, coding)


def test_four_bits_take_about_four_bits(device):
    cuda = backends(device)[0]
    assert 8 * cuda.matrix_bytes(1024, 1024, AWQ) / 1024**2 == 4.5


@pytest.mark.parametrize("up_coding", [AWQ, Q6_K], ids=["stacked", "joined"])
def test_gated_matrices_and_experts(device, normal, up_coding):
    cuda = backends(device)[0]
    x = normal(3, 256)
    # Equal seeds give an expert's two parts one order of inputs.
    experts = [[coded(coding, 9, 256, seed, ordered=True) for coding in (AWQ, up_coding)] for seed in (0, 1)]
    for _, up in experts:
        up.codes[:] = up.codes[::-1].copy()

    def make(parts):
        if up_coding == AWQ:
            return cuda.matrix_from_codes(parts, gated=True)
        return cuda.join_matrices([cuda.matrix_from_codes([part]) for part in parts], gated=True)

    matrices = [make(parts) for parts in experts]
    rows = cuda.from_numpy(x)
    assert_close(cuda.to_numpy(cuda.linear(rows, matrices[0])), swiglu(x, *experts[0]))
    found = cuda.grouped_linear(rows, cuda.make_group(matrices), np.array([1, 0]), np.array([2, 1]))
    assert_close(cuda.to_numpy(found), np.stack([swiglu(x[2], *experts[1]), swiglu(x[1], *experts[0])]))


def test_experts_of_different_formats_are_refused(device):
    cuda = backends(device)[0]
    with pytest.raises(Unsupported, match="must all have one format"):
        cuda.make_group([cuda.matrix_from_codes([coded(coding, 4, 256)]) for coding in (AWQ, Q6_K)])
