"""Tiny random checkpoints of the families whose published files differ from what transformers saves today."""

import json
import re
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.mtp.checkpoints import TOKENS, edit_tensors, randomise
from tests.support.oracle import half_cache
from tests.support.tiny import SIZES, write_tokenizer


class Case(NamedTuple):
    model_type: str
    options: dict  # none has its default value, so that one which is ignored fails a test
    wrapper: str | None = None  # the type of the multimodal model around it


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
_TOWERS = {
    "gemma3": _TOWER | {"image_size": 32, "patch_size": 2},
    "mistral3": _TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 2},
    "qwen3_vl": _QWEN_TOWER | {"patch_size": 2, "deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": _QWEN_TOWER | {"patch_size": 2, "deepstack_visual_indexes": [0]},
}
# The tests' texts are longer than every window and every original context here.
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
_GPT_OSS = {
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 48,  # as in the real model, the down projections are square
    "sliding_window": 9,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.3,
    "rope_parameters": _YARN | {"truncate": False},
}
_GEMMA = {
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 200,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_MINISTRAL = {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}}
GLM = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "kv_lora_rank": 20,
    "q_lora_rank": 28,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.1, 3.0, 7.0],
}
_MROPE = {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
CASES = {
    "gpt-oss": Case("gpt_oss", _GPT_OSS),
    "gemma3": Case("gemma3_text", _GEMMA | {"final_logit_softcapping": 5.0, "attention_bias": True}),
    "gemma3-vision": Case("gemma3_text", _GEMMA, "gemma3"),
    "ministral3": Case("ministral3", _MINISTRAL | {"sliding_window": 20}),
    "ministral3-vision": Case("ministral3", _MINISTRAL | {"tie_word_embeddings": True}, "mistral3"),
    "mistral-vision": Case("mistral", {"sliding_window": None}, "mistral3"),
    "glm-flash": Case("glm4_moe_lite", GLM | {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    "phi3": Case("phi3", {"head_dim": 12, "num_key_value_heads": 4, "sliding_window": 20}),
    "phi4-mini": Case(
        "phi3",
        {
            "head_dim": 12,
            "sliding_window": 512,
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 32,
            "rope_parameters": _LONGROPE,
        },
    ),
    "granite": Case(
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
            "logits_scaling": 0.7,
            "attention_bias": True,
            "mlp_bias": True,
            "rms_norm_eps": 0.05,
        },
    ),
    "qwen3-vl": Case("qwen3_vl_text", {"rope_parameters": _MROPE, "attention_bias": True}, "qwen3_vl"),
    "qwen3-vl-moe": Case(
        "qwen3_vl_moe_text",
        {
            "rope_parameters": _MROPE,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "mlp_only_layers": [1],
        },
        "qwen3_vl_moe",
    ),
}


def write_case(folder, name, **overrides):
    """Write a checkpoint with the names and layouts that transformers uses in memory."""
    case = CASES[name]
    options = json.loads(json.dumps(SIZES | case.options | overrides))  # transformers changes what it is given
    config = AutoConfig.for_model(case.model_type, **options)
    if case.wrapper:
        tied = options.get("tie_word_embeddings", case.wrapper == "gemma3")
        vision = dict(_TOWERS[case.wrapper])
        config = AutoConfig.for_model(case.wrapper, text_config=config, vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    randomise(_auto_model(case.wrapper).from_config(config)).save_pretrained(folder, save_original_format=False)
    return write_tokenizer(folder, SIZES["vocab_size"])


def publish(folder, name):
    """Rewrite a checkpoint with the tensor names and the config keys of its family's published files."""
    case = CASES[name]

    def rename(tensors):
        for key in list(tensors):
            new = key.replace("model.language_model.", "language_model.model.")
            new = re.sub(r"^model\.", "", new.replace("lm_head.", "language_model.lm_head."))
            tensors[new] = tensors.pop(key)

    def transpose(tensors):
        tensors.update({key: tensor.mT.contiguous() for key, tensor in tensors.items() if ".experts." in key})

    if case.wrapper in ("gemma3", "mistral3"):
        edit_tensors(folder, rename)
    if case.wrapper == "qwen3_vl_moe":
        edit_tensors(folder, transpose)
    whole = json.loads((folder / "config.json").read_text())
    text = whole.get("text_config", whole)
    if case.model_type != "ministral3":  # it came after the new spelling
        rope = text.pop("rope_parameters")
        if case.model_type == "gemma3_text":
            del text["layer_types"]
            text |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
            rope = rope["full_attention"]
        text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    if case.wrapper == "mistral3":
        del whole["tie_word_embeddings"]
    if case.model_type == "mistral":  # so only the tensors say that its LM head is its own
        del text["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


@torch.no_grad()
def their_logits(folder, tokens=TOKENS):
    wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    model = _auto_model(wrapped).from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens]), cache=half_cache()).logits[0].numpy()


def _auto_model(wrapped):
    return AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
