"""What one more pass of a draft model would cost and bring."""

from collections.abc import Iterable

import numpy as np

from tercel.drafting.costs import CostCurve

_BINS = 20
_CENTRES = (np.arange(_BINS) + 0.5) / _BINS
# [t, c]: by how much a child of chance c exceeds a threshold t.
_EXCESS = np.maximum(_CENTRES[None, :] - np.arange(_BINS + 1)[:, None] / _BINS, 0.0)
_HOPEFUL_START = (0.95, 0.9, 0.7, 0.5, 0.2, 0.2, 0.1)  # the children of four imagined expansions
_MEMORY = 100  # expansions


class Forecast:
    def __init__(self, costs: CostCurve) -> None:
        self.costs = costs
        self.idle_seconds = 0.0  # of decoding, while this drafter rested, that no probe has used up
        self._children = np.zeros(_BINS)  # a histogram of the calibrated chances of recent children
        self._expansions = 0.0
        self._gains: list[float] = []
        self.record(_HOPEFUL_START, expansions=4)

    def gain(self, reach: float, row_price: float) -> float:
        """Tokens expected from expanding a node, after paying for the rows that its good children will take."""
        if reach <= row_price:
            return 0.0
        place = row_price / reach * _BINS
        low = min(int(place), _BINS - 1)
        return reach * (self._gains[low] + (place - low) * (self._gains[low + 1] - self._gains[low]))

    def record(self, chances: Iterable[float], expansions: int) -> None:
        # Early chances were barely calibrated, so the memory starts short and grows.
        kept = max(1 - expansions / min(2 * self._expansions + expansions, _MEMORY), 0.0)
        self._children *= kept
        self._expansions = self._expansions * kept + expansions
        for chance in chances:
            index = min(int(chance * _BINS), _BINS - 1)
            self._children[index] += chance / _CENTRES[index]
        self._gains = (_EXCESS @ self._children / self._expansions).tolist()

    def doubt(self) -> None:
        """What we know is old, so let the next few expansions outweigh it."""
        kept = min(4 / self._expansions, 1.0)
        self._children *= kept
        self._expansions *= kept
