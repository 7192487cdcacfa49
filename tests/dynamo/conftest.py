import sys

import pytest

from tests.support.dynamo import dynamo_fleet
from tests.support.heads import write_head
from tests.support.server import serve
from tests.support.thinking_model import small_model_folder

if sys.platform != "linux":  # Dynamo has wheels for nothing else
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def small_flags():
    return "--threads", 1, "--max-total-tokens", 2048


@pytest.fixture(scope="package")
def eagle_flags(small_flags, tmp_path_factory):
    """The flags of an EAGLE worker. Its head is random: these tests need bigram keys, not good guesses."""
    head = write_head(tmp_path_factory.mktemp("head"), small_model_folder(), draft_vocab_size=512)
    return *small_flags, "--speculative-draft-model-path", head


@pytest.fixture(scope="package")
def fleet(eagle_flags):
    """Two EAGLE workers."""
    with dynamo_fleet(*eagle_flags) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def text_worker(fleet, small_flags):
    """Serves the model "text" behind the same frontend, and is probed when idle."""
    flags = ("--use-engine-tokenizer", "--namespace", "text", "--served-model-name", "text")
    probes = {"DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": "1", "DYN_HEALTH_CHECK_REQUEST_TIMEOUT": "60"}
    worker = fleet.start_worker(*small_flags, *flags, "--log-requests", env=probes).wait_until_ready()
    fleet.wait_for_model("text")
    return worker


@pytest.fixture(scope="package")
def plain_server(small_flags):
    with serve(*small_flags, "--speculative-algorithm", "NONE") as server:
        yield server
