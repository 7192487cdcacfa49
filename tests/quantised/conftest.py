import functools

import pytest

from tests.models.cases import publish, write_case
from tests.quantised.checkpoints import FIXTURE_NAMES, fixture_twins, to_fp8, to_mxfp4

_WRITERS = {name: functools.partial(fixture_twins, name) for name in FIXTURE_NAMES} | {
    "mxfp4": lambda root: to_mxfp4(write_case(root / "source", "gpt-oss", hidden_size=64, intermediate_size=96), root),
    "fp8": lambda root: to_fp8(publish(write_case(root / "source", "ministral3-vision"), "ministral3-vision"), root),
}


@pytest.fixture(scope="session")
def formats(tmp_path_factory):
    """Twins by the name of their format, each written once. Do not change them."""
    return functools.cache(lambda name: _WRITERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(params=_WRITERS)
def any_format(request, formats):
    return formats(request.param)
