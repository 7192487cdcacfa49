"""What a model's config.json and generation_config.json say."""

from tercel.models.config.families import ARCHITECTURES
from tercel.models.config.reading import parse_config, read_config, read_generation_defaults
from tercel.models.config.shape import ExpertConfig, ModelConfig

__all__ = ["ARCHITECTURES", "ExpertConfig", "ModelConfig", "parse_config", "read_config", "read_generation_defaults"]
