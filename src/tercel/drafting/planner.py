"""Decides how much speculation pays on the host: one decision for the whole batch, in every step.

Time has a price in tokens: the rate at which the engine has lately been producing tokens. A row is verified, and a
draft pass is run, only if the tokens that it is expected to add exceed the price of its time.
"""

from collections.abc import Sequence

from tercel.drafting.costs import CostCurve
from tercel.drafting.ledger import Ledger
from tercel.drafting.lengths import AnswerLengths
from tercel.drafting.rounds import PricedRound
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.scheduling.budget import SHORTEST_PLAIN_STEP, STEPS_ALONE, STEPS_SHARED
from tercel.scheduling.sequence import ScheduledSequence

_MOST_EXTRA_ROWS = 256
# A step that reads prompts has spent its time budget already, so its trees get only this share of its rows, or a few.
_SHARE_BESIDE_PROMPTS = 0.125
_FEWEST_EXTRA_ROWS = 4
_SPEEDUP_MEMORY = 0.95
# Raises the price of time in a batch: every request waits for an extra row, but only one request gains by it.
_BATCH_MARGIN = 0.3
_SEARCH_SHARE = 0.005  # of a step's time, spent on lookup while lookup costs more time than it saves
_SEARCH_CREDIT = 0.02  # the most seconds that lookup can have in credit


class Planner:
    """Sets the price of time for each round. `costs` are the target's."""

    def __init__(self, shape: DraftShape, costs: CostCurve) -> None:
        self.shape = shape
        self.costs = costs
        self.ledger = Ledger(costs.seconds(1))
        self.lengths = AnswerLengths()
        # Decaying sums: the time that recent steps took, and that plain decoding would have needed for their tokens.
        self._spent_seconds = 0.0
        self._plain_seconds = 0.0
        self._search_credit = _SEARCH_CREDIT

    def may_search(self, plan: Sequence[ScheduledSequence]) -> bool:
        """Whether this step drafts at all. Most steps do not while lookup costs more host time than it saves."""
        earned = _SEARCH_SHARE * self.costs.seconds(len(plan))
        self._search_credit = min(self._search_credit + earned, _SEARCH_CREDIT)
        return self._search_credit > 0

    def open_round(self, trees: Sequence[DraftTree], plan: Sequence[ScheduledSequence]) -> PricedRound:
        contexts = [scheduled.seq.computed for scheduled in plan if scheduled.seq.decoding]
        speedup = max(self._plain_seconds / self._spent_seconds, 1.0) if self._spent_seconds else 1.0
        rate = speedup / self.costs.plain_seconds_per_token(len(contexts), sum(contexts))
        rate *= 1 + _BATCH_MARGIN * (1 - 1 / len(contexts))
        rows = sum([scheduled.run for scheduled in plan])
        most_extra = _MOST_EXTRA_ROWS
        if rows > len(contexts):
            most_extra = min(most_extra, max(int(rows * _SHARE_BESIDE_PROMPTS), _FEWEST_EXTRA_ROWS))
        round_ = PricedRound(
            trees,
            self.shape,
            rate=rate,
            costs=self.costs,
            rows=rows,
            most_extra=most_extra,
            ledger=self.ledger,
            lengths=self.lengths,
        )
        plain_step = max(self.costs.seconds(1), SHORTEST_PLAIN_STEP)
        step_limit = plain_step * (STEPS_ALONE if len(plan) == 1 else STEPS_SHARED)
        round_.backlog_seconds = max(step_limit - round_.plain_seconds, plain_step)
        return round_

    def close_round(self, round_: PricedRound, seconds: float) -> None:
        """Credit lookup with what the round saved, less its `seconds`. Rounds with a draft model go in the ledger."""
        if not round_.ran_model:
            credit = self._search_credit + round_.saved_seconds - seconds
            self._search_credit = max(credit, -round_.plain_seconds / 4)

    def observe(self, seconds: float, plain_seconds: float) -> None:
        """Learn from a step in which every request decoded, and whose tokens would have taken `plain_seconds`."""
        self._spent_seconds = _SPEEDUP_MEMORY * self._spent_seconds + seconds
        self._plain_seconds = _SPEEDUP_MEMORY * self._plain_seconds + plain_seconds
