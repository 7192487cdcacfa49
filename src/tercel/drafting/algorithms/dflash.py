"""Drafting with DFlash, DFlash 2 or DSpark: one pass over a block of masks predicts many positions.

The draft's slot i is computed from the target's states at i alone, so its pages have unigram keys. A block's own KV
goes to the draft slots, and is never committed.
"""

from collections.abc import Sequence
from dataclasses import replace

from tercel.backends.base import Tensor
from tercel.cache.groups import CacheGroup
from tercel.cache.store import CacheStore
from tercel.core.step import MAX_TREE_NODES, Span, Step
from tercel.drafting.algorithms.base import CommittedRows, LoadedDraft
from tercel.drafting.algorithms.source import DraftSource, OnRead, Recognised
from tercel.drafting.shape import DraftShape
from tercel.layers.block_attention import BlockBatches
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.dflash.config import check_placement, read_dflash_config
from tercel.loader.dflash.loading import common_name, load_dflash
from tercel.loader.dflash.variants import block_algorithm
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.dflash.model import DFlashModel

_MOST_DRAFTS = MAX_TREE_NODES // 2 - 1  # so that `BlockDraft.slots` stays within what the pool allows for a tree


class BlockDraft(LoadedDraft):
    model: DFlashModel

    def __init__(self, model: DFlashModel, weight_bytes: int) -> None:
        super().__init__(model, weight_bytes, model.config.taps)
        # The draft slots after the root. `predict` also lays the rows out one block later, where they write nothing
        # but must be leased.
        self.slots = 2 * model.block_size - 1

    def extend(self, rows: CommittedRows) -> None:
        rows.forward(lookahead=0, fuse=self.model.fuse)

    def predict(self, store: CacheStore, blocks: Sequence[Span]) -> Tensor:
        """Run spans whose runs are blocks, and return `model.drafts` hidden states for each."""
        inside = Step(blocks, ())
        after = Step([replace(span, start=span.start + span.run) for span in blocks], ())
        batches = list(map(BlockBatches, store.prepare(inside), store.prepare(after)))
        return self.model.predict(inside.token_ids(), batches)


class DFlashSource(DraftSource):
    """A DFlash, DFlash 2 or DSpark checkpoint."""

    @staticmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        algorithm = block_algorithm(checkpoint.path)
        if algorithm is None:
            return None
        checkpoint.rename(common_name)
        return Recognised(algorithm, checkpoint)

    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> BlockDraft:
        shape = DraftShape.from_config(replace(self._config, speculative_algorithm=self.algorithm.name))
        most_drafts = min(shape.depth, shape.nodes, _MOST_DRAFTS)
        weights = self._weights(on_read)
        model = load_dflash(weights, self._dflash_config, target, target_checkpoint, self._token_ids, most_drafts)
        return BlockDraft(model, self.weight_bytes)

    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        check_placement(self.algorithm, self._config)
        self._dflash_config = read_dflash_config(self.checkpoint.path, self.algorithm, target)
        if "lm_head.weight" not in self.checkpoint.tensors:
            self._count_borrowed_head(target)
        return self._dflash_config.cache_layout.groups
