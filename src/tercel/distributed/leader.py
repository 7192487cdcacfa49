"""The rank that leads an attention group. It runs an ordinary engine loop, in step with the other leaders.

In each *turn*, all leaders get rank 0's command, carry it out, and exchange their updates.
"""

from typing import Protocol

from tercel.core.messages import Command, Update
from tercel.core.output import Delta, Load
from tercel.core.request import Request
from tercel.distributed.collective import Collective
from tercel.distributed.lockstep import Lockstep, PassOrder
from tercel.scheduling.scheduler import Scheduler

_TOKENS_PER_SEQUENCE = 32  # what a request's decoding weighs, in prompt tokens still to compute


class RankLoop(Protocol):
    """What a leader uses of its engine loop."""

    scheduler: Scheduler

    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, rid: str) -> None: ...
    def step(self) -> list[Delta]: ...
    def flush_cache(self) -> bool: ...
    def load(self) -> Load: ...
    def close(self) -> None: ...


class Leader:
    def __init__(self, loop: RankLoop, leaders: Collective, lockstep: Lockstep) -> None:
        self.loop = loop
        self._leaders = leaders
        self._lockstep = lockstep

    def turn(self, command: Command, step: bool = False) -> list[Update] | None:
        """Carry out rank 0's command, and take a step if rank 0 says so. Only rank 0's arguments count.

        Returns every leader's update, or None when told to stop.
        """
        command, step = self._leaders.share((command, step), tuple[Command, bool])[0]
        loop = self.loop
        if command.stop or not loop.busy:
            self._lockstep.tell(PassOrder(stop=command.stop))
        if command.stop:
            return None
        if command.add:
            self._take_share(command.add)
        for rid in command.abort:
            loop.abort(rid)
        flushed = [loop.flush_cache()] if command.flush_cache else []
        deltas = []
        if step:
            deltas = loop.step()
            self._lockstep.end_step()
        for delta in deltas:
            delta.dp_rank = self._leaders.rank
        return self._leaders.share(Update(loop.load(), deltas, flushed), Update)

    def _take_share(self, requests: list[Request]) -> None:
        """Assign each request to the leader with the least prefill to do, and add those that fall to this leader.

        Every leader works out the same assignment.
        """
        scheduler = self.loop.scheduler
        pending = scheduler.waiting_tokens + sum(seq.pending for seq in scheduler.running)
        own_backlog = pending + _TOKENS_PER_SEQUENCE * (len(scheduler.running) + len(scheduler.waiting))
        own_uncached: list[int] = []
        for request in requests:  # a later choice has the prompt of the request before it
            own_uncached.append(own_uncached[-1] if own_uncached and request.choice else self._uncached(request))
        bids = self._leaders.share((own_backlog, own_uncached), tuple[int, list[int]])
        backlogs = [backlog for backlog, _ in bids]
        for index, request in enumerate(requests):
            costs = [backlog + uncached[index] for backlog, (_, uncached) in zip(backlogs, bids, strict=True)]
            rank = costs.index(min(costs)) if request.dp_rank is None else request.dp_rank
            backlogs[rank] = costs[rank] + _TOKENS_PER_SEQUENCE
            if rank == self._leaders.rank:
                self.loop.add(request)

    def _uncached(self, request: Request) -> int:
        """How many of the prompt's tokens this rank would have to compute."""
        pool = self.loop.scheduler.pool
        lease = pool.open(request.prompt, len(request.prompt) - 1, request.cache_salt)
        uncached = len(request.prompt) - lease.length
        pool.close(lease)
        return uncached
