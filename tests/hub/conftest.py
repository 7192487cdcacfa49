import pytest
from huggingface_hub import constants

from tests.support.mock_hub import MockHub, files_of
from tests.support.tiny import write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Point the hub's real client at a mock, with an empty cache and no token, here and in child processes."""
    with MockHub() as hub:
        settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN_PATH": str(tmp_path / "token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), dtype="bfloat16")


@pytest.fixture
def model(tiny):
    """A tiny model's files, by name."""
    return files_of(tiny)
