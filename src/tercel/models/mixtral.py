"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from tercel.models.common import (
    layer_indices,
    read_attention,
    read_experts,
    read_layer,
    read_mlp,
    read_model,
    read_window,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    config = {"rope_theta": 1e6, "rms_norm_eps": 1e-5} | config
    attention = replace(read_attention(config), window=read_window(config))
    experts = read_experts(config, read_mlp(config))
    return read_model(config, [read_layer(config, attention, experts) for _ in layer_indices(config)])


FAMILY = Family({"MixtralForCausalLM": "mixtral"}, parse)
