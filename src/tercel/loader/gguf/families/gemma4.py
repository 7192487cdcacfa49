"""Gemma 4 and its assistant. The converter drops an assistant's token clusters, so it scores the whole vocabulary."""

from tercel.loader.gguf.families.gemma3 import NORMS, logit_cap, sliding_rope
from tercel.loader.gguf.file import MAX_TOKENS, MAX_WIDTH, GgufFile
from tercel.loader.gguf.settings import ROPE_FACTORS, layer_types, model_settings
from tercel.loader.gguf.tensors import renamed
from tercel.loader.gguf.translation import Translation
from tercel.models.common import FULL, SLIDING
from tercel.models.settings import Settings

_NAMES = NORMS | {
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_STILL = 1e20  # a pair whose factor is above this does not rotate


def _settings(file: GgufFile) -> Settings:
    settings = model_settings(file, "Gemma4ForCausalLM")
    layers = file.size("block_count")
    types = layer_types(file, layers, period=6)
    kv_heads = file.for_each_layer("attention.head_count_kv", layers)
    head_dims = {FULL: file.size("attention.key_length"), SLIDING: file.size("attention.key_length_swa")}
    file.only("rope.dimension_count", head_dims[FULL])
    file.only("rope.dimension_count_swa", head_dims[SLIDING])
    widths = file.for_each_layer("feed_forward_length", layers, most=MAX_WIDTH)
    keys = [name for name in file.tensors if name.endswith(".attn_k.weight")]
    settings |= {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "layer_types": types,
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(types)
        },
        "attention_k_eq_v": any(name.replace("attn_k", "attn_v") not in file.tensors for name in keys),
        "sliding_window": file.size("attention.sliding_window", most=MAX_TOKENS),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers"),
        "rope_parameters": {FULL: _full_rope(file, head_dims[FULL]), SLIDING: sliding_rope(file)},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "final_logit_softcapping": logit_cap(file),
    }
    if not file.has("ffn_gate_inp.weight"):
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": file.size("expert_count"),
        "top_k_experts": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length", most=MAX_WIDTH),
    }


def _full_rope(file: GgufFile, head_dim: int) -> Settings:
    file.only("rope.scaling.type", "none")
    factors = file.factors(ROPE_FACTORS)
    turning = factors.count(1)
    if not turning or 2 * len(factors) != head_dim or not all(factor > _STILL for factor in factors[turning:]):
        raise file.error(f"the tensor {ROPE_FACTORS} does not describe Gemma 4's RoPE")
    share = turning / len(factors)
    return {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": file.number("rope.freq_base")}


def _assistant(file: GgufFile) -> Settings:
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": file.size("embedding_length_out", most=MAX_WIDTH),
        "text_config": _settings(file),
    }


TRANSLATIONS = {
    name: Translation(settings, lambda infos, _: renamed(infos, _NAMES))
    for name, settings in (("gemma4", _settings), ("gemma4-assistant", _assistant))
}
