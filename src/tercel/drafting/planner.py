"""Decides how much speculation pays: one decision for the whole batch, in every step.

Time has a price in tokens: the rate at which the engine has lately been producing them. A row is verified, and a draft
pass is run, only if the tokens that it is expected to add exceed the price of its time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tercel.drafting.costs import CostCurve
from tercel.drafting.forecast import Forecast
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import ScheduledSequence

_LEAST_REACH = 0.015
_MOST_EXTRA_ROWS = 256
_PROBE_SHARE = 0.01  # of decoding time, spent on checking whether a resting drafter would pay again
_EXPECTED_OUTPUT = 160  # tokens, over which a draft's catching up is paid off
_SPEEDUP_MEMORY = 0.95
_CROWD_MARGIN = 0.3  # every request waits for a row, but only one gains by it, and a batch lasts as long as its slowest
_SEARCH_SHARE = 0.005  # of a step's time, spent on looking for drafts while they do not pay for the looking
_SEARCH_CREDIT = 0.02  # seconds that good rounds can save up for that


class Expansion(NamedTuple):
    """A node whose children a draft model could predict."""

    tree: DraftTree
    node: int
    backlog: int = 0  # tokens that the draft model must read first


class Round:
    """One step's drafting. This base takes the shape as given, whatever it costs."""

    least_reach = 0.0  # a candidate below this cannot get a row
    plain_seconds = 0.0  # what the step would take with no drafts

    def __init__(self, trees: Sequence[DraftTree], shape: DraftShape) -> None:
        self.trees = trees
        self.shape = shape

    def choose(self, offers: list[Expansion], forecast: Forecast) -> list[Expansion]:
        """Which nodes the next draft pass expands. A parent is offered before its child, and chosen before it."""
        return offers

    def select(self) -> None:
        """Set the nodes that each tree verifies."""
        for tree in self.trees:
            tree.verified = sorted(self._best(tree))

    def _best(self, tree: DraftTree) -> list[int]:
        return tree.best(min(self.shape.nodes, tree.draft_slots))


