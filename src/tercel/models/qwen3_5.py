"""Qwen3.5, 3.6 and 3.8: gated delta nets in three layers of four, gated attention in the others, and an MTP layer."""

from dataclasses import replace

from tercel.backends.recurrent import StateSpec
from tercel.core.errors import LoadError
from tercel.layers.attention import AttentionConfig
from tercel.layers.base import FeedForwardConfig, MixerConfig
from tercel.layers.delta_net import DeltaNetConfig
from tercel.models.common import (
    FULL,
    layer_indices,
    read_attention,
    read_layer,
    read_mlp,
    read_model,
    read_norm_eps,
    read_text_config,
)
from tercel.models.config import ModelConfig, NextnNames
from tercel.models.family import Family
from tercel.models.settings import Settings, only, size
from tercel.models.tensors import Tensors, split_fused, with_real_norms

_LINEAR = "linear_attention"
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# The most that the kernels take, far above any published model's.
_LIMITS = {
    "linear_num_value_heads": 1024,
    "linear_key_head_dim": 2048,
    "linear_value_head_dim": 2048,
    "linear_conv_kernel_dim": 64,
}
_MTP_NAMES = NextnNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", projection="fc", final_norm="norm")
# Every norm is stored as its offset from 1, except the one inside a delta net.
_OFFSET_NORMS = (
    "layernorm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
    "model.norm.weight",
    "mtp.norm.weight",
    "mtp.pre_fc_norm_embedding.weight",
    "mtp.pre_fc_norm_hidden.weight",
)


def parse(whole: Settings) -> ModelConfig:
    config = read_settings(whole, {})
    return read_hybrid(config, read_mlp(config))


def read_settings(whole: Settings, defaults: Settings) -> Settings:
    """Read the text model's settings. Checkpoints declare a tied LM head at either level."""
    config = read_text_config(whole, _DEFAULTS | defaults)
    levels = (whole, whole.get("text_config") or {})
    return config | {"tie_word_embeddings": any(level.get("tie_word_embeddings") for level in levels)}


def read_hybrid(config: Settings, mlp: FeedForwardConfig) -> ModelConfig:
    """Read a model that has this MLP in every layer, its MTP layer included."""
    only(config, "mtp_use_dedicated_embeddings", False)
    attention = _attention(config)
    mixers: dict[str, MixerConfig] = {_LINEAR: _delta_net(config), FULL: attention}
    model = read_model(config, [read_layer(config, mixers[kind], mlp) for kind in _layer_types(config)])
    return replace(model, nextn_layer=read_layer(config, attention, mlp), nextn_names=_MTP_NAMES)


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    assert config.nextn_layer
    attention = config.nextn_layer.mixer
    assert isinstance(attention, AttentionConfig)
    return split_gates(with_real_norms(tensors, *_OFFSET_NORMS), attention.heads, attention.head_dim)


def split_gates(tensors: Tensors, heads: int, dim: int) -> Tensors:
    """Take the gates out of `q_proj`, where each head's gate follows its query."""
    queries = [2 * dim * head + index for head in range(heads) for index in range(dim)]
    parts = {"q_proj": queries, "gate_proj": [row + dim for row in queries]}
    return split_fused(tensors, "q_proj", parts)


def _layer_types(config: Settings) -> list[str]:
    layers = layer_indices(config)
    types = config.get("layer_types")
    if types is None:
        interval = size(config, "full_attention_interval", 4)
        return [_LINEAR if (index + 1) % interval else FULL for index in layers]
    if not isinstance(types, list) or len(types) != len(layers) or any(kind not in (_LINEAR, FULL) for kind in types):
        raise LoadError(f"layer_types must have {_LINEAR} or {FULL} for each of the {len(layers)} layers")
    return types


def _attention(config: Settings) -> AttentionConfig:
    """Read the gated attention. `mrope_section` is ignored, since text has one position on all axes of M-RoPE."""
    only(config, "attn_output_gate", True)
    attention = read_attention(config, bias=bool(config.get("attention_bias")), partial_rotary=True)
    return replace(attention, head_norms=True, output_gate=True)


def _delta_net(config: Settings) -> DeltaNetConfig:
    only(config, "output_gate_type", "swish", "silu", None)
    only(config, "mamba_ssm_dtype", "float32", "bfloat16", "float16", None)  # states stay float32, which is no worse
    for key, limit in _LIMITS.items():
        if size(config, key) > limit:
            raise LoadError(f"{key} {config[key]} is not supported; the limit is {limit}")
    state = StateSpec(
        key_heads=size(config, "linear_num_key_heads"),
        value_heads=size(config, "linear_num_value_heads"),
        key_dim=size(config, "linear_key_head_dim"),
        value_dim=size(config, "linear_value_head_dim"),
        taps=size(config, "linear_conv_kernel_dim"),
    )
    if state.value_heads % state.key_heads:
        raise LoadError("linear_num_key_heads must divide linear_num_value_heads")
    return DeltaNetConfig(size(config, "hidden_size"), state, read_norm_eps(config))


FAMILY = Family(
    {"Qwen3_5ForConditionalGeneration": "qwen3_5", "Qwen3_5ForCausalLM": "qwen3_5_text"}, parse, map_tensors
)
