"""Drafting with an EAGLE, EAGLE-3 or NEXTN head, which reads the target's hidden states.

The head's slot i is computed from the target's state at i and token i + 1. So a page is reusable only if the token
after it matches too, and draft-extend has read the root before a round starts.
"""

from tercel.backends.base import Tensor
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier
from tercel.models.base import FeatureHead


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
