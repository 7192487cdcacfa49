"""The machinery. That each guard fails under its revert is what `tercel debug reverts --check` shows."""

import dataclasses
import os
import subprocess
import sys

import pytest

from tercel.core.errors import LoadError
from tercel.debug.registry import REVERTS
from tercel.debug.reverts import VARIABLE, apply, apply_from_environment
from tests.support.running import SMALL


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv(VARIABLE, "nonsense")
    with pytest.raises(LoadError, match="draft-buffer-topk, retract-draft-slots"):
        apply_from_environment()


@pytest.mark.parametrize("change", [{"anchor": "no such text"}, {"anchor": "shape"}, {"function": "tercel.core:gone"}])
def test_a_patch_that_no_longer_applies_is_an_error(change):
    with pytest.raises(LoadError, match="no longer applies"):
        apply(dataclasses.replace(REVERTS[0], **change))


def test_a_revert_reaches_the_servers_engine_process_and_is_logged():
    command = [sys.executable, "-m", "tercel", "serve", SMALL, "--port", "0", "--speculative-draft-model-path", SMALL]
    environment = {**os.environ, VARIABLE: "draft-buffer-topk"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode != 0
    assert result.stderr.count("KNOWN BUG") == 2
    assert "the draft buffer 'parents' needs" in result.stderr
