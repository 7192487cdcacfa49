"""Where an engine's models live. This one keeps them whole; `ranks.placement` spreads them over several ranks."""

from tercel.backends.base import Backend
from tercel.core.config import EngineConfig
from tercel.loader.memory import available_memory, pool_pages
from tercel.models.building import build_model
from tercel.models.causal_lm import CausalLM
from tercel.models.checkpoint import Checkpoint
from tercel.models.config import ModelConfig
from tercel.models.experts import Dispatcher, LocalDispatcher
from tercel.models.weights import CheckpointWeights


class Placement:
    kv_shards = 1  # ranks that share the target's KV heads
    target_experts: Dispatcher = LocalDispatcher()
    draft_experts: Dispatcher = LocalDispatcher()

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def cut(self, checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
        """The target without the parts of its dense layers that other ranks will hold."""
        return checkpoint

    def pool_pages(self, config: EngineConfig, context_length: int, weight_bytes: int, kv_bytes_per_token: int) -> int:
        """Called before the weights are loaded."""
        return pool_pages(config, context_length, available_memory(), weight_bytes, kv_bytes_per_token)

    def build_target(self, weights: CheckpointWeights, config: ModelConfig, pages: int, page_size: int) -> CausalLM:
        model = build_model(weights, config)
        model.allocate_kv(pages, page_size)
        return model

    def digest(self, weights: CheckpointWeights) -> str:
        """Of the whole target."""
        return weights.finish()
