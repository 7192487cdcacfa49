"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from dataclasses import replace

from tercel.models.common import read_attention, read_layer, read_mlp, read_model, read_sparse_mlps, read_window
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    attention = replace(
        read_attention(config, bias=bool(config.get("attention_bias"))),
        head_norms=True,
        window=read_window({"sliding_window": 4096} | config) if config.get("use_sliding_window") else None,
    )
    mlps = read_sparse_mlps(config, read_mlp(config))
    return read_model(config, [read_layer(config, attention, mlp) for mlp in mlps])


FAMILY = Family({"Qwen3MoeForCausalLM": "qwen3_moe"}, parse)
