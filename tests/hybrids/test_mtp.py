"""A hybrid's own MTP layer as its draft, and a hybrid as the draft of another model."""

import importlib
import shutil
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from tests.support.hybrid import FULL, LINEAR, edit_tensors, synthetic_text, trained_hybrid, write_hybrid
from tests.support.running import accepted, request, run, start, watch_drafts
from tests.support.tiny import write_model

pytestmark = pytest.mark.mtp
dense_and_moe = pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])
GAP = 0.01  # among logits that spread over about 8; our KV is float16
TREES = {"speculative_adaptive": False, "speculative_num_steps": 3, "speculative_eagle_topk": 2, "threads": 1}
UNQUANTISED = {"speculative_draft_model_quantization": "unquant"}
NEW_TOKENS = 32


def ask(folder, **flags):
    """Answer three prompts, one of them with sampling."""
    requests = [
        request(synthetic_text(seed, 12), seed, max_new_tokens=NEW_TOKENS, temperature=temperature, sampling_seed=1)
        for seed, temperature in enumerate((0.0, 0.0, 0.8))
    ]
    return run(start(folder, **TREES | flags), requests)


def drafted_rows(loop, prompt):
    """The text and the draft's logits at each expanded node of the first two rounds, by round."""
    seen = []
    watch_drafts(loop.runner.speculator.drafters[-1], lambda text, logits: seen.append((text, logits)))
    run(loop, [request(prompt, max_new_tokens=12)])
    rounds = seen[:5], seen[5:10]
    assert all(max(len(text) for text, _ in nodes) > len(nodes[0][0]) for nodes in rounds)
    return rounds


@dense_and_moe
@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_mtp_logits_match_at_every_node_of_a_tree(tmp_path, moe, device):
    hybrid = write_hybrid(tmp_path, moe=moe, wrapped=moe, tie_word_embeddings=not moe)
    loop = start(tmp_path, device=device, chunked_prefill_size=16, **TREES, **UNQUANTISED)
    assert loop.info.config.speculative_algorithm == "NEXTN"
    for nodes in drafted_rows(loop, synthetic_text(0, 40)):
        for text, logits in nodes:
            np.testing.assert_allclose(logits, hybrid.draft_logits(text, known=len(nodes[0][0])), atol=GAP)


@dense_and_moe
@torch.no_grad()
def test_speculators_reads_the_mtp_tensors_as_these_tests_do(tmp_path, moe):
    """Its converter and its layer are a third party's account of the names, the order of the join, and the norms."""
    absent = {name: MagicMock() for name in ("datasets", "hs_connectors") if name not in sys.modules}
    sys.modules.update(absent)  # only the package's data loader uses them
    try:
        converter = importlib.import_module("speculators.convert.mtp.converter").MTPConverter()
        classes = importlib.import_module("speculators.models.mtp.model_definitions").mtp_model_classes
    finally:
        for name in absent:
            del sys.modules[name]
    hybrid = write_hybrid(tmp_path, moe=moe, stacked=False)
    config = hybrid.text_model.config
    layer = classes[config.model_type].first_layer_class(config)
    tensors = converter.convert_to_state_dict(tmp_path)
    layer.load_state_dict({name.removeprefix("mtp_layers.0."): tensor for name, tensor in tensors.items()})
    ids = torch.tensor([synthetic_text(0, 20)])
    states = hybrid.states(ids[:, :-1])
    embedded = hybrid.text_model.embed_tokens(ids[:, 1:])
    rotation = hybrid.text_model.rotary_emb(states, torch.arange(19).expand(3, 1, -1))
    theirs = layer(states, embedded, position_embeddings=rotation)
    torch.testing.assert_close(hybrid.mtp(embedded, states), theirs, atol=1e-4, rtol=0)


def test_a_trained_mtp_layer_is_accepted_far_more_than_an_untrained_one_and_changes_no_bit(tmp_path):
    trained = trained_hybrid().folder
    untrained = shutil.copytree(trained, tmp_path / "untrained")
    random_layer = write_hybrid(tmp_path / "random", seed=1).mtp.published_tensors()  # not where training began
    edit_tensors(untrained, lambda tensors: tensors.update(random_layer))
    good = ask(trained)
    bad = ask(untrained)
    assert good == bad == ask(trained, speculative_algorithm="NONE")
    tokens = len(good) * NEW_TOKENS  # three drafts in a row would give three tokens of four
    assert accepted(good) > 0.6 * tokens
    assert accepted(bad) < 0.15 * tokens


def test_the_mtp_layer_may_be_missing_or_lie_in_a_checkpoint_of_its_own(tmp_path):
    whole = trained_hybrid().folder
    bare = shutil.copytree(whole, tmp_path / "bare")
    layer = shutil.copytree(whole, tmp_path / "layer")
    edit_tensors(bare, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")])
    edit_tensors(layer, lambda tensors: [tensors.pop(name) for name in list(tensors) if not name.startswith("mtp.")])
    info = start(bare).info
    assert info.config.speculative_algorithm == "NGRAM"
    assert info.numerics_fingerprint == start(whole).info.numerics_fingerprint
    expected = accepted(ask(whole))
    assert [accepted(ask(bare, speculative_draft_model_path=str(draft))) for draft in (layer, whole)] == [expected] * 2


def test_the_first_of_several_mtp_layers_drafts_and_a_copy_of_the_embedding_is_skipped(tmp_path):
    whole = trained_hybrid().folder
    folder = shutil.copytree(whole, tmp_path / "model")
    added = ("mtp.layers.1.input_layernorm.weight", "mtp.embed_tokens.weight")
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(64) for name in added}))
    assert accepted(ask(folder)) == accepted(ask(whole))


@pytest.mark.parametrize("mtp", [False, True], ids=["without mtp", "with mtp"])
def test_a_hybrid_drafts_for_another_model_with_its_own_logits(tmp_path, mtp):
    draft = write_hybrid(tmp_path / "draft", mtp=mtp, wrapped=True, layer_types=[LINEAR, FULL])
    for target in (trained_hybrid().folder, write_model(tmp_path / "llama")):
        loop = start(target, speculative_draft_model_path=str(draft.folder), **TREES, **UNQUANTISED)
        assert loop.info.config.speculative_algorithm == "STANDALONE"
        for nodes in drafted_rows(loop, synthetic_text(0, 20)):
            for text, logits in nodes:
                np.testing.assert_allclose(logits, draft.logits(text)[-1], atol=GAP)


def test_a_hybrid_drafts_for_itself_as_standalone_if_asked():
    folder = trained_hybrid().folder
    answers = ask(folder, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))
    assert answers == ask(folder, speculative_algorithm="NONE")
    assert accepted(answers) > 0.6 * len(answers) * NEW_TOKENS
