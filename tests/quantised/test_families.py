"""Quantised matrices wherever a family cuts, renames or stacks its tensors, and in every kind of draft."""

import json
import shutil

import numpy as np
import pytest
import torch

from tercel.core.errors import LoadError
from tercel.loader import formats as files
from tercel.loader.checkpoint import Checkpoint
from tests.distributed.test_ranks import loads, on_one_rank, ranks, serve
from tests.models.cases import publish, write_case
from tests.mtp.checkpoints import edit_tensors, write_pair
from tests.quantised.checkpoints import PROJECTIONS, W4, compress, quantise, to_fp8
from tests.quantised.test_formats import assert_same_values
from tests.support.heads import write_head
from tests.support.hybrid import write_hybrid
from tests.support.running import request, run, start, watch_drafts
from tests.support.tiny import edit_config, write_model

EXACT = {"device": "torch", "dtype": "float32"}
STACKS = r"experts\.(gate_up|down)_proj$|_linear\.weight$"
ASKED = [request(range(3, 30), max_new_tokens=8)]


def _case(name, **overrides):
    return lambda folder: publish(write_case(folder, name, **overrides), name)


def behaviour(folder, **flags):
    """The answer, and the draft model's logits for each node, if there is one."""
    loop = start(folder, threads=1, speculative_adaptive=False, speculative_num_steps=2, **flags)
    drafts = []
    drafter = loop.runner.speculator.drafters[-1]
    if hasattr(drafter, "_logits"):
        watch_drafts(drafter, lambda text, logits: drafts.append(logits))
    return run(loop, ASKED), drafts


def plain(folder, **flags):
    return run(start(folder, threads=1, speculative_algorithm="NONE", **flags), ASKED)


def assert_drafts_alike(small, wide):
    """A quantised draft's weights are widened to bfloat16 on `torch`, and on the CPU its activations are rounded."""
    assert np.abs(small[0] - wide[0]).mean() < 0.06 * wide[0].std()


FAMILIES = {
    "fused projections": _case("phi3"),
    "a multimodal wrapper": _case("gemma3-vision"),
    "experts under older names": lambda folder: write_model(folder, "mixtral", num_hidden_layers=1),
    "latent attention and NEXTN": lambda folder: write_pair(folder, "deepseek_v3").folder,
    "a hybrid with experts and MTP": lambda folder: write_hybrid(folder, moe=True, wrapped=True, stacked=False).folder,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_the_answers_and_the_drafts_of_its_values(tmp_path, name):
    twins = compress(FAMILIES[name](tmp_path / "source"), tmp_path, {PROJECTIONS: W4 | {"symmetric": False}})
    assert_same_values(twins)
    assert all(tensor.codes for tensor in Checkpoint(twins.small).tensors.values() if tensor.quantised)
    assert plain(twins.small, **EXACT) == plain(twins.wide, **EXACT)
    assert behaviour(twins.small)[0] == plain(twins.small)
    if name.endswith(("NEXTN", "MTP")):
        assert_drafts_alike(*(behaviour(folder, **EXACT)[1] for folder in twins))


@pytest.mark.parametrize("kind", ["EAGLE3", "assistant"])
def test_a_draft_in_a_folder_of_its_own_may_be_quantised(tmp_path, kind):
    if kind == "assistant":
        pair = write_pair(tmp_path, "gemma4_text")
        target, draft = pair.folder, pair.assistant_folder
    else:
        target = write_model(tmp_path / "target", num_hidden_layers=4)
        draft = write_head(tmp_path / "head", target)
    twins = compress(draft, tmp_path)
    assert_same_values(twins)
    (answers, small), (_, wide) = (behaviour(target, speculative_draft_model_path=str(folder)) for folder in twins)
    assert answers == plain(target)
    assert_drafts_alike(small, wide)


def test_the_settings_may_be_under_text_config(formats, tmp_path):
    twins = compress(formats("fp8").wide, tmp_path)
    config = json.loads((twins.small / "config.json").read_text())
    text_config = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_config(twins.small, "quantization_config", text_config=text_config)
    assert_same_values(twins)


STACKED = {
    "transposed": _case("qwen3-vl-moe", moe_intermediate_size=24),
    "as in memory": lambda folder: write_model(folder, "qwen3_moe", moe_intermediate_size=24, published=False),
    "granite": lambda folder: write_model(folder, "granitemoe", intermediate_size=24),
}


@pytest.mark.parametrize("block", [None, [8, 12], [24, 8]], ids=str)
@pytest.mark.parametrize("layout", STACKED)
def test_stacks_of_experts_may_be_fp8(tmp_path, layout, block):
    assert_same_values(to_fp8(STACKED[layout](tmp_path / "source"), tmp_path, block, STACKS))


def test_a_block_may_span_the_gate_and_the_up_projection(tmp_path):
    source = STACKED["as in memory"](tmp_path / "source")
    assert_same_values(to_fp8(source, tmp_path, [16, 16], "gate_up_proj$"))


def test_the_gate_and_the_up_projection_may_each_have_one_scale(tmp_path):
    def convert(name, stack):
        if not name.endswith("gate_up_proj"):
            return None
        codes = (stack * 100).to(torch.float8_e4m3fn)
        scales = torch.rand(len(stack), 2, 1)
        values = codes.float() * scales.repeat_interleave(24, dim=1)
        return {name: codes, f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(len(stack))}, values

    source = STACKED["as in memory"](tmp_path / "source")
    assert_same_values(quantise(source, tmp_path, {"quant_method": "fp8", "activation_scheme": "static"}, convert))


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_one_expert_of_a_stack_is_read_alone(formats, tmp_path, monkeypatch, name):
    def counted(*arguments):
        array = read(*arguments)
        sizes.append(array.nbytes)
        return array

    twins = (
        formats(name) if name == "mxfp4" else to_fp8(STACKED["granite"](tmp_path / "source"), tmp_path, None, STACKS)
    )
    sizes = []
    read = files._read
    monkeypatch.setattr(files, "_read", counted)
    expert = Checkpoint(twins.small).tensors["model.layers.0.mlp.experts.5.down_proj.weight"]
    weights = expert.read().size
    assert weights / 2 < sum(sizes) < 1.1 * weights


@pytest.mark.parametrize(("name", "flags"), [("gptq-mixed", {}), ("mxfp4", {"ep_size": 2})])
def test_two_ranks_give_the_answers_of_one(formats, name, flags):
    folder = formats(name).small
    arrivals = loads(0)["prefill beside verify"]
    with ranks(folder, tp_size=2, speculative_adaptive=False, **flags) as group:
        assert serve(group, arrivals) == on_one_rank(folder, arrivals)


def test_a_bias_that_the_model_lacks_must_be_zero(formats, tmp_path):
    folder = shutil.copytree(formats("autogptq").small, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.bias"][3:4].fill_(1))
    with pytest.raises(LoadError, match=r"unknown tensor model\.layers\.0\.mlp\.up_proj\.bias$"):
        start(folder)
