"""What is refused, and that it is refused before any weights download."""

import json
import shutil

import pytest
import torch

from tercel.cache.keys import UNIGRAM, scheme_of
from tercel.core.algorithms import ALGORITHMS
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.loader.config import read_config
from tercel.loader.dflash.config import read_dflash_config
from tercel.loader.dflash.variants import block_algorithm
from tercel.loader.preflight import find_draft_files
from tests.blocks.engines import PROMPT, engine
from tests.blocks.oracles import BLOCK, SpecForge
from tests.hub.conftest import hub  # noqa: F401 (a fixture)
from tests.support.hybrid import edit_tensors
from tests.support.mock_hub import files_of
from tests.support.running import request, run, start
from tests.support.tiny import edit_config


@pytest.fixture(scope="module")
def saved(dense, tmp_path_factory):
    return SpecForge(dense.model, markov_rank=8).save(tmp_path_factory.mktemp("draft"))


@pytest.fixture
def draft(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "draft")


def edit_own_keys(folder, **changed):
    edit_config(folder, dflash_config=json.loads((folder / "config.json").read_text())["dflash_config"] | changed)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"architectures": ["DominoDraftModel"]}, "block drafter DominoDraftModel is not supported"),
        ({"architectures": ["Gemma4DSparkModel"]}, "block drafter Gemma4DSparkModel is not supported"),
        ({"architectures": ["MuseGlimmerAssistantModel"]}, "MuseGlimmerAssistantModel is not supported"),
        ({"projector_type": "domino"}, "projector_type 'domino' is not supported"),
        ({"markov_head_type": "rnn"}, "markov_head_type 'rnn' is not supported"),
        ({"attention_sink_bias": True}, "attention_sink_bias True is not supported"),
        ({"attention_value_scale": 0.6}, "attention_value_scale 0.6 is not supported"),
        ({"has_own_lm_head": True}, "has_own_lm_head True is not supported"),
        ({"kv_lora_rank": 512}, "kv_lora_rank 512 is not supported"),
        ({"use_swa": True}, "use_swa is not supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5 is not supported"),
        ({"rope_parameters": {"rope_dim": 4}}, "rope_dim 4 is not supported"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types must name"),
        ({"layer_types": ["sliding_attention"] * 2}, "lacks 'sliding_window'"),
        ({"selector_rank": 8}, "markov_rank together with selector_rank"),
        ({"conv_kernel_size": 2, "conv_group_size": 5}, "conv_group_size must divide"),
        ({"mask_token_id": None}, "lacks 'mask_token_id'"),
        ({"mask_token_id": 96}, "mask_token_id must be a token"),
        ({"block_size": 1, "sample_from_anchor": False}, "nothing to draft"),
        ({"target_layer_ids": [1, 6]}, "another target: target_layer_ids is"),
        ({"target_layer_ids": "1"}, "must be a list of integers"),
        ({"hidden_size": 64}, "another target: it needs a hidden size of 64"),
        ({"vocab_size": 128}, "another target: it needs a vocabulary of 128"),
        ({"num_target_layers": 36}, "another target: it needs a layer count of 36"),
    ],
)
def test_a_config_is_refused_by_name_before_the_weights_download(dense, draft, hub, changed, cause):  # noqa: F811
    (edit_config if "architectures" in changed else edit_own_keys)(draft, **changed)
    hub.publish("lab/draft", files_of(draft))
    with pytest.raises(LoadError, match=cause):
        engine(dense.folder, "lab/draft")
    assert set(hub.downloaded) == {"config.json"}
    with pytest.raises(LoadError, match=cause):
        engine(dense.folder, draft)


