"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections. Some have LongRoPE, a window, or partly rotated heads."""

from dataclasses import replace

from tercel.layers.attention import AttentionConfig
from tercel.layers.decoder import DecoderLayerConfig
from tercel.layers.mlp import MLPConfig
from tercel.layers.rotary import rope_settings
from tercel.models.common import (
    layer_indices,
    read_attention,
    read_context_length,
    read_layer,
    read_mlp,
    read_model,
    read_window,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors, split_fused

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
_OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def parse(config: Settings) -> ModelConfig:
    config = _DEFAULTS | config
    rope = rope_settings(config)
    if rope["rope_type"] in _OLD_NAMES_OF_LONGROPE:
        config["rope_scaling"] = rope | {"rope_type": "longrope"}
    window = read_window(config)
    if window and window >= read_context_length(config):  # several configs say "no window" this way
        window = None
    attention = replace(read_attention(config, partial_rotary=True), window=window)
    return read_model(config, [read_layer(config, attention, read_mlp(config)) for _ in layer_indices(config)])


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    layer = config.layers[0]
    assert isinstance(layer, DecoderLayerConfig)
    assert isinstance(layer.mixer, AttentionConfig)
    assert isinstance(layer.mlp, MLPConfig)
    tensors = split_fused(tensors, "qkv_proj", _in_turn(layer.mixer.projections))
    return split_fused(tensors, "gate_up_proj", _in_turn({"gate_proj": layer.mlp.size, "up_proj": layer.mlp.size}))


def _in_turn(outputs: dict[str, int]) -> dict[str, range]:
    """The rows of projections that are stacked in this order."""
    rows = {}
    first = 0
    for name, count in outputs.items():
        rows[name] = range(first, first + count)
        first += count
    return rows


FAMILY = Family({"Phi3ForCausalLM": "phi3"}, parse, map_tensors)
