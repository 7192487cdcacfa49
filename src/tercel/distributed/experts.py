"""Expert parallelism: rows travel to the ranks that hold their experts, and the results travel back unsummed."""

from typing import NamedTuple

import numpy as np
import torch

from tercel.backends.base import Backend, Indices, Ints, Tensor
from tercel.core.errors import InvariantError
from tercel.distributed.collective import Collective, Rows, as_rows, as_tensor
from tercel.distributed.layout import RankCounts, share_of
from tercel.layers.dispatch import Compute


class Dispatched(NamedTuple):
    """The work that has come to this rank's experts."""

    x: Rows
    rows: Ints  # for each (row, expert) pair, its row of `x`
    experts: Ints  # for each pair, its expert's number among this rank's experts
    pairs_from: RankCounts  # how many pairs each rank sent here
    owners: Ints  # the rank that got each of this rank's own pairs


class TokenExchange:
    """Carries rows to their experts and back, by all-to-all. A library such as DeepEP would take its place."""

    def __init__(self, world: Collective) -> None:
        self._world = world

    def dispatch(self, x: Rows, choices: Ints, total: int, rows: RankCounts) -> Dispatched:
        """Send each row to the ranks that hold its `choices`, out of `total` experts, at most once to each rank.

        `rows` has the most rows that each rank brings. The ranks first gather all choices, which give every count.
        """
        world = self._world
        # A model's last layer computes only the pass's output rows. The other rows are padded as choosing no expert.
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
        """Take one result for each dispatched pair, and return one for each of this rank's `choices`, in order."""
        world = self._world
        owners = dispatched.owners
        returned = world.all_to_all(results, dispatched.pairs_from, world.counts(np.bincount(owners, None, world.size)))
        return returned[np.argsort(np.argsort(owners, kind="stable"))]


class SharedExperts:
    """A model's dispatcher when its experts are spread over all ranks.

    Ranks that shard one model's dense layers hold the same rows, so only the first of those `tp_peers` sends them.
    """

    def __init__(self, backend: Backend, world: Collective, tp_peers: Collective | None = None) -> None:
        self.rows: RankCounts | None = None  # of the pass that is running
        self._backend = backend
        self._world = world
        self._tp_peers = tp_peers
        self._exchange = TokenExchange(world)

    def own_experts(self, total: int) -> range:
        return share_of(total, self._world.rank, self._world.size)

    def run(self, x: Tensor, choices: Indices, total: int, compute: Compute) -> Tensor:
        if self.rows is None:
            raise InvariantError("a pass with shared experts began before the ranks agreed on its rows")
        ops = self._backend
        peers = self._tp_peers
        sent = 0 if peers and peers.rank else len(choices)
        choices = np.asarray(choices.cpu() if isinstance(choices, torch.Tensor) else choices)  # routed on the host
        work = self._exchange.dispatch(as_rows(ops, x)[:sent], choices[:sent], total, self.rows)
        computed = compute(as_tensor(ops, work.x), work.rows, work.experts)
        results = self._exchange.combine(as_rows(ops, computed), work)
        if peers:
            results = peers.gather(results, peers.counts([choices.size] + [0] * (peers.size - 1)))
        return as_tensor(ops, results)
