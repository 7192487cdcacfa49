"""Drafting with a head that attends to the target's KV, and writes none.

Every node of a round sits at the root's position and sees only the committed tokens. The tokens between the root and a
node reach the node through its parent's state alone. So draft-extend runs no pass, and an idle drafter costs nothing.
"""

from collections.abc import Sequence

from tercel.backends.base import Tensor
from tercel.cache.groups import CacheGroup
from tercel.core.algorithms import ALGORITHMS
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier
from tercel.drafting.algorithms.source import DraftSource, OnRead, Recognised
from tercel.loader.assistant import is_assistant, load_assistant, read_assistant_config
from tercel.loader.checkpoint import Checkpoint
from tercel.models.base import FrozenHead
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig


class FrozenKvDraft(Draft):
    def __init__(self, head: FrozenHead, weight_bytes: int, state_width: int) -> None:
        super().__init__(head, weight_bytes, head.taps, state_width)

    def extend(self, rows: CommittedRows) -> Tensor:
        return rows.last_features()

    def expand(self, frontier: Frontier) -> Tensor:
        hidden, states = frontier.forward_at_root(frontier.parent_states())
        assert states is not None
        frontier.keep(states)
        return hidden


class AssistantSource(DraftSource):
    """A Gemma 4 assistant."""

    @staticmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        return Recognised(ALGORITHMS["FROZEN_KV_MTP"], checkpoint) if is_assistant(checkpoint) else None

    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_assistant(self._weights(on_read), self._assistant_config, target, self._token_ids)
        return FrozenKvDraft(head, self.weight_bytes, target.config.hidden_size)

    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        self._assistant_config = read_assistant_config(self.checkpoint, target)
        return ()
