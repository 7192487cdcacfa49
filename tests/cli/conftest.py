import shlex

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app


@pytest.fixture
def parse(monkeypatch):
    """The two configurations that `tercel serve` would launch with."""

    def run(line):
        launched = []
        monkeypatch.setattr("tercel.server.launch.launch", lambda *configs, **_: launched.extend(configs))
        assert CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False).exit_code == 0
        return launched

    return run
