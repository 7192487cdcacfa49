"""Drafting with an EAGLE, EAGLE-3 or NEXTN head, which reads the target's hidden states.

The head's slot i is computed from the target's state at i and token i + 1. So a page is reusable only if the token
after it matches too, and draft-extend has read the root before a round starts.
"""

from collections.abc import Sequence

import numpy as np

from tercel.backends.base import Tensor
from tercel.cache.groups import CacheGroup
from tercel.core.algorithms import ALGORITHMS
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier
from tercel.drafting.algorithms.source import DraftSource, OnRead, Recognised
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle import head_algorithm, load_head
from tercel.loader.eagle.loading import read_head_config
from tercel.loader.nextn import load_nextn, nextn_config, split_nextn
from tercel.models.base import FeatureHead
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig

NEXTN = ALGORITHMS["NEXTN"]


class EagleDraft(Draft):
    def __init__(self, head: FeatureHead, weight_bytes: int, state_width: int) -> None:
        super().__init__(head, weight_bytes, head.taps, state_width)
        self._fuse = head.fuse

    def extend(self, rows: CommittedRows) -> Tensor:
        return rows.forward(lookahead=1, fuse=self._fuse)

    def expand(self, frontier: Frontier) -> Tensor:
        if nodes := frontier.without_roots():
            nodes.keep(nodes.forward(lookahead=1, states=nodes.parent_states()).hidden)
        return frontier.states()


class EagleSource(DraftSource):
    """An EAGLE or EAGLE-3 head in a checkpoint of its own."""

    @staticmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        name = head_algorithm(checkpoint)
        return Recognised(ALGORITHMS[name], checkpoint) if name else None

    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_head(self.checkpoint, self._format, target, target_checkpoint, self._token_ids, self._dispatcher)
        features = np.zeros((1, len(head.taps) * target.config.hidden_size), np.float32)
        width = self._backend.to_numpy(head.fuse(self._backend.from_numpy(features))).shape[1]
        return EagleDraft(head, self.weight_bytes, width)

    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        groups = read_head_config(self.checkpoint, target).cache_layout.groups
        if not any(key.endswith("lm_head.weight") for key in self.checkpoint.tensors):
            self._count_borrowed_head(target)
        return groups


class NextnSource(DraftSource):
    """The NEXTN layer of a whole model's checkpoint."""

    @staticmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        layer = split_nextn(checkpoint)
        # A whole model can also be a STANDALONE draft. It must be if its layer was trained on another model's states.
        if layer is None or asked == "STANDALONE" or (asked is None and _is_another_model(checkpoint, target)):
            return None
        return Recognised(NEXTN, layer)

    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_nextn(self._weights(on_read), target, target_checkpoint, self._token_ids)
        return EagleDraft(head, self.weight_bytes, target.config.hidden_size)

    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        self._count_borrowed_head(target)
        return nextn_config(target).cache_layout.groups


def _is_another_model(checkpoint: Checkpoint, target: ModelConfig) -> bool:
    """Whether a checkpoint has a whole model, of another shape than the target."""
    if not any(name.startswith("model.layers.") for name in checkpoint.tensors):
        return False
    config = read_config(checkpoint.path)
    own, wanted = ([layer.weight_count for layer in model.layers] for model in (config, target))
    return own != wanted
