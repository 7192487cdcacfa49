"""The hook for expert parallelism: a dispatcher takes rows to their experts, which may be on other ranks."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from tercel.backends.base import Indices, Tensor

# `compute(x, rows, experts)` returns as row i the result of expert experts[i] for row rows[i] of `x`. Experts are
# numbered within `own_experts`. With None for `rows`, each row of `x` goes to the next k experts of the list.
Compute: TypeAlias = Callable[[Tensor, Indices | None, Indices], Tensor]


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
        return compute(x, None, choices.ravel())


LOCAL = LocalDispatcher()
