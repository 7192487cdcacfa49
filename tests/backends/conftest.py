import numpy as np
import pytest

from tercel.backends.cpu import CpuBackend, instruction_sets
from tercel.backends.torch import TorchBackend


@pytest.fixture(scope="module", params=instruction_sets())
def cpu(request):
    """Every path that this machine runs."""
    return CpuBackend(2, instruction_set=request.param)


@pytest.fixture(scope="module")
def twin():
    return TorchBackend(1)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