def test_a_learned_mask_is_refused(dense, draft, hub):  # noqa: F811
    (draft / "mask_embedding.pt").write_bytes(b"a vector")
    hub.publish("lab/draft", files_of(draft))
    for name in (draft, "lab/draft"):
        with pytest.raises(LoadError, match=r"mask_embedding\.pt is not supported"):
            engine(dense.folder, name)
    assert set(hub.downloaded) == {"config.json", "mask_embedding.pt"}


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("DFLASH", {"causal_head": True}, {"is_causal": True}),
        ("DFLASH", {"shift_label": True}, {"sample_from_anchor": True}),
        ("DSPARK", {"shift_label": True}, {}),
        ("DSPARK", {"shift_label": False}, {}),
        ("DSPARK", {"num_target_layers": 2, "target_num_hidden_layers": 6}, {}),
        ("DSPARK", {"dspark_config": {"block_size": 3}}, {"block_size": 3}),
    ],
)
def test_other_trainers_keys_mean_the_same(dense, saved, tmp_path, name, theirs, ours):
    def read(keys):
        (tmp_path / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text()) | keys))
        assert block_algorithm(tmp_path)
        return read_dflash_config(tmp_path, ALGORITHMS[name], read_config(dense.folder))

    assert read(theirs) == read(ours)


def test_a_draft_from_the_hub_runs(dense, draft, hub):  # noqa: F811
    edit_config(draft, rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.25, "rope_dim": 8})
    hub.publish("lab/draft", files_of(draft))
    (answer,) = run(engine(dense.folder, "lab/draft"), [request(PROMPT, max_new_tokens=4)])
    assert answer.last.speculation.proposed > 0


def test_ranks_are_refused(dense, draft, hub):  # noqa: F811
    hub.publish("lab/draft", files_of(draft))
    with pytest.raises(LoadError, match="a DSPARK draft takes one rank"):
        find_draft_files(EngineConfig("target", tp_size=2), "lab/draft", read_config(dense.folder), progress=False)
    assert set(hub.downloaded) == {"config.json"}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop("hidden_norm.weight"), "hidden_norm.weight is missing"),
        (lambda tensors: tensors.update({"prefix_gru.weight": torch.ones(2, 2)}), "unknown tensor prefix_gru.weight"),
    ],
)
def test_tensors_are_checked(dense, draft, edit, cause):
    edit_tensors(draft, edit)
    with pytest.raises(LoadError, match=cause):
        engine(dense.folder, draft)


def test_the_algorithms_name_is_checked(dense, draft):
    with pytest.raises(LoadError, match=r"is DFLASH, but .* is a draft for DSPARK"):
        engine(dense.folder, draft, speculative_algorithm="dflash")
    with pytest.raises(LoadError, match="DFLASH needs --speculative-draft-model-path"):
        start(dense.folder, speculative_algorithm="DFLASH")
    with pytest.raises(LoadError, match="needs a DSPARK draft, not NGRAM"):
        start(dense.folder, speculative_dspark_block_size=4)
    assert scheme_of("DFLASH") == scheme_of("DSPARK") == UNIGRAM


@pytest.mark.parametrize(
    ("flags", "depth"),
    [
        ({}, BLOCK),
        ({"speculative_num_steps": 1}, BLOCK),
        ({"speculative_num_steps": 3}, 3),
        ({"speculative_num_draft_tokens": 3}, 2),
        ({"speculative_num_steps": 1, "speculative_dspark_block_size": 1}, 1),
        ({"speculative_dspark_block_size": 9}, BLOCK),
    ],
)
def test_flags_shorten_the_block(dense, saved, opinions, flags, depth):
    loop = engine(dense.folder, saved, speculative_eagle_topk=1, **flags)
    run(loop, [request(PROMPT, max_new_tokens=BLOCK + 2)])
    assert max(node_depth for (_, node_depth, _), _ in opinions) + 1 == depth
    assert loop.runner.speculator.drafters[-1].model.block_size == depth


@pytest.mark.parametrize("tensor", ["fc.weight", "markov_head.markov_w2.weight"])
def test_weights_that_are_not_numbers_leave_the_answer_alone(dense, draft, tensor):
    edit_tensors(draft, lambda tensors: tensors[tensor][0].fill_(torch.nan))
    entries = [request(PROMPT, max_new_tokens=6)]
    assert run(engine(dense.folder, draft), entries) == run(start(dense.folder, speculative_algorithm="NONE"), entries)
