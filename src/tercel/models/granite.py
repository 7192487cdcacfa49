"""Granite: Llama with the four constant multipliers of Granite MoE."""

from tercel.models.common import read_mlp
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.granite_moe import read_multiplied_model
from tercel.models.settings import Settings


def parse(config: Settings) -> ModelConfig:
    return read_multiplied_model(config, read_mlp(config, bias=bool(config.get("mlp_bias"))))


FAMILY = Family({"GraniteForCausalLM": "granite"}, parse)
