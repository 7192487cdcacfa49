"""Llama, and the many models that take its architecture, such as SmolLM2."""

from tercel.models.common import layer_indices, read_attention, read_layer, read_mlp, read_model
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    attention = read_attention(config, bias=bool(config.get("attention_bias")))
    mlp = read_mlp(config, bias=bool(config.get("mlp_bias")))
    return read_model(config, [read_layer(config, attention, mlp) for _ in layer_indices(config)])


FAMILY = Family({"LlamaForCausalLM": "llama"}, parse)
