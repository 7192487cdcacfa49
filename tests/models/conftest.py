import functools

import pytest

from tests.models.cases import write_case


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Checkpoints by the name of their case, each written once. Do not change them."""
    return functools.cache(lambda name: write_case(tmp_path_factory.mktemp(name), name))
