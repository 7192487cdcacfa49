import numpy as np
import pytest

from tercel.core.errors import InvariantError

OPERATIONS = {
    "geglu": lambda ops, x: ops.geglu(x),
    "clamped_swiglu": lambda ops, x: ops.clamped_swiglu(x, 2.0, 1.702),
    "sigmoid_gate": lambda ops, x: ops.sigmoid_gate(*ops.split(x, (37, 37))),
    "one sigmoid_gate": lambda ops, x: ops.sigmoid_gate(*ops.split(x, (73, 1))),
    "soft_cap": lambda ops, x: ops.soft_cap(x, 3.0),
    "add": lambda ops, x: ops.add(x, ops.scale(x, 0.5)),
    "split": lambda ops, x: ops.concat(ops.split(x, (3, 0, 70, 1))[::-1], 1),
    "reshape": lambda ops, x: ops.reshape(ops.split(ops.reshape(x, 37), (5, 32))[0], 10),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_matches_the_twin_and_a_row_has_the_same_bits_alone(cpu, twin, normal, name):
    def run(backend, x):
        return backend.to_numpy(OPERATIONS[name](backend, backend.from_numpy(x)))

    x = 3 * normal(130, 74)
    x[0, :4] = 1e6, -1e6, 0, np.nan
    together = run(cpu, x)
    np.testing.assert_allclose(together, run(twin, x), rtol=1e-5, atol=1e-5, strict=True)
    assert run(cpu, x[7:8]).tobytes() == together[7].tobytes()
    assert run(cpu, x[:0]).shape == run(twin, x[:0]).shape == (0, together.shape[1])


def test_shapes_that_do_not_fit_raise(cpu, normal):
    x = cpu.from_numpy(normal(2, 9))
    for operation, *arguments in [
        (cpu.geglu,),
        (cpu.clamped_swiglu, 7.0, 1.702),
        *((cpu.sigmoid_gate, cpu.from_numpy(normal(*shape))) for shape in [(1, 9), (1, 1), (2, 8), (2, 0)]),
        (cpu.add, cpu.from_numpy(normal(1, 9))),
        (cpu.add, cpu.from_numpy(normal(2, 8))),
        *((cpu.split, widths) for widths in [(4, 4), (5, 5), (-1, 10), (2**32 + 9,)]),
        *((cpu.reshape, width) for width in (0, -3, 4, 2**32 + 9)),
    ]:
        with pytest.raises(InvariantError):
            operation(x, *arguments)
