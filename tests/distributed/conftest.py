import pytest

from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.stamp import make_stamp
from tests.support.heads import write_head
from tests.support.tiny import write_model


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), "qwen3_moe", num_hidden_layers=4, mlp_only_layers=[1])


@pytest.fixture(scope="session")
def drafts(target, tmp_path_factory):
    """Flags for each drafter. The heads are random, but wide trees over a small vocabulary still hit."""
    wide = {"speculative_adaptive": False, "speculative_num_draft_tokens": 40, "speculative_eagle_topk": 8}
    folders = {
        "model with experts": target,
        "dense head": write_head(tmp_path_factory.mktemp("dense"), target, tercel=make_stamp("", Checkpoint(target))),
        "head with experts": write_head(tmp_path_factory.mktemp("sparse"), target, num_experts=4),
    }
    drafts = {name: wide | {"speculative_draft_model_path": str(folder)} for name, folder in folders.items()}
    return {"lookup": {"speculative_adaptive": False}, **drafts}
