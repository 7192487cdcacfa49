"""The families of `cases.py`: against transformers, in both spellings, quantised, and under speculation."""

import random
import shutil

import numpy as np
import pytest
import torch

from tercel.core.errors import LoadError
from tercel.core.step import Step
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.matrices import MatrixMaker
from tercel.loader.quantization import input_gains
from tests.distributed.test_ranks import loads, on_one_rank, ranks, serve
from tests.models.cases import CASES, GLM, publish, their_logits, write_case
from tests.mtp.checkpoints import SHAPES, TOKENS, edit_tensors, write_pair
from tests.mtp.test_fp8 import SETTINGS, quantise
from tests.mtp.test_oracles import GAP, our_logits
from tests.support.running import accepted, request, run, span_in, start, watch_drafts
from tests.support.tiny import edit_config

every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture
def copy_of(cases, tmp_path):
    return lambda name, into="model": shutil.copytree(cases(name), tmp_path / into)


@every_case
def test_logits_match_transformers_in_both_spellings(cases, copy_of, name):
    published = publish(copy_of(name), name)
    ours = our_logits(published)
    expected = their_logits(published)
    np.testing.assert_allclose(ours, expected, atol=GAP)
    np.testing.assert_allclose(our_logits(published, device="torch"), expected, atol=GAP)
    assert np.array_equal(our_logits(cases(name)), ours)


@every_case
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_answer_is_the_same_in_a_batch_with_trees(cases, name, quantization):
    rng = random.Random(0)
    prompts = [rng.choices(range(96), k=length) for length in (5, 25, 60)]
    requests = [
        request(prompt, rid, max_new_tokens=12, temperature=rid % 2, sampling_seed=1)
        for rid, prompt in enumerate(prompts)
    ]
    plain = start(cases(name), quantization=quantization, speculative_algorithm="NONE", threads=1)
    flags = {"speculative_draft_model_path": str(cases(name)), "speculative_adaptive": False}
    answers = run(start(cases(name), quantization=quantization, chunked_prefill_size=19, threads=1, **flags), requests)
    assert answers == [run(plain, [entry])[0] for entry in requests]
    assert accepted(answers) > 5


@every_case
def test_int8_stays_close(cases, name):
    exact = our_logits(cases(name))
    # The median, since a row that chooses another expert is far off.
    assert 0 < np.median(np.abs(our_logits(cases(name), quantization="int8") - exact)) < 0.08 * exact.std()


@pytest.mark.parametrize("size", [24, 48], ids=["gate and up", "down"])
def test_the_layout_of_a_square_stack_of_experts_follows_from_the_other_stack(tmp_path, size):
    expected = our_logits(write_case(tmp_path, "qwen3-vl-moe", moe_intermediate_size=size))
    assert np.array_equal(our_logits(publish(tmp_path, "qwen3-vl-moe")), expected)


@pytest.mark.parametrize("repeats", [2, 3])
def test_a_fine_tuned_model_may_repeat_its_prefix(cases, copy_of, repeats):
    def repeat(tensors):
        for name in list(tensors):
            new = name.replace("language_model.", "language_model." * repeats)
            tensors[new.replace("model.visual.", "model.language_model.visual.")] = tensors.pop(name)

    folder = copy_of("qwen3-vl")
    edit_tensors(folder, repeat)
    assert np.array_equal(our_logits(folder), our_logits(cases("qwen3-vl")))


def test_glm_flash_drafts_with_its_nextn_layer(tmp_path, monkeypatch):
    monkeypatch.setitem(
        SHAPES, "glm4_moe_lite", GLM | {"num_hidden_layers": 3, "num_mtp_layers": 1, "mtp_mlp_layer_types": ["sparse"]}
    )
    pair = write_pair(tmp_path, "glm4_moe_lite")
    edit_config(pair.folder, "mlp_layer_types", first_k_dense_replace=1, num_nextn_predict_layers=1)
    loop = start(pair.folder, speculative_adaptive=False, speculative_draft_model_quantization="unquant", threads=1)
    assert loop.info.config.speculative_algorithm == "NEXTN"
    seen = []
    watch_drafts(loop.runner.speculator.drafters[-1], lambda text, logits: seen.append((text, logits)))
    asked = [request(TOKENS[:40], max_new_tokens=12)]
    assert run(loop, asked) == run(start(pair.folder, speculative_algorithm="NONE"), asked)
    assert len(seen[4][0]) > len(seen[0][0])
    for text, logits in seen[:5]:
        np.testing.assert_allclose(logits, pair.draft_logits(text, known=len(seen[0][0])), atol=GAP)


@pytest.mark.parametrize(("served", "text"), [(32, 32), (33, 33), (None, 70)])
def test_longrope_takes_its_factors_from_the_served_context(cases, served, text):
    """The original context is 32 tokens. transformers chooses by the length of the text."""
    folder = cases("phi4-mini")
    target = start(folder, speculative_algorithm="NONE", context_length=served).runner.target
    hidden = target.forward(Step([span_in(target, 0, 20, TOKENS[:20])], range(20))).hidden
    np.testing.assert_allclose(target.model.logits(hidden), their_logits(folder, TOKENS[:text])[:20], atol=GAP)


