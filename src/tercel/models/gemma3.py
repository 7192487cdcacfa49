"""Gemma 3: a text model, or the text part of a multimodal one. Its layer is Gemma 4's, without the additions."""

import math
from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.mlp import MLPConfig
from tercel.models.common import (
    FULL,
    SLIDING,
    layer_indices,
    read_attention,
    read_logit_cap,
    read_model,
    read_text_config,
    read_windows,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.gemma4 import GemmaLayerConfig
from tercel.models.settings import Settings, number, only, size
from tercel.models.tensors import Tensors, with_real_norms

# The published multimodal configs leave out every key that has its default value.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


def parse(whole: Settings) -> ModelConfig:
    config = read_text_config(whole, _DEFAULTS)
    only(config, "hidden_activation", "gelu_pytorch_tanh")
    only(config, "attn_logit_softcapping", None)
    only(config, "use_bidirectional_attention", False, None)
    config["sliding_window"] = size(config, "sliding_window")  # null would give sliding layers the wrong RoPE
    pattern = size(config, "sliding_window_pattern", 6)
    windows = read_windows(config, sliding=[index for index in layer_indices(config) if (index + 1) % pattern])
    model = read_model(config | _rope(config, FULL), [_layer(config, window) for window in windows])
    return replace(model, embedding_scale=math.sqrt(model.hidden_size), logit_cap=read_logit_cap(config))


def _layer(config: Settings, window: int | None) -> GemmaLayerConfig:
    layer_type = SLIDING if window else FULL
    attention = replace(
        read_attention(config | _rope(config, layer_type), bias=bool(config.get("attention_bias"))),
        window=window,
        head_norms=True,
        score_scale=number(config, "query_pre_attn_scalar", 256) ** -0.5,
    )
    mlp = MLPConfig(attention.hidden_size, size(config, "intermediate_size"), gelu=True)
    return GemmaLayerConfig(layer_type, attention, mlp, experts=None, side_input_size=0, scalar=False)


def _rope(config: Settings, layer_type: str) -> Settings:
    """The rotary keys of one type of layer. The old `rope_theta` and `rope_scaling` are for full layers only."""
    by_type = config.get("rope_parameters") or {}
    if not by_type.keys() <= {SLIDING, FULL}:
        raise LoadError(f"rope_parameters must have its settings under {SLIDING} and {FULL}")
    rope = {"rope_parameters": by_type.get(layer_type)}
    return rope if layer_type == FULL else rope | {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    return with_real_norms(tensors, "norm.weight")


FAMILY = Family({"Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3"}, parse, map_tensors)
