"""Today's code offers all that each release offered."""

import pytest

from tests.release.command_surface import observe_commands, observe_package
from tests.release.facts import assert_kept, read_pinned
from tests.release.http_surface import observe_http


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return observe_commands(tmp_path_factory.mktemp("empty"))


@pytest.fixture(scope="module")
def http(chat_model):
    return observe_http(chat_model)


def test_commands_flags_and_revert_names(release, commands):
    assert_kept(read_pinned(release, "commands"), commands)


def test_the_package_and_its_engine(release, chat_model, tmp_path):
    serve_facts = read_pinned(release, "commands")["tercel serve"]
    assert_kept(read_pinned(release, "package"), observe_package(chat_model, tmp_path, serve_facts))


@pytest.mark.parametrize("process", ["server", "router"])
def test_routes_replies_and_metrics(release, http, process):
    assert_kept(read_pinned(release, process), http[process])


def test_request_fields(release, http):
    assert_kept(read_pinned(release, "fields"), http["fields"])
