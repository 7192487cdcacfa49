"""Ministral 3: Mistral with YaRN, and with queries that grow once the text passes the original context length."""

from dataclasses import replace

from tercel.layers.rotary import rope_settings
from tercel.models.common import (
    layer_indices,
    read_attention,
    read_layer,
    read_mlp,
    read_model,
    read_window,
    with_default_rope,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, number, only, size

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144}
_BETA = "llama_4_scaling_beta"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


def parse(config: Settings) -> ModelConfig:
    config = with_default_rope(_DEFAULTS | config, _ROPE)
    window = read_window(config)
    if window:
        only(config, "layer_types", None)  # the window is for every layer
    rope = rope_settings(config)
    scaling = (number(rope, _BETA, 1.0), size(rope, "original_max_position_embeddings")) if rope.get(_BETA) else None
    attention = replace(read_attention(config), window=window, query_scaling=scaling)
    return read_model(config, [read_layer(config, attention, read_mlp(config)) for _ in layer_indices(config)])


FAMILY = Family({"Ministral3ForCausalLM": "ministral3"}, parse)
