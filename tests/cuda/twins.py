"""Comparisons with the `torch` backend, for kernels and for whole engines."""

import numpy as np

from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.torch import TorchBackend
from tests.support.running import run, start

TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2, "int8": 0.12}  # for results of about 1


def backends(device, fmt="f32"):
    cuda = CudaBackend(device, 1)
    cuda.make_matrix([np.ones((1, 1), np.float32)], fmt)  # the first matrix sets the operands' format
    return cuda, TorchBackend(1)


def assert_twins(device, fmt, compute, tolerance=None):
    """Compare the tensors that `compute(backend, format)` gives on the two backends."""
    cuda, twin = backends(device, fmt)
    found = cuda.to_numpy(compute(cuda, fmt))
    expected = twin.to_numpy(compute(twin, fmt.replace("int8", "f32")))
    tolerance = tolerance or TOLERANCES[fmt]
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


def assert_near_twin(answers, twins, tolerance=0.01):
    for answer, twin in zip(answers, twins, strict=True):
        assert (answer.tokens, answer.finish) == (twin.tokens, twin.finish)
        ours, theirs = ([entry.logprob for entry in one.prompt_logprobs[1:] + one.logprobs] for one in (answer, twin))
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def on_twin(folder, requests):
    return run(start(folder, device="torch", speculative_algorithm="NONE"), requests)
