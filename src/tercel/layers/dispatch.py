"""The seam at which the rows of a mixture of experts may travel to other ranks."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from tercel.backends.base import Indices, Tensor


class Dispatcher(Protocol):
    def own_experts(self, total: int) -> range:
        """The experts that this rank loads."""

    def run(
        self, x: Tensor, choices: Indices, total: int, compute: Callable[[Tensor, Indices, Indices], Tensor]
    ) -> Tensor:
        """The unweighted results, [rows * k, hidden], in the order of `choices`. Called even with zero rows.

        `x` is the normed input, and `choices` is [rows, k], ascending within a row. `compute(x, rows, experts)` gives
        one row for each pair of a row of its `x` and an index within `own_experts`, in the order given.
        """


class LocalDispatcher:
    """Every expert is here."""

    def own_experts(self, total: int) -> range:
        return range(total)

    def run(
        self, x: Tensor, choices: Indices, total: int, compute: Callable[[Tensor, Indices, Indices], Tensor]
    ) -> Tensor:
        rows, k = choices.shape
        return compute(x, np.arange(rows, dtype=np.int32).repeat(k), choices.ravel())
