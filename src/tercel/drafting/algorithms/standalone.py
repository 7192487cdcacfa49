"""Drafting with an ordinary smaller model."""

from tercel.backends.base import Tensor
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier


class StandaloneDraft(Draft):
    def extend(self, rows: CommittedRows) -> None:
        rows.forward(lookahead=0)

    def expand(self, frontier: Frontier) -> Tensor:
        return frontier.forward(lookahead=0).hidden
