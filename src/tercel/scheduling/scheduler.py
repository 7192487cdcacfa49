"""Decides who runs in the next step, on plain integers."""

from collections import deque
from collections.abc import Callable

from tercel.cache.pool import Lease, PagePool
from tercel.core.errors import InvariantError
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

RESERVED_SHARE = 0.5  # of a request's remaining output, since most stop well before their limit
LONGEST_RESERVATION = 4096


class Scheduler:
    """First come, first served. Under pressure the cache is evicted, then trees shrink, then the newest retracts."""

    def __init__(
        self, pool: PagePool, max_running: int, chunk_size: int, conservativeness: float, draft_slots: int
    ) -> None:
        self.pool = pool
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.parked: set[Lease] = set()  # of sequences that have ended; each is released within a deadline
        self.on_first_admission: Callable[[SequenceState], None] = lambda seq: None  # may set `seq.fetch`
        self.retractions = 0
        self._max_running = max_running
        self._chunk_size = chunk_size
        self._share = min(RESERVED_SHARE * conservativeness, 1.0)
        self._draft_slots = draft_slots

    def plan(self) -> list[ScheduledSequence]:
        """An empty plan may only mean that the step in flight has to be settled first."""
        plan = []
        budget = self._chunk_size
        for seq in self.running:
            if seq.decoding:
                if seq.remaining > 1 or not seq.ahead:  # else the step in flight ends it
                    plan.append(ScheduledSequence(seq, run=1))
            elif budget and not seq.fetch:
                plan.append(ScheduledSequence(seq, run=min(seq.pending, budget)))
                budget -= plan[-1].run
        while budget and (admitted := self._admit_next()):
            if not admitted.fetch:
                plan.append(ScheduledSequence(admitted, run=min(admitted.pending, budget)))
                budget -= plan[-1].run
        while not self._lease(plan):
            if any(seq.ahead for seq in self.running):
                return []
            victim = self._retract()
            plan = [scheduled for scheduled in plan if scheduled.seq is not victim]
        return plan

    def remove(self, seq: SequenceState) -> None:
        if seq in self.running:
            self.running.remove(seq)
            self._release(seq)
        else:
            self.waiting.remove(seq)

    def park(self, seq: SequenceState) -> Lease:
        """Take over the sequence's pages, so that they outlive it."""
        lease = seq.lease
        seq.lease = Lease(seq.lease.page_size, seq.lease.salt)
        self.parked.add(lease)
        return lease

    def unpark(self, lease: Lease) -> None:
        self.parked.remove(lease)
        self.pool.close(lease)

    def _release(self, seq: SequenceState) -> None:
        if seq.fetch:
            seq.fetch.end()
        self.pool.close(seq.lease)

    def _lease(self, plan: list[ScheduledSequence]) -> bool:
        """Lease the runs, with the largest windows that fit."""
        draft_slots = self._draft_slots
        while True:
            for scheduled in plan:
                scheduled.draft_slots = self._draft_slots_of(scheduled.seq, draft_slots)
            if self.pool.extend([(scheduled.seq.lease, scheduled.end) for scheduled in plan]):
                return True
            if draft_slots == 0:
                return False
            draft_slots //= 2

    @staticmethod
    def _draft_slots_of(seq: SequenceState, draft_slots: int) -> int:
        return draft_slots if seq.decoding and seq.request.speculate and seq.remaining > 1 else 0

    def _retract(self) -> SequenceState:
        """Its whole pages stay in the cache, so it may resume with little to recompute."""
        if len(self.running) == 1 and not self.parked:
            raise InvariantError("a request that was accepted does not fit in the KV pool alone")
        seq = self.running.pop()
        self._release(seq)
        seq.computed = 0
        seq.retractions += 1
        self.retractions += 1
        self.waiting.appendleft(seq)
        return seq

    def _admit_next(self) -> SequenceState | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        seq = self.waiting[0]
        seq.lease = self.pool.open(seq.tokens, seq.reusable, seq.request.cache_salt)
        reserved = sum(self._reservation(other) for other in (*self.running, seq))
        if (self.running or self.parked) and (reserved > self.pool.available or self._about_to_be_cached(seq)):
            self.pool.close(seq.lease)
            return None
        seq.computed = seq.lease.length
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
            self.on_first_admission(seq)
        self.running.append(self.waiting.popleft())
        return seq

    def _reservation(self, seq: SequenceState) -> int:
        expected = len(seq.tokens) + int(self._share * min(seq.remaining, LONGEST_RESERVATION))
        return self.pool.pages_for(expected) - len(seq.lease.pages)

    def _about_to_be_cached(self, seq: SequenceState) -> bool:
        """Waiting for a twin's prefill beats repeating it, as the choices of one request would."""
        pool = self.pool
        page = len(seq.lease.pages)
        if not pool.reuse or page >= pool.keys.whole_pages(seq.reusable, pool.page_size):
            return False
        prefix = pool.keys.page_key(seq.tokens, 0, (page + 1) * pool.page_size)
        return any(
            not other.decoding
            and other.request.cache_salt == seq.request.cache_salt
            and tuple(other.tokens[: len(prefix)]) == prefix
            for other in self.running
        )
