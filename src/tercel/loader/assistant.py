"""Loads an assistant: a draft that attends to its target's KV."""

from tercel.backends.base import Ints
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import naming
from tercel.loader.quantised.methods import read_method
from tercel.loader.source import config_file, read_settings
from tercel.loader.weights import CheckpointWeights
from tercel.models.base import FrozenHead
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.family import AssistantConfig
from tercel.models.registry import find_assistant


def is_assistant(checkpoint: Checkpoint) -> bool:
    return find_assistant(checkpoint.tensors) is not None


def read_assistant_config(checkpoint: Checkpoint, target: ModelConfig) -> AssistantConfig:
    """Read an assistant's config, and check it against its target."""
    family = find_assistant(checkpoint.tensors)
    assert family
    path = config_file(checkpoint.path)
    settings = read_settings(checkpoint.path)
    read_method(settings, path)  # refuses the quantised formats that cannot be read
    with naming(path):
        config = family.parse(settings)
    config.check_target(target, checkpoint.path)
    return config


def load_assistant(
    weights: CheckpointWeights, config: AssistantConfig, target: CausalLM, token_ids: Ints | None
) -> FrozenHead:
    assistant = config.build(weights, target, token_ids)
    weights.finish("lm_head.weight", "embed_tokens.weight")
    return assistant
