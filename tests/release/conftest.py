import pytest

from tests.release.facts import RELEASES
from tests.release.model import write_model


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The commit of a pinned release."""
    return request.param


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("release") / "model")
