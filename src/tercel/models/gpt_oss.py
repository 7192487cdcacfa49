"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from tercel.layers.decoder import DecoderLayerConfig
from tercel.layers.experts import Clamp, ExpertsConfig
from tercel.models.common import (
    layer_indices,
    read_attention,
    read_experts,
    read_layer,
    read_mlp,
    read_model,
    read_windows,
    with_default_rope,
)
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, number
from tercel.models.tensors import Tensors, respell, split_fused, unstack_transposed

_DEFAULTS = {
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rope_theta": 150000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# The outputs of an expert's first matrix alternate between its gate and its up projection.
_GATE_UP = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}


def parse(config: Settings) -> ModelConfig:
    config = with_default_rope(_DEFAULTS | config, _ROPE)
    attention = replace(read_attention(config, bias=bool(config["attention_bias"])), sinks=True)
    clamp = Clamp(number(config, "swiglu_limit", 7.0), number(config, "swiglu_alpha", 1.702))
    experts = replace(read_experts(config, read_mlp(config)), clamp=clamp, bias=True)
    windows = read_windows(config, sliding=layer_indices(config)[::2])
    return read_model(config, [read_layer(config, replace(attention, window=window), experts) for window in windows])


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Give each expert matrices of its own. The biases stay stacked, with those of the gate first in each row."""
    tensors = respell(tensors, {".mlp.router.": ".mlp.gate.", ".self_attn.sinks": ".self_attn.sinks.weight"})
    for name, tensor in tensors.items():
        if name.endswith(".gate_up_proj_bias") and len(tensor.shape) == 2:
            outputs = range(tensor.shape[1])
            tensors[name] = tensor.columns([column for part in _GATE_UP.values() for column in outputs[part]])
    layer = config.layers[0]
    assert isinstance(layer, DecoderLayerConfig)
    assert isinstance(layer.mlp, ExpertsConfig)
    # Experts in MXFP4 come unstacked already.
    rows = range(2 * layer.mlp.expert.size)
    tensors = split_fused(tensors, "gate_up_proj", {part: rows[every] for part, every in _GATE_UP.items()})
    tensors = unstack_transposed(tensors, "gate_up_proj", _GATE_UP)
    return unstack_transposed(tensors, "down_proj", {"down_proj": slice(None)})


FAMILY = Family({"GptOssForCausalLM": "gpt_oss"}, parse, map_tensors)
