"""Which class runs a config."""

from tercel.backends.base import Ints
from tercel.layers.weights import Weights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.gemma.model import GemmaLM


def build_model(weights: Weights, config: ModelConfig, token_ids: Ints | None = None) -> CausalLM:
    return (GemmaLM if config.gemma else CausalLM)(weights, config, token_ids)
