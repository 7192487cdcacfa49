"""Expert parallelism: rows travel to the ranks that hold their experts, and the results travel back unsummed."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from tercel.backends.base import Backend, Indices, Ints, Tensor
from tercel.core.errors import InvariantError
from tercel.distributed.collective import Collective, Rows, as_rows, as_tensor
from tercel.distributed.layout import RankCounts, share_of


class Dispatched(NamedTuple):
    """The work that has come to this rank's experts."""

    x: Rows
    rows: Ints  # of `x`, for each (row, expert) pair
    experts: Ints  # for each pair, numbered within this rank's
    pairs_from: RankCounts
    owners: Ints  # the rank that got each of this rank's own pairs


class TokenExchange(Protocol):
    """What a library such as DeepEP would implement."""

    def dispatch(self, x: Rows, choices: Ints, total: int, rows: RankCounts) -> Dispatched:
        """`choices` has each row's experts, out of `total`. `rows` has the most rows that each rank brings."""

    def combine(self, results: Rows, dispatched: Dispatched) -> Rows:
        """Take one result for each dispatched pair, and return one for each of this rank's `choices`, in order."""


class AllToAllExchange:
    def __init__(self, world: Collective) -> None:
        self._world = world

    def dispatch(self, x: Rows, choices: Ints, total: int, rows: RankCounts) -> Dispatched:
        """Knowing everyone's choices, each rank works out every count by itself. A row goes to a rank only once."""
        world = self._world
        # A last layer goes on with only some rows of its pass. The others choose no expert.
        padding = rows.counts[world.rank] - len(choices)
        if padding < 0:
            raise InvariantError(f"this rank brings {len(choices)} rows to a pass whose counts are {list(rows.counts)}")
        everyone = world.gather(np.concatenate([choices, np.full((padding, choices.shape[1]), -1, np.int32)]), rows)
        ends = [share_of(total, rank, world.size).stop for rank in range(world.size)]
        owners = np.searchsorted(ends, choices, side="right").astype(np.int32)
        wanted = [np.flatnonzero((owners == rank).any(axis=1)) for rank in range(world.size)]
        own = share_of(total, world.rank, world.size)
        mine = (everyone >= own.start) & (everyone < own.stop)
        homes = np.repeat(np.arange(world.size), rows.counts)
        coming = mine.any(axis=1)
        arrived = world.all_to_all(
            x[np.concatenate(wanted)],
            sent=world.counts(map(len, wanted)),
            received=world.counts(np.bincount(homes[coming], minlength=world.size)),
        )
        return Dispatched(
            arrived,
            rows=np.nonzero(mine[coming])[0].astype(np.int32),
            experts=(everyone[mine] - own.start).astype(np.int32),
            pairs_from=world.counts(np.bincount(homes, mine.sum(axis=1), world.size)),
            owners=owners.ravel(),
        )

    def combine(self, results: Rows, dispatched: Dispatched) -> Rows:
        world = self._world
        owners = dispatched.owners
        returned = world.all_to_all(results, dispatched.pairs_from, world.counts(np.bincount(owners, None, world.size)))
        return returned[np.argsort(np.argsort(owners, kind="stable"))]


class SharedExperts:
    """A model's dispatcher when its experts are spread over all ranks.

    Ranks that shard one model's dense layers hold the same rows, so only the first of those `twins` sends them.
    """

    def __init__(self, backend: Backend, world: Collective, twins: Collective | None = None) -> None:
        self.rows: RankCounts | None = None  # of the pass that is running
        self._backend = backend
        self._world = world
        self._twins = twins
        self._exchange: TokenExchange = AllToAllExchange(world)

    def own_experts(self, total: int) -> range:
        return share_of(total, self._world.rank, self._world.size)

    def run(
        self, x: Tensor, choices: Indices, total: int, compute: Callable[[Tensor, Indices, Indices], Tensor]
    ) -> Tensor:
        if self.rows is None:
            raise InvariantError("a pass with shared experts began before the ranks agreed on its rows")
        ops = self._backend
        sent = 0 if self._twins and self._twins.rank else len(choices)
        choices = np.asarray(choices.cpu() if isinstance(choices, torch.Tensor) else choices)  # the host counts them
        work = self._exchange.dispatch(as_rows(ops, x)[:sent], choices[:sent], total, self.rows)
        results = self._exchange.combine(as_rows(ops, compute(as_tensor(ops, work.x), work.rows, work.experts)), work)
        if self._twins:
            results = self._twins.gather(results, self._twins.counts([choices.size] + [0] * (self._twins.size - 1)))
        return as_tensor(ops, results)
