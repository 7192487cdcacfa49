"""The rank that leads an attention group: an ordinary engine loop, whose steps are taken in turn with the others'."""

from dataclasses import dataclass, field

from tercel.core.output import Delta, Load
from tercel.core.request import Request
from tercel.distributed.collective import Collective
from tercel.distributed.lockstep import Lockstep, Order
from tercel.engine.loop import EngineLoop

_TOKENS_PER_SEQUENCE = 32  # what a request's decoding weighs, in prompt tokens still to compute


@dataclass(slots=True)
class Orders:
    """From rank 0. Empty orders only show that it is alive."""

    add: list[Request] = field(default_factory=list)
    abort: list[str] = field(default_factory=list)
    flush_cache: bool = False
    step: bool = False
    stop: bool = False


@dataclass(slots=True)
class Report:
    load: Load
    deltas: list[Delta]


class Leader:
    def __init__(self, loop: EngineLoop, leaders: Collective, lockstep: Lockstep) -> None:
        self.loop = loop
        self._leaders = leaders
        self._lockstep = lockstep

    def turn(self, orders: Orders) -> list[Report] | None:
        """Carry out rank 0's orders, and return every leader's report, or None when told to stop."""
        orders = self._leaders.share(orders, Orders)[0]
        loop = self.loop
        if orders.stop or not loop.busy:
            self._lockstep.tell(Order(stop=orders.stop))
        if orders.stop:
            return None
        if orders.add:
            self._take_share(orders.add)
        for rid in orders.abort:
            loop.abort(rid)
        if orders.flush_cache:
            loop.flush_cache()
        deltas = []
        if orders.step:
            deltas = loop.step()
            self._lockstep.end_step()
        for delta in deltas:
            delta.dp_rank = self._leaders.rank
        return self._leaders.share(Report(loop.load(), deltas), Report)

    def _take_share(self, requests: list[Request]) -> None:
        """Each request goes where the least prefill awaits it. Every leader works out the same choice."""
        scheduler = self.loop.scheduler
        backlog = sum(seq.pending + _TOKENS_PER_SEQUENCE for seq in (*scheduler.running, *scheduler.waiting))
        bids = self._leaders.share((backlog, [self._uncached(request) for request in requests]), tuple[int, list[int]])
        backlogs = [backlog for backlog, _ in bids]
        for index, request in enumerate(requests):
            costs = [backlog + uncached[index] for backlog, (_, uncached) in zip(backlogs, bids, strict=True)]
            rank = costs.index(min(costs)) if request.dp_rank is None else request.dp_rank
            backlogs[rank] = costs[rank] + _TOKENS_PER_SEQUENCE
            if rank == self._leaders.rank:
                self.loop.add(request)

    def _uncached(self, request: Request) -> int:
        pool = self.loop.scheduler.pool
        lease = pool.open(request.prompt, len(request.prompt) - 1, request.cache_salt)
        uncached = len(request.prompt) - lease.length
        pool.close(lease)
        return uncached
