"""Where an engine's models live."""

from collections.abc import Sequence

from tercel.backends.base import Backend
from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.config import EngineConfig
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.layers.sharding import WHOLE, Sharding
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.memory import available_memory, size_pool
from tercel.loader.weights import CheckpointWeights
from tercel.models.config import ModelConfig


class Placement:
    """Keeps the models whole, in this process. `RankPlacement` spreads them over several ranks."""

    sharding: Sharding = WHOLE  # of the target's dense layers
    target_experts: Dispatcher = LOCAL
    draft_experts: Dispatcher = LOCAL

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def cut(self, checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
        """Leave out the parts of the target's dense layers that other ranks will hold."""
        return checkpoint

    def size_pool(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """The pool that fits beside the weights, which have not been loaded yet."""
        return size_pool(config, groups, available_memory(), weight_bytes)

    def digest(self, weights: CheckpointWeights) -> str:
        """Finish loading, and return a digest of the whole target's weights."""
        return weights.finish()
