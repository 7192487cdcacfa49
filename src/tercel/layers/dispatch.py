"""The seam at which the rows of a mixture of experts may travel to other ranks."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np

from tercel.backends.base import Indices, Tensor

# `compute(x, rows, experts)` gives one row for each pair of a row of `x` and an index within `own_experts`, in order.
Compute: TypeAlias = Callable[[Tensor, Indices, Indices], Tensor]


class Dispatcher(Protocol):
    def own_experts(self, total: int) -> range:
        """The experts that this rank loads."""

    def run(self, x: Tensor, choices: Indices, total: int, compute: Compute) -> Tensor:
        """Return the experts' unweighted results, [rows * k, hidden], in the order of `choices`.

        `x` is the normed input, and `choices` is [rows, k], ascending within a row. This is called even with no rows.
        """


class LocalDispatcher:
    """Keeps every expert on this rank."""

    def own_experts(self, total: int) -> range:
        return range(total)

    def run(self, x: Tensor, choices: Indices, total: int, compute: Compute) -> Tensor:
        rows, k = choices.shape
        return compute(x, np.arange(rows, dtype=np.int32).repeat(k), choices.ravel())


LOCAL = LocalDispatcher()
