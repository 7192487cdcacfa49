"""Targets and drafts against transformers, on random weights."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel

from tercel.core.step import Step
from tests.mtp.checkpoints import TOKENS, VOCABULARY, YARN, edit_tensors, randomise, text_config
from tests.support.oracle import half_cache
from tests.support.running import request, run, span_in, start, watch_drafts
from tests.support.tiny import edit_config, write_tokenizer

pytestmark = pytest.mark.mtp
both_backends = pytest.mark.parametrize("device", ["cpu", "torch"])
GAP = 0.01  # among logits that spread over about 10; a key may round to the neighbouring float16


def our_logits(folder, **flags):
    """In two chunks, so that the second reads the cache."""
    target = start(folder, speculative_algorithm="NONE", threads=1, **flags).runner.target
    steps = [Step([span_in(target, at, 35, TOKENS[at : at + 35])], range(35)) for at in (0, 35)]
    return np.concatenate([target.model.logits(target.forward(step).hidden) for step in steps])


@torch.no_grad()
def their_logits(model):
    return model(torch.tensor([TOKENS]), cache=half_cache()).logits[0].numpy()


@both_backends
def test_target_logits_match(any_pair, device):
    np.testing.assert_allclose(our_logits(any_pair.folder, device=device), their_logits(any_pair.target), atol=GAP)


@both_backends
def test_draft_logits_match_at_every_node_of_a_tree(any_pair, device):
    shape = {"speculative_adaptive": False, "speculative_num_steps": 3, "speculative_eagle_topk": 2}
    flags = any_pair.flags | shape | {"speculative_draft_model_quantization": "unquant", "chunked_prefill_size": 16}
    loop = start(any_pair.folder, device=device, threads=1, **flags)
    seen = []
    watch_drafts(loop.runner.speculator.drafters[-1], lambda text, logits: seen.append((text, logits)))
    run(loop, [request(TOKENS[:40], max_new_tokens=12)])
    rounds = seen[:5], seen[5:10]
    assert all(max(len(text) for text, _ in nodes) >= len(nodes[0][0]) + 1 for nodes in rounds)
    for nodes in rounds:
        for text, logits in nodes:
            expected = any_pair.draft_logits(text, known=len(nodes[0][0]))
            # Outside a row's clusters, transformers puts one value that is below all the others.
            scored = np.isfinite(logits)
            assert scored.all() or np.array_equal(scored, expected > expected.min())
            np.testing.assert_allclose(logits[scored], expected[scored], atol=GAP)


@pytest.mark.parametrize("case", ["deepseek", "glm"])
def test_transformers_finds_the_nextn_layer_where_these_tests_put_it(pairs, case):
    pair = pairs(case)
    target = AutoModelForCausalLM.from_pretrained(pair.folder)
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # it knows only the published depths
    loaded = MtpModel.from_pretrained(target).layers.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in pair.draft.layers.state_dict().items())


PUBLISHED_SPELLINGS = {
    "deepseek": (
        ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"),
        {
            "rope_theta": 1000,
            "rope_scaling": {"type": "yarn", "beta_fast": 32, "beta_slow": 1, **YARN},
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
            "ep_size": 1,
        },
    ),
    "glm": (("rope_parameters",), {"rope_theta": 10000, "rope_scaling": None, "partial_rotary_factor": 0.5}),
    "gemma": (("per_layer_config",), {"global_head_dim": 24, "num_global_key_value_heads": None}),
    "gemma-experts": (("per_layer_config",), {"global_head_dim": 24, "num_global_key_value_heads": 1}),
}


@pytest.mark.parametrize("case", PUBLISHED_SPELLINGS)
def test_the_published_spelling_of_a_config_gives_the_same_model(pairs, tmp_path, case):
    folder = shutil.copytree(pairs(case).folder, tmp_path / "model")
    (removed, added) = PUBLISHED_SPELLINGS[case]
    edit_config(folder, *removed, **added)
    assert np.array_equal(our_logits(folder), our_logits(pairs(case).folder))


def test_the_text_model_of_a_multimodal_gemma(tmp_path):
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    text = text_config("gemma4_text", pad_token_id=0, eos_token_id=9)
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision, audio_config=tower)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    randomise(model.model.language_model)
    model.save_pretrained(write_tokenizer(tmp_path, VOCABULARY))
    unused = {"model.language_model.layers.4.self_attn.k_norm.weight": torch.ones(24)}  # in a layer that shares KV
    edit_tensors(tmp_path, lambda tensors: tensors.update(unused))
    np.testing.assert_allclose(our_logits(tmp_path), their_logits(model), atol=GAP)
    info = start(tmp_path).info
    assert (info.architecture, info.eos_token_ids) == ("Gemma4ForConditionalGeneration", [9])
