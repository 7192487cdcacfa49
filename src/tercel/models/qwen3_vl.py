"""The text model of Qwen3-VL, which is a Qwen3. Without images, its three-part RoPE equals the usual one."""

from tercel.models import qwen3
from tercel.models.common import read_text_config
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, only

_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}


def parse(whole: Settings) -> ModelConfig:
    return qwen3.parse(text_settings(whole))


def text_settings(whole: Settings) -> Settings:
    config = read_text_config(whole, _DEFAULTS)
    only(config, "use_sliding_window", False, None)
    return config


FAMILY = Family({"Qwen3VLForConditionalGeneration": "qwen3_vl"}, parse, eagle_style=qwen3.FAMILY.eagle_style)
