"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. The later layers may have a sliding window."""

from dataclasses import replace

from tercel.layers.attention import AttentionConfig
from tercel.models.common import layer_indices, read_attention, read_layer, read_mlp, read_model, read_windows
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, count


def parse(config: Settings) -> ModelConfig:
    return read_dense_model(config, replace(read_attention(config), qkv_bias=True))


def read_dense_model(config: Settings, attention: AttentionConfig) -> ModelConfig:
    """Read a model whose layers have this attention, each with its own window."""
    mlp = read_mlp(config)
    windows = _windows(config)
    return read_model(config, [read_layer(config, replace(attention, window=window), mlp) for window in windows])


def _windows(config: Settings) -> list[int | None]:
    layers = layer_indices(config)
    config = {"sliding_window": 4096} | config
    if not config.get("use_sliding_window") or config["sliding_window"] is None:
        return [None for _ in layers]
    first_sliding = 0 if config.get("layer_types") else count(config, "max_window_layers", 28)
    return read_windows(config, sliding=layers[first_sliding:])


FAMILY = Family({"Qwen2ForCausalLM": "qwen2"}, parse)
