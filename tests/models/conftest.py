import functools

import pytest


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Checkpoints by the name of their case, each written once. Do not change them."""
    # Imported here because it imports Triton, and this file may load before the top conftest.py sets TRITON_INTERPRET.
    from tests.models.cases import write_case

    return functools.cache(lambda name: write_case(tmp_path_factory.mktemp(name), name))
