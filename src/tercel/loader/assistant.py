"""Loads an assistant: a draft that attends to its target's KV."""

from pathlib import Path

from tercel.backends.base import Ints
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import naming
from tercel.loader.fp8 import block_size
from tercel.loader.hub import read_json
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.gemma4_assistant import Assistant, AssistantConfig, check_target, parse_assistant


def is_assistant(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.tensors.keys() & {"pre_projection.weight", "post_projection.weight"})


def read_assistant_config(folder: Path, target: ModelConfig) -> AssistantConfig:
    """Read an assistant's config, and check it against its target."""
    path = folder / "config.json"
    settings = read_json(path)
    block_size(settings, path)  # refuses the quantised formats that cannot be read
    with naming(path):
        config = parse_assistant(settings)
    check_target(config, target, folder)
    return config


def load_assistant(
    weights: CheckpointWeights, config: AssistantConfig, target: CausalLM, token_ids: Ints | None
) -> Assistant:
    assistant = Assistant(weights, config, target, token_ids)
    weights.finish("lm_head.weight", "embed_tokens.weight")
    return assistant
