"""Most tests here run in one of two ways: on a GPU, marked `gpu`, or else in Triton's interpreter, marked `triton`."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

from tercel.drafting import text_indexes
from tests.support.gram_index import PlainGramIndex

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


def is_interpreted():
    """The top conftest.py sets this, which may be after this file is imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def pytest_itemcollected(item):
    # Masked lanes hold infinities.
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))


def pytest_runtest_setup(item):
    if is_interpreted() and item.get_closest_marker("gpu"):
        pytest.skip("needs an NVIDIA GPU")
    if not is_interpreted() and item.get_closest_marker("triton"):
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(
    scope="module", params=[pytest.param(way, marks=getattr(pytest.mark, way)) for way in ("triton", "gpu")]
)
def device():
    if is_interpreted():
        from tests.support.interpreter import interpreting

        with interpreting() as stand_in:
            yield stand_in
    else:
        from tercel.backends.cuda.device import Gpu

        yield Gpu()


@pytest.fixture(autouse=True, scope="session")
def lookup_index():
    """scripts/check-gpu may run from sources that were never built."""
    if not find_spec("tercel.backends._native"):
        text_indexes.new_index = PlainGramIndex


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
