"""Every architecture against transformers, on tiny random checkpoints; SmolLM2 on real weights."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.running import SMALL, request, run, start
from tests.support.thinking_model import small_model_folder
from tests.support.tiny import edit_config, write_model

TOKENS = random.Random(0).choices(range(96), k=70)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", WINDOWED),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1000.0, **YARN}}),
    "qwen3": ("qwen3", {}),
    "qwen3-window": ("qwen3", WINDOWED),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3-window": ("smollm3", {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 9}),
    "smollm3-yarn-biased": (
        "smollm3",
        {
            "no_rope_layer_interval": 2,
            "rope_parameters": {"rope_type": "yarn", **YARN},
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": False,
        },
    ),
}


def our_logprobs(model, tokens=TOKENS, **flags):
    loop = start(model, speculative_algorithm="NONE", chunked_prefill_size=32, **flags)
    (answer,) = run(loop, [request(tokens, prompt_start=0, max_new_tokens=0)])
    return np.array([entry.logprob for entry in answer.prompt_logprobs[1:]])


def their_logprobs(model, tokens=TOKENS, **options):
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids, **options).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(tmp_path, case):
    family, options = CASES[case]
    folder = write_model(tmp_path, family, **options)
    expected = their_logprobs(folder)
    for device in ("cpu", "torch"):  # the KV is float16
        np.testing.assert_allclose(our_logprobs(folder, device=device), expected, atol=0.01)


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 0.002), ("float16", 0.002), ("bfloat16", 0.03)])
def test_sharded_checkpoints_in_each_float_format(tmp_path, dtype, gap):
    folder = write_model(tmp_path, dtype=dtype, shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert np.abs(our_logprobs(folder) - their_logprobs(folder)).mean() < gap


@pytest.mark.parametrize(
    ("case", "old_keys"),
    [
        ("llama3-rope", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("qwen2-yarn", {"rope_theta": 1000.0, "rope_scaling": {"type": "yarn", **YARN}}),
        ("qwen2-window", {"rope_theta": 10000.0, "rope_scaling": None}),
    ],
)
def test_the_old_spelling_of_a_config_gives_the_same_model(tmp_path, case, old_keys):
    folder = write_model(tmp_path, CASES[case][0], **CASES[case][1])
    expected = our_logprobs(folder)
    edit_config(folder, "rope_parameters", "layer_types", "dtype", torch_dtype="float32", **old_keys)
    assert np.array_equal(our_logprobs(folder), expected)


@pytest.mark.parametrize(
    ("family", "changed"),
    [
        ("llama", {"rope_scaling": {"type": "yarn", **YARN}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 32}),
        ("llama", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": -1}),
    ],
    ids=["yarn added", "trained context at the top", "tied but different", "some layers slide", "layer_types overrule"],
)
def test_a_config_edited_by_hand_means_what_it_does_to_transformers(tmp_path, family, changed):
    edit_config(write_model(tmp_path, family), **changed)
    np.testing.assert_allclose(our_logprobs(tmp_path), their_logprobs(tmp_path), atol=0.01)


@pytest.mark.parametrize("case", ["smollm3", "smollm3-window"])
def test_smollm3s_defaults_are_those_of_transformers(tmp_path, case):
    folder = write_model(tmp_path, "smollm3", **CASES[case][1])
    edit_config(
        folder, "no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings", no_rope_layer_interval=2
    )
    np.testing.assert_allclose(our_logprobs(folder), their_logprobs(folder), atol=0.01)


def test_smollm2_is_close_to_float32():
    text = (
        "The kestrel hovers over the field, head still, until a vole moves in the grass below. Falconers call the "
        "male of most hawks a tercel, perhaps because he is a third smaller than the female.\n\n"
        "def mean(values):\n    return sum(values) / len(values)\n\nIn 1969, two people walked on the Moon."
    )
    tokens = start(SMALL, speculative_algorithm="NONE").tokenizer.encode(text)
    assert np.abs(our_logprobs(SMALL, tokens) - their_logprobs(small_model_folder(), tokens)).mean() < 0.02
