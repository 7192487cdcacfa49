"""The metadata that most families share, under the keys of a config.json."""

import math

from tercel.layers.rotary import yarn_magnitude
from tercel.loader.gguf.file import MAX_TOKENS, MAX_WIDTH, GgufFile
from tercel.models.common import FULL, SLIDING
from tercel.models.registry import ARCHITECTURES
from tercel.models.settings import Settings

ROPE_FACTORS = "rope_freqs.weight"


def model_settings(file: GgufFile, architecture: str) -> Settings:
    """Read what every model has. `architecture` is as in transformers."""
    draft_layers = file.count("nextn_predict_layers")
    return {
        "architectures": [architecture],
        "model_type": next(entry.model_type for entry in ARCHITECTURES if entry.name == architecture),
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "hidden_size": file.size("embedding_length", most=MAX_WIDTH),
        "num_hidden_layers": file.size("block_count") - draft_layers,
        "num_nextn_predict_layers": draft_layers,
        "num_attention_heads": file.size("attention.head_count"),
        "max_position_embeddings": file.size("context_length", most=MAX_TOKENS),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(file.has(f"attn_{part}.bias") for part in ("q", "qkv", "output")),
    }


def usual_settings(file: GgufFile, architecture: str, rope: Settings | None = None) -> Settings:
    """Read a model whose layers all have the same attention. A family with its own RoPE settings passes `rope`."""
    settings = model_settings(file, architecture)
    heads = settings["num_attention_heads"]
    head_dim = file.size("attention.key_length", settings["hidden_size"] // heads)
    file.only("attention.value_length", head_dim)
    return settings | {
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": file.count("feed_forward_length", MAX_WIDTH),
        "mlp_bias": file.has("ffn_down.bias"),
        "partial_rotary_factor": file.size("rope.dimension_count", head_dim) / head_dim,
        "rope_parameters": rope or rope_settings(file),
    }


def expert_settings(file: GgufFile, total_key: str) -> Settings:
    return {total_key: file.size("expert_count"), "num_experts_per_tok": file.size("expert_used_count")}


def trained_context(file: GgufFile) -> int:
    """The context length that the model had before RoPE scaling."""
    return file.size("rope.scaling.original_context_length", file.get("context_length"), most=MAX_TOKENS)


def rope_settings(file: GgufFile) -> Settings:
    file.only("rope.scaling.type", "none", "linear", "yarn")
    file.only("rope.scaling.attn_factor", 1)
    file.only("rope.scaling.yarn_ext_factor", 1)
    kind = file.get("rope.scaling.type", "linear")
    factor = 1 if kind == "none" else file.number("rope.scaling.factor", file.number("rope.scale_linear", 1))
    rope: Settings = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 1e4)}
    if ROPE_FACTORS in file.tensors:
        if factor != 1:
            raise file.error(f"{ROPE_FACTORS} together with {kind} scaling is not supported")
        # Llama 3's scaling comes as a factor for each pair, which is what LongRoPE takes.
        factors = file.factors(ROPE_FACTORS)
        return rope | {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1}
    if kind == "yarn":
        return rope | {"rope_type": kind, "factor": factor} | _yarn(file, factor)
    return rope if factor == 1 else rope | {"rope_type": kind, "factor": factor}


def layer_types(file: GgufFile, layers: int, period: int) -> list[str]:
    """Read which layers have a sliding window. By default all do but the last of every `period` layers."""
    key = "attention.sliding_window_pattern"
    if isinstance(file.get(key), list):
        slides = file.for_each_layer(key, layers, least=0, most=1)
    else:
        period = file.size(key, period)
        slides = [(index + 1) % period for index in range(layers)]
    return [SLIDING if entry else FULL for entry in slides]


def _yarn(file: GgufFile, factor: float) -> Settings:
    rope: Settings = {
        "original_max_position_embeddings": trained_context(file),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
    }
    if (truncate := file.get("rope.scaling.yarn_truncate")) is not None:
        rope["truncate"] = bool(truncate)
    if file.get("rope.scaling.yarn_attn_factor"):
        scale = file.number("rope.scaling.yarn_attn_factor")
        # The converter also stores a config's `attn_factor` under this key, though that is meant to multiply YaRN's
        # scale. DeepSeek-R1-0528-Qwen3 has one that cancels the scale, which llama.cpp and transformers both ignore.
        if not math.isclose(scale * yarn_magnitude(factor, 1.0), 1, rel_tol=1e-4):
            rope["attention_factor"] = scale
    if file.get("rope.scaling.yarn_log_multiplier"):  # a file does not keep `mscale`
        rope |= {"mscale": 1.0, "mscale_all_dim": file.number("rope.scaling.yarn_log_multiplier")}
    return rope
