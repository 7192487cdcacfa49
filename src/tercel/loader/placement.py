"""Where an engine's models live. This one keeps them whole; `RankPlacement` spreads them over several ranks."""

from collections.abc import Sequence

from tercel.backends.base import Backend
from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.config import EngineConfig
from tercel.layers.dispatch import Dispatcher, LocalDispatcher
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.memory import available_memory, size_pool
from tercel.loader.weights import CheckpointWeights
from tercel.models.building import build_model
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig


class Placement:
    kv_shards = 1  # ranks that share the target's KV heads
    target_experts: Dispatcher = LocalDispatcher()
    draft_experts: Dispatcher = LocalDispatcher()

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def cut(self, checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
        """The target without the parts of its dense layers that other ranks will hold."""
        return checkpoint

    def size_pool(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """The pool that fits beside the weights, which have not been loaded yet."""
        return size_pool(config, groups, available_memory(), weight_bytes)

    def build_target(self, weights: CheckpointWeights, config: ModelConfig) -> CausalLM:
        return build_model(weights, config)

    def digest(self, weights: CheckpointWeights) -> str:
        """Of the whole target."""
        return weights.finish()
