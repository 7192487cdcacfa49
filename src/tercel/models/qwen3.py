"""Qwen3: Qwen2 with a norm on each head's query and key in place of the biases."""

from dataclasses import replace

from tercel.models.common import read_attention
from tercel.models.config import ModelConfig
from tercel.models.family import EagleLayerStyle, Family
from tercel.models.qwen2 import read_dense_model
from tercel.models.settings import Settings

_HEAD_DIM = 128  # unless the config says otherwise
_EAGLE_STYLE = EagleLayerStyle(_HEAD_DIM, head_norms=True, reads_mlp_bias=False)


def parse(config: Settings) -> ModelConfig:
    attention = read_attention(config, bias=bool(config.get("attention_bias")), default_head_dim=_HEAD_DIM)
    return read_dense_model(config, replace(attention, head_norms=True))


FAMILY = Family({"Qwen3ForCausalLM": "qwen3"}, parse, eagle_style=_EAGLE_STYLE)
