import contextlib

import pytest

from tests.support.heads import write_head
from tests.support.running import start
from tests.support.tiny import write_model


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), num_hidden_layers=6)


@pytest.fixture(scope="package")
def drafts(target, tmp_path_factory):
    """Each drafter's flags. The shape is fixed, so that even a useless draft runs in every step."""
    folders = {name: write_head(tmp_path_factory.mktemp(name), target, name) for name in ("EAGLE", "EAGLE3")}
    flags = {"NONE": {"speculative_algorithm": "NONE"}, "NGRAM": {"speculative_adaptive": False}}
    for name, folder in (folders | {"STANDALONE": target}).items():
        flags[name] = {"speculative_draft_model_path": str(folder), "speculative_adaptive": False}
    return flags


@pytest.fixture
def engine(target):
    """Starts an engine loop in a role, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def started(role, model=target, **flags):
            return stack.enter_context(contextlib.closing(start(model, disaggregation_mode=role, threads=1, **flags)))

        yield started