def test_the_quantiser_sees_gemmas_real_norms(copy_of):
    norm = "model.layers.0.input_layernorm"
    offsets = torch.zeros(48, dtype=torch.bfloat16)
    offsets[:2] = torch.tensor([31, 2**-10])
    folder = copy_of("gemma3")
    edit_tensors(folder, lambda tensors: tensors.update({f"{norm}.weight": offsets}))
    checkpoint = Checkpoint(folder)
    assert checkpoint.tensors[f"{norm}.weight"].read()[:3].tolist() == [32, 1 + 2**-10, 1]
    np.testing.assert_allclose(input_gains(norm, checkpoint, 48)[[0, 2]], [8, 1], rtol=1e-5)


def test_fused_projections_may_be_fp8(copy_of):
    rounded = {}

    def to_fp8(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            tensors[name], tensors[f"{name}_scale_inv"], rounded[name] = quantise(tensors[name])

    small = copy_of("phi4-mini", "small")
    wide = copy_of("phi4-mini", "wide")
    edit_tensors(small, to_fp8)
    edit_config(small, quantization_config=SETTINGS)
    edit_tensors(wide, lambda tensors: tensors.update(rounded))
    assert np.array_equal(our_logits(small, dtype="float32"), our_logits(wide))


@pytest.mark.parametrize(("name", "options"), [("gpt-oss", {}), ("phi3", {"head_dim": 128})])
def test_a_second_start_takes_cut_matrices_from_the_cache(tmp_path, monkeypatch, name, options):
    def behaviour():
        fingerprint = start(folder, quantization="int8", speculative_algorithm="NONE").info.numerics_fingerprint
        return fingerprint, our_logits(folder, quantization="int8").tobytes()

    def read_floats(maker, tensor):
        assert "gate_proj" not in tensor
        return read(maker, tensor)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 3}
    folder = write_case(tmp_path / "model", name, **sizes, **options)
    expected = behaviour()
    read = MatrixMaker.read_floats
    monkeypatch.setattr(MatrixMaker, "read_floats", read_floats)
    assert behaviour() == expected


def test_ranks_share_the_sinks_and_the_biased_experts_of_gpt_oss(cases):
    with ranks(cases("gpt-oss"), tp_size=2, ep_size=2, speculative_adaptive=False) as group:
        arrivals = loads(0)["prefill beside verify"]
        assert serve(group, arrivals) == on_one_rank(cases("gpt-oss"), arrivals)


def _replace_tensor(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: tensor}))


def _set(**changed):
    return lambda folder: edit_config(folder, **changed)


DAMAGE = [
    ("gpt-oss", _replace_tensor("model.layers.0.mlp.experts.gate_up_proj", torch.zeros(8, 48, 95)), "up_proj.weight"),
    ("gpt-oss", _replace_tensor("model.layers.0.self_attn.sinks", torch.zeros(3)), r"sinks.* has shape \[3\]"),
    ("gpt-oss", _set(layer_types=["chunked_attention"] * 3), "'chunked_attention' in layer_types"),
    ("gpt-oss", _set(swiglu_limit=None), "swiglu_limit must be a positive number"),
    ("gpt-oss", _set(rope_scaling={"factor": 0}), "factor must be a positive number, not 0"),
    ("granite", _set(rope_parameters={"rope_theta": -1}), "rope_theta must be a positive number"),
    ("granite", _set(rms_norm_eps=-1), "rms_norm_eps must be a positive number"),
    ("gemma3", _set(attn_logit_softcapping=50.0), "attn_logit_softcapping 50.0 is not supported"),
    ("gemma3", _set(use_bidirectional_attention=True), "use_bidirectional_attention True is not supported"),
    ("gemma3", _set(hidden_activation="gelu"), "hidden_activation 'gelu' is not supported"),
    ("gemma3", _set(rope_parameters={"rope_theta": 5.0}), "rope_parameters must have its settings under"),
    ("gemma3", _replace_tensor("model.norm.weight", torch.zeros(48, dtype=torch.int8)), "model.norm.weight is I8"),
    ("gemma3-vision", _set(text_config="gemma"), "text_config must be an object"),
    ("ministral3", _set(layer_types=["full_attention"] * 3), "layer_types .* is not supported"),
    ("mistral-vision", _set(text_config={"model_type": "mistral4"}), "'mistral4' in text_config is not supported"),
    ("glm-flash", _set(mlp_layer_types=["dense"]), "mlp_layer_types must name dense or sparse"),
    ("phi3", _set(num_key_value_heads=2), r"qkv_proj.weight has shape \[144, 48\], but the config gives it 96 rows"),
    ("phi3", _replace_tensor("model.layers.0.mlp.up_proj.weight", torch.zeros(80, 48)), "stored both alone and as"),
    ("phi3", _replace_tensor("model.layers.0.self_attn.qkv_proj.bias", torch.ones(144)), "unknown tensor .*bias"),
    ("phi4-mini", _set(rope_scaling={"long_factor": [1, 2]}), "long_factor must be a list of 3 positive numbers"),
    ("phi4-mini", _set(rope_scaling={"long_mscale": 1.2}), "LongRoPE with long_mscale is not supported"),
]


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE, ids=[cause for _, _, cause in DAMAGE])
def test_damage_is_named(copy_of, name, damage, cause):
    folder = copy_of(name)
    damage(folder)
    with pytest.raises(LoadError, match=cause):
        start(folder)


def test_gemma_4s_assistant_is_refused_for_gemma_3(cases, tmp_path):
    pair = write_pair(tmp_path, "gemma4_text")
    with pytest.raises(LoadError, match="assistant for Gemma 4, not for Gemma3ForCausalLM"):
        start(cases("gemma3"), **pair.flags)
