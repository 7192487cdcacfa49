"""One rank's share of the models, and its collectives."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tercel.backends.base import Backend
from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.distributed.experts import SharedExperts
from tercel.distributed.rendezvous import Rendezvous
from tercel.distributed.tensor import TensorSharding, shard_checkpoint
from tercel.layers.sharding import WHOLE
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.memory import available_memory, size_pool
from tercel.loader.placement import Placement
from tercel.loader.weights import CheckpointWeights
from tercel.models.config import ModelConfig

if TYPE_CHECKING:
    from tercel.backends.cuda.device import Gpu


class RankPlacement(Placement):
    target_experts: SharedExperts
    draft_experts: SharedExperts

    def __init__(self, backend: Backend, rendezvous: Rendezvous, neighbours: int) -> None:
        super().__init__(backend)
        layout = rendezvous.layout
        self._neighbours = neighbours
        self._rendezvous = rendezvous
        self._gpu: Gpu | None = getattr(backend, "device", None)
        nccl = self._gpu is not None and self._gpu.place.type == "cuda"
        world = rendezvous.collective("world", layout.rank, layout.ranks, nccl)
        member = layout.rank % layout.group_size
        self.group = rendezvous.collective(f"group{layout.group}", member, layout.group_size, nccl)
        self.leaders = rendezvous.collective("leaders", layout.group, layout.groups) if layout.leads else None
        self.sharding = TensorSharding(self.group) if self.group.size > 1 else WHOLE
        self.target_experts = SharedExperts(backend, world, tp_peers=self.group)
        self.draft_experts = SharedExperts(backend, world)

    def cut(self, checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
        return shard_checkpoint(checkpoint, config, self.group) if self.group.size > 1 else checkpoint

    def size_pool(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """Take the smallest pool of all ranks, so that any rank can serve any request that was accepted."""
        available = self._gpu.free_memory() if self._gpu else available_memory() // self._neighbours
        own = size_pool(config, groups, available, weight_bytes)
        everyone = map(json.loads, self._rendezvous.meet("pool", json.dumps(own.pages)))
        return replace(own, pages=tuple(map(min, zip(*everyone, strict=True))))

    def digest(self, weights: CheckpointWeights) -> str:
        """Join and compare the ranks' digests. Without tensor parallelism, the result is that of a single rank."""
        own = [(*expert, digest.hex()) for expert, digest in weights.expert_digests.items()]
        for theirs in self._rendezvous.meet("experts", json.dumps(own)):
            weights.expert_digests |= {(layer, index): bytes.fromhex(text) for layer, index, text in json.loads(theirs)}
        digests = self._rendezvous.meet("digests", super().digest(weights))
        for rank, digest in enumerate(digests):
            if digest != digests[rank % self.group.size]:
                raise LoadError(f"ranks {rank % self.group.size} and {rank} have loaded different weights")
        return " ".join(digests[: self.group.size])