class PricedRound(Round):
    def __init__(self, trees: Sequence[DraftTree], shape: DraftShape, rate: float, costs: CostCurve, rows: int) -> None:
        super().__init__(trees, shape)
        self._rate = rate
        self.ran_model, self.saved_seconds = False, 0.0  # the saving is what the chosen rows are expected to bring
        self.plain_seconds = costs.seconds(rows)
        self._context = sum(tree.seq.computed for tree in trees) / len(trees)
        count = min(shape.nodes * len(trees), _MOST_EXTRA_ROWS)
        self._prices = rate * costs.extra_seconds(rows, count, self._context)  # of 0, 1, 2... more rows
        self.least_reach = max(self._cheapest_rows(0, 1), _LEAST_REACH)

    def choose(self, offers: list[Expansion], forecast: Forecast) -> list[Expansion]:
        chosen = self._profitable(offers, forecast) or self._probe(offers, forecast)
        self.ran_model |= bool(chosen)
        return chosen

    def _profitable(self, offers: list[Expansion], forecast: Forecast) -> list[Expansion]:
        offers = sorted(offers, key=lambda offer: offer.tree.reach[offer.node], reverse=True)
        row_price = self._row_price(len(offers))
        backlog_price = self._rate * forecast.costs.seconds(256) / 256
        worthy = []
        gains = []
        behind: set[DraftTree] = set()
        for offer in offers:
            gain = forecast.gain(offer.tree.uncovered(offer.node), row_price)
            if offer.backlog:
                # Every expansion that the catching up makes possible pays a share. A good draft has more in a round.
                first_gain = forecast.gain(1.0, row_price)
                rounds = max(min(offer.tree.seq.remaining, _EXPECTED_OUTPUT) / 3, 1)
                debt = offer.backlog * backlog_price / rounds * max(1 - first_gain, 1 / 3)
                if debt > first_gain:
                    behind.add(offer.tree)
                gain -= debt
            if offer.tree not in behind:
                worthy.append(offer)
                gains.append(gain)
        if worthy:
            context = int(self._context * len({offer.tree for offer in worthy}))
            seconds = forecast.costs.extra_seconds(1, len(worthy) - 1, self._context)
            profits = np.cumsum(gains) - self._rate * (seconds + forecast.costs.seconds(1, context))
            if profits.max() > 0:
                forecast.idle_seconds = 0.0
                return worthy[: int(profits.argmax()) + 1]
        return []

    def select(self) -> None:
        ranked = self._ranked()
        reaches = [reach for reach, _, _ in ranked]
        taken = self._affordable(reaches)
        self.saved_seconds = (sum(reaches[:taken]) - float(self._prices[taken])) / self._rate
        for _, tree, node in ranked[:taken]:
            tree.verified.append(node)
        for tree in self.trees:
            tree.verified.sort()

    def _ranked(self) -> list[tuple[float, DraftTree, int]]:
        nodes = [(tree.reach[node], tree, node) for tree in self.trees for node in self._best(tree)]
        nodes.sort(key=lambda entry: entry[0], reverse=True)
        return [entry for entry in nodes[: len(self._prices) - 1] if entry[0] >= _LEAST_REACH]

    def _affordable(self, reaches: list[float]) -> int:
        return int((np.cumsum([0.0, *reaches]) - self._prices[: len(reaches) + 1]).argmax()) if reaches else 0

    def _row_price(self, count: int) -> float:
        """What `count` new candidates pay for each row: for more rows, or for pushing out the weakest."""
        reaches = [reach for reach, _, _ in self._ranked()]
        taken = self._affordable(reaches)
        price = self._cheapest_rows(taken, count)
        if taken >= count:
            price = min(price, sum(reaches[taken - count : taken]) / count)
        return max(price, _LEAST_REACH)

    def _cheapest_rows(self, taken: int, at_least: int) -> float:
        added = self._prices[taken + 1 :] - self._prices[taken]
        if not len(added):
            return 1.0
        return float((added / np.arange(1, len(added) + 1))[min(at_least, len(added)) - 1 :].min())

    def _probe(self, offers: list[Expansion], forecast: Forecast) -> list[Expansion]:
        roots = [offer for offer in offers if offer.node == 0]
        if not roots:
            return []
        cheapest = min(roots, key=lambda offer: offer.backlog)
        if (price := forecast.costs.seconds(cheapest.backlog + 1) / _PROBE_SHARE) > forecast.idle_seconds:
            return []
        forecast.idle_seconds -= price  # the rest buys more probes now, while the draft has nothing to catch up on
        forecast.doubt()
        return [cheapest]


class Planner:
    def __init__(self, shape: DraftShape, costs: CostCurve) -> None:
        self.shape = shape
        self.costs = costs
        # Fading sums: the time that recent steps took, and that plain decoding would have needed for their tokens.
        self._spent = self._plain = 0.0
        self._credit = _SEARCH_CREDIT

    def may_search(self, plan: Sequence[ScheduledSequence]) -> bool:
        """Looking for drafts takes the host's time too, which shows with a small model and many requests."""
        self._credit = min(self._credit + _SEARCH_SHARE * self.costs.seconds(len(plan)), _SEARCH_CREDIT)
        return self._credit > 0

    def close_round(self, round_: PricedRound, seconds: float) -> None:
        if not round_.ran_model:  # whose passes have a price of their own
            self._credit = max(self._credit + round_.saved_seconds - seconds, -round_.plain_seconds / 4)

    def open_round(self, trees: Sequence[DraftTree], plan: Sequence[ScheduledSequence]) -> PricedRound:
        decoding = [scheduled.seq.computed for scheduled in plan if scheduled.seq.decoding]
        speedup = max(self._plain / self._spent, 1.0) if self._spent else 1.0
        rate = speedup / self._plain_seconds_per_token(len(decoding), sum(decoding))
        rate *= 1 + _CROWD_MARGIN * (1 - 1 / len(decoding))
        return PricedRound(trees, self.shape, rate, self.costs, sum(scheduled.run for scheduled in plan))

    def observe(self, requests: int, context: int, tokens: int, seconds: float) -> None:
        """Learn from a step in which every request decoded."""
        self._spent = _SPEEDUP_MEMORY * self._spent + seconds
        self._plain = _SPEEDUP_MEMORY * self._plain + tokens * self._plain_seconds_per_token(requests, context)

    def _plain_seconds_per_token(self, requests: int, context: int) -> float:
        return self.costs.seconds(requests, context, context) / requests
