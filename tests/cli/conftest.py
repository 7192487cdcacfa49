import shlex

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app
from tests.release.model import write_model


@pytest.fixture
def parse(monkeypatch):
    """The two configurations that `tercel serve` would launch with."""

    def run(line):
        launched = []
        monkeypatch.setattr("tercel.server.launch.launch", lambda *configs, **_: launched.extend(configs))
        assert CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False).exit_code == 0
        return launched

    return run


@pytest.fixture(scope="package")
def byte_model(tmp_path_factory):
    """A model of random weights that starts at once. Its tokens are the bytes, `<think>`, `</think>` and an end."""
    return write_model(tmp_path_factory.mktemp("bytes") / "model")
