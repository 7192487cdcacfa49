"""Each family's file, as llama.cpp's converter writes it, against the checkpoint that it was made from."""

import numpy as np
import pytest

from tercel.core.errors import LoadError
from tercel.loader.config import read_config
from tests.gguf.editing import edited, read_file, write_file
from tests.gguf.models import WRITERS, convert, write_vocabulary
from tests.mtp.checkpoints import TOKENS
from tests.mtp.test_oracles import our_logits
from tests.support.running import request, run, start, watch_drafts
from tests.support.tiny import edit_config, write_model

GAP = 2e-3  # a frequency or a decay that has been through float32 can flip a rounding in the float16 cache


def assert_same_logits(ours, theirs):
    np.testing.assert_allclose(our_logits(ours), our_logits(theirs), atol=GAP)


def assert_same_drafts(ours, theirs):
    """Each is a target and its draft, or None for its own layer."""
    seen = []
    for target, draft in (ours, theirs):
        flags = {
            "speculative_draft_model_path": draft and str(draft),
            "speculative_draft_model_quantization": "unquant",
        }
        loop = start(target, threads=1, speculative_adaptive=False, **flags)
        assert loop.info.config.speculative_algorithm in ("NEXTN", "FROZEN_KV_MTP")
        seen.append({})
        watch_drafts(loop.runner.speculator.drafters[-1], seen[-1].__setitem__)
        run(loop, [request(TOKENS[:40], max_new_tokens=4, ignore_eos=True)])
    assert len(seen[0]) > 5
    assert seen[0].keys() == seen[1].keys()
    for text, logits in seen[0].items():
        np.testing.assert_allclose(logits, seen[1][text], atol=GAP)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_logits_of_its_original(originals, files, name):
    assert_same_logits(files(name), originals(name))


@pytest.mark.parametrize(
    ("name", "flag", "tensor"),
    [
        ("llama", "--fuse-qkv", "blk.0.attn_qkv.bias"),
        ("gemma4", "--fuse-qkv", "blk.1.attn_qkv.weight"),
        ("hybrid", "--fuse-qkv", "blk.2.attn_qkv.weight"),
        ("hybrid-moe", "--fuse-gate-up-exps", "blk.0.ffn_gate_up_exps.weight"),
    ],
)
def test_fused_tensors_are_cut(originals, tmp_path, name, flag, tensor):
    gguf = convert(originals(name), tmp_path / "model.gguf", flag)
    assert tensor in read_file(gguf)[1]
    assert_same_logits(gguf, originals(name))


@pytest.mark.parametrize(("dtype", "kind"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_sixteen_bit_floats_give_the_same_bits(tmp_path, dtype, kind):
    folder = write_vocabulary(write_model(tmp_path / "model", dtype=dtype))
    assert np.array_equal(our_logits(convert(folder, tmp_path / "model.gguf", kind=kind)), our_logits(folder))


def test_an_older_hybrid_has_separate_projections_and_an_interval(originals, tmp_path):
    gguf = convert(originals("hybrid"), tmp_path / "model.gguf", "--no-mtp", separate=True)
    keys = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 3}
    assert "blk.0.ssm_beta.weight" in read_file(gguf)[1]
    assert_same_logits(edited(gguf, tmp_path / "old.gguf", keys), originals("hybrid"))


def test_an_older_deepseek_has_one_matrix_for_keys_and_values(originals, files, tmp_path):
    metadata, tensors = read_file(files("deepseek"))
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    for layer in range(3):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([keys.mT, values]).reshape(-1, values.shape[-1])
    assert_same_logits(write_file(tmp_path / "old.gguf", metadata, tensors), originals("deepseek"))


def test_an_older_gpt_oss_does_not_say_that_its_yarn_is_not_truncated(files, tmp_path):
    key = "gpt-oss.rope.scaling.yarn_truncate"
    assert read_config(edited(files("gpt-oss"), tmp_path / "old.gguf", {key: None})) == read_config(files("gpt-oss"))
    assert read_config(edited(files("gpt-oss"), tmp_path / "cut.gguf", {key: True})) != read_config(files("gpt-oss"))


def test_an_attn_factor_that_cancels_yarns_scale_is_not_taken_for_that_scale(tmp_path):
    """These are the settings of DeepSeek-R1-0528-Qwen3-8B."""
    folder = write_vocabulary(write_model(tmp_path / "model", "qwen3"))
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
    edit_config(folder, rope_parameters=rope | {"attn_factor": 0.8782488562869419}, max_position_embeddings=131072)
    gguf = convert(folder, tmp_path / "model.gguf")
    assert read_file(gguf)[0]["qwen3.rope.scaling.yarn_attn_factor"] == pytest.approx(0.87825, abs=1e-5)
    assert read_config(gguf).layers[0].mixer.rotary == read_config(folder).layers[0].mixer.rotary


def test_the_largest_gemma3_scales_its_scores_by_its_hidden_size(files, tmp_path):
    keys = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32}
    gguf = edited(files("gemma3"), tmp_path / "27b.gguf", {f"gemma3.{key}": value for key, value in keys.items()})
    assert read_config(gguf).layers[0].attention.score_scale == 168**-0.5


def test_longrope_takes_its_short_factors_for_a_short_context(originals, files):
    short = read_config(files("phi4-mini"), 32).layers[0].mixer.rotary
    assert short != read_config(files("phi4-mini")).layers[0].mixer.rotary
    assert short.frequencies == pytest.approx(
        read_config(originals("phi4-mini"), 32).layers[0].mixer.rotary.frequencies
    )


@pytest.mark.parametrize("name", ["glm", "glm-flash", "hybrid", "hybrid-moe"])
def test_an_mtp_layer_drafts_as_its_original_does(originals, files, name):
    assert_same_drafts((files(name), None), (originals(name), None))


@pytest.mark.parametrize("name", ["glm", "hybrid"])
def test_an_mtp_layer_may_be_a_file_of_its_own(originals, tmp_path, name):
    target = convert(originals(name), tmp_path / "model.gguf", "--no-mtp")
    layer = convert(originals(name), tmp_path / "mtp.gguf", "--mtp")
    assert_same_drafts((target, layer), (originals(name), None))
    with pytest.raises(LoadError, match=r"mtp\.gguf has only an MTP layer"):
        start(layer)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-experts"])
def test_an_assistant_drafts_as_its_original_does(originals, files, tmp_path, name):
    assistant = write_vocabulary(originals(name).with_name("assistant"))
    assert_same_drafts((files(name), convert(assistant, tmp_path / "draft.gguf")), (originals(name), assistant))
