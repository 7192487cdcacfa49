"""Predicts what a draft model's next pass will cost and gain, from its recent passes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tercel.drafting.costs import CostCurve

_BINS = 20
_CENTRES = (np.arange(_BINS) + 0.5) / _BINS
# [t, c]: by how much a child of probability c exceeds a threshold t.
_EXCESS = np.maximum(_CENTRES[None, :] - np.arange(_BINS + 1)[:, None] / _BINS, 0.0)
# An optimistic prior: the probabilities of the children of `_PRIOR_EXPANSIONS` imagined expansions.
_HOPEFUL_START = (0.95, 0.9, 0.7, 0.5, 0.2, 0.2, 0.1)
_PRIOR_EXPANSIONS = 4
_MEMORY = 100  # expansions


class Forecast:
    """A draft model's `Quote`. `costs` are the draft model's.

    An *expansion* runs the model on one node, and brings the node's children, or with a block drafter its descendants.
    The next expansion is expected to bring children as likely as those of recent ones.
    """

    def __init__(
        self, costs: CostCurve, hoped_children: Iterable[float] = _HOPEFUL_START, expansions: int = _PRIOR_EXPANSIONS
    ) -> None:
        self.costs = costs
        self.idle_seconds = 0.0
        self.idle_rounds = 0  # since the last pass that was not just a probe
        self._children = np.zeros(_BINS)  # a histogram of the calibrated conditional probabilities of recent children
        self._expansions = 0.0
        self._gains: list[float] = []  # `gain` for a path probability of 1, at the row prices 0, 1 / _BINS, ... 1
        self.record(hoped_children, expansions)

    def gain(self, path_probability: float, row_price: float) -> float:
        if path_probability <= row_price:
            return 0.0
        place = row_price / path_probability * _BINS
        low = min(int(place), _BINS - 1)
        return path_probability * (self._gains[low] + (place - low) * (self._gains[low + 1] - self._gains[low]))

    def pass_seconds(self, count: int, context: int, context_per_row: float) -> NDArray[np.float64]:
        return self.costs.extra_seconds(1, count - 1, context_per_row) + self.costs.seconds(1, context)

    def reading_seconds(self, tokens: int) -> float:
        return self.costs.seconds(tokens)

    def wake(self) -> None:
        self.idle_seconds = 0.0
        self.idle_rounds = 0

    def doubt(self) -> None:
        kept = min(_PRIOR_EXPANSIONS / self._expansions, 1.0)
        self._children *= kept
        self._expansions *= kept

    def record(self, probabilities: Iterable[float], expansions: int) -> None:
        """Learn how likely the nodes that a pass brought are, each given the node that was expanded."""
        # Early probabilities were barely calibrated, so the memory starts short and grows.
        kept = max(1 - expansions / min(2 * self._expansions + expansions, _MEMORY), 0.0)
        self._children *= kept
        self._expansions = self._expansions * kept + expansions
        for probability in probabilities:
            index = min(int(probability * _BINS), _BINS - 1)
            self._children[index] += probability / _CENTRES[index]
        self._gains = (_EXCESS @ self._children / self._expansions).tolist()
