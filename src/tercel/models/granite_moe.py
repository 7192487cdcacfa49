"""Granite MoE: experts in every layer, and four constant multipliers."""

import math
from dataclasses import replace

from tercel.layers.base import FeedForwardConfig
from tercel.models.common import (
    layer_indices,
    read_attention,
    read_experts,
    read_layer,
    read_mlp,
    read_model,
    read_norm_eps,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, number


def parse(config: Settings) -> ModelConfig:
    return read_multiplied_model(config, read_experts(config, read_mlp(config)))


def read_multiplied_model(config: Settings, mlp: FeedForwardConfig) -> ModelConfig:
    """Read a model with this MLP in every layer, and fold Granite's multipliers into the usual layers."""
    # The residual stream is kept divided by its multiplier, so that layers add to it with no multiplication.
    # Only norms read the stream, and they give the same result once their epsilon is scaled to match.
    residual = number(config, "residual_multiplier", 1.0)
    config = config | {"rms_norm_eps": read_norm_eps(config) / residual**2}

    # The rotation scales both queries and keys, and so it scales the scores by the square.
    attention = read_attention(config, bias=bool(config.get("attention_bias")))
    score_factor = number(config, "attention_multiplier", 1.0) * math.sqrt(attention.head_dim)
    rotary = replace(attention.rotary, scale=attention.rotary.scale * math.sqrt(score_factor))

    layer = read_layer(config, replace(attention, rotary=rotary), mlp)
    return replace(
        read_model(config, [layer for _ in layer_indices(config)]),
        embedding_scale=number(config, "embedding_multiplier", 1.0) / residual,
        tap_scale=residual,
        logit_scale=1 / number(config, "logits_scaling", 1.0),
    )


FAMILY = Family({"GraniteMoeForCausalLM": "granitemoe"}, parse)
