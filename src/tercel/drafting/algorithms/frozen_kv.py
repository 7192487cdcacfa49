"""Drafting with a head that attends to the target's KV, and writes none.

Every node of a round sits at the root's position and sees only the committed tokens. The tokens between the root and a
node reach the node through its parent's state alone. So draft-extend runs no pass, and an idle drafter costs nothing.
"""

from tercel.backends.base import Tensor
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier


class FrozenKvDraft(Draft):
    def extend(self, rows: CommittedRows) -> Tensor:
        return rows.last_features()

    def expand(self, frontier: Frontier) -> Tensor:
        hidden, states = frontier.forward_at_root(frontier.parent_states())
        assert states is not None
        frontier.keep(states)
        return hidden
