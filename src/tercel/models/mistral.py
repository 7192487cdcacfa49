"""Mistral: Llama without biases, and with a sliding window."""

from dataclasses import replace

from tercel.models.common import layer_indices, read_attention, read_layer, read_mlp, read_model, read_windows
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    config = {"sliding_window": 4096, "max_position_embeddings": 131072} | config
    attention = read_attention(config)
    mlp = read_mlp(config)
    windows = read_windows(config, sliding=layer_indices(config))
    return read_model(config, [read_layer(config, replace(attention, window=window), mlp) for window in windows])


FAMILY = Family({"MistralForCausalLM": "mistral"}, parse)
