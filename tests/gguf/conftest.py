import functools

import pytest

from tests.gguf.models import WRITERS, convert, write_vocabulary


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    """Every file leaves a folder in the cache, which would outlive the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Checkpoints by their names in `WRITERS`, each written once. Do not change them."""
    return functools.cache(lambda name: write_vocabulary(WRITERS[name](tmp_path_factory.mktemp(name))))


@pytest.fixture(scope="session")
def files(originals, tmp_path_factory):
    """Their conversions to F32, each alone in a folder."""
    return functools.cache(lambda name: convert(originals(name), tmp_path_factory.mktemp(name) / "model.gguf"))
