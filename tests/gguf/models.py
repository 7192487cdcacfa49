"""Tiny checkpoints of every family, with only such settings as a GGUF file keeps, and their conversions."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models.cases import GLM, publish, write_case
from tests.mtp.checkpoints import GEMMA_EXPERTS, YARN, write_pair
from tests.support import llama_cpp
from tests.support.hybrid import write_hybrid
from tests.support.tiny import edit_config, write_model

VOCABULARY = 96
_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, **YARN, "mscale": 0.8}
# A file has one period of sliding layers, and no scale for the scores.
_GEMMA3 = {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16}


def _model(family, **options):
    return lambda folder: write_model(folder, family, **json.loads(json.dumps(options)))


def _case(name, **options):
    return lambda folder: publish(write_case(folder, name, **options), name)


def _pair(family, **options):
    return lambda folder: write_pair(folder, family, **options).folder


def _hybrid(**options):
    return lambda folder: write_hybrid(folder, **options).folder


def _gemma3(name):
    return lambda folder: write_case(folder, name, **_GEMMA3)


def _glm_flash(folder):
    """A DeepSeek-V3 and its NEXTN layer under this family's name, whose files keep that layer."""
    folder = write_pair(folder, "deepseek_v3", **GLM, rope_parameters={"rope_theta": 900.0}).folder
    names = {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"}
    edit_config(folder, num_nextn_predict_layers=1, **names)
    return folder


WRITERS = {
    "llama": _model("llama", attention_bias=True, mlp_bias=True, rope_parameters=_LLAMA3, rms_norm_eps=0.03),
    "llama-linear": _model("llama", tie_word_embeddings=True, rope_parameters={"rope_type": "linear", "factor": 3.0}),
    "mistral": _model("mistral", sliding_window=None),
    "mixtral": _model("mixtral"),
    "smollm3": _model("smollm3", no_rope_layers=[1, 0, 1], rope_parameters=_YARN | {"beta_fast": 4, "beta_slow": 0.5}),
    "qwen2": _model("qwen2", rope_parameters=_YARN | {"attention_factor": 1.7}),
    "qwen3": _model("qwen3", rope_parameters=_YARN),
    "qwen3-moe": _model("qwen3_moe", norm_topk_prob=True),
    "qwen3-vl": _case("qwen3-vl"),
    "qwen3-vl-moe": _case("qwen3-vl-moe", mlp_only_layers=[]),
    "ministral3": _case("ministral3", sliding_window=None),
    "ministral3-vision": _case("ministral3-vision"),
    "mistral-vision": _case("mistral-vision"),
    "granite": _case("granite", head_dim=12),
    "granite-moe": _model("granitemoe", head_dim=12),
    "phi3": _case("phi3"),
    "phi4-mini": _case("phi4-mini"),
    "gpt-oss": _case("gpt-oss", swiglu_limit=7.0, swiglu_alpha=1.702),
    "gemma3": _gemma3("gemma3"),
    "gemma3-vision": _gemma3("gemma3-vision"),
    "deepseek": _pair("deepseek_v3", rope_parameters=_DEEPSEEK_YARN),
    "deepseek-plain": _pair(
        "deepseek_v3", q_lora_rank=None, norm_topk_prob=False, n_shared_experts=2, rope_parameters={"rope_theta": 500.0}
    ),
    "glm-flash": _glm_flash,
    "glm": _pair("glm4_moe", n_group=2, routed_scaling_factor=2.5, num_nextn_predict_layers=1),
    "gemma4": _pair("gemma4_text"),
    "gemma4-experts": _pair("gemma4_text", **GEMMA_EXPERTS),
    "hybrid": _hybrid(),
    "hybrid-vision": _hybrid(wrapped=True, tie_word_embeddings=True, linear_num_value_heads=6),
    "hybrid-moe": _hybrid(moe=True, wrapped=True, linear_num_value_heads=2),
}


def write_vocabulary(folder, size=VOCABULARY):
    """Write a byte-level tokenizer, as llama.cpp needs: letters, one merge, and an end token."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet())[: size - 2], "ab", "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(words[-1:])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def convert(folder, gguf, *flags, kind="f32", **options):
    return llama_cpp.convert(folder, gguf, kind, *flags, tiny=True, **options)
