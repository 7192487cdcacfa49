"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.base import FeedForwardConfig
from tercel.layers.mlp import MLPConfig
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
from tercel.models.settings import Settings, size


def parse(config: Settings) -> ModelConfig:
    attention = replace(
        read_attention(config, bias=bool(config.get("attention_bias"))),
        head_norms=True,
        window=read_window({"sliding_window": 4096} | config) if config.get("use_sliding_window") else None,
    )
    return read_model(config, [read_layer(config, attention, mlp) for mlp in read_mlps(config, read_mlp(config))])


def read_mlps(config: Settings, dense: MLPConfig) -> list[FeedForwardConfig]:
    """Read each layer's MLP: a mixture of experts, or else `dense`."""
    layers = layer_indices(config)
    step = size(config, "decoder_sparse_step", 1)
    always_dense = config.get("mlp_only_layers") or []
    if not (isinstance(always_dense, list) and all(type(index) is int for index in always_dense)):
        raise LoadError(f"mlp_only_layers must be a list of integers, not {always_dense!r}")
    sparse = set(layers[step - 1 :: step]) - set(always_dense)
    if not sparse:
        return [dense for _ in layers]
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"))
    experts = replace(experts, renormalise=bool(config.get("norm_topk_prob")))
    return [experts if index in sparse else dense for index in layers]


FAMILY = Family({"Qwen3MoeForCausalLM": "qwen3_moe"}, parse)
