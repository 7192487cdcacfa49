"""Decides which sequences run in the next step. It works on plain integers."""

from collections import deque
from collections.abc import Sequence

from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool, Reservation
from tercel.core.config import EngineConfig
from tercel.core.errors import InvariantError
from tercel.scheduling.connector import KVConnector, open_lease, start_at_hit
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

RESERVED_SHARE = 0.5  # of a request's remaining output, since most stop well before their limit
LONGEST_RESERVATION = 4096


class Scheduler:
    """First come, first served. Under pressure the cache is evicted, then trees shrink, then the newest retracts."""

    def __init__(
        self, config: EngineConfig, pool: PagePool, draft_slots: int, connectors: Sequence[KVConnector] = ()
    ) -> None:
        self.pool = pool
        self.waiting: deque[SequenceState] = deque()
        self.waiting_tokens = 0  # kept as a total, since every step reports it and a batch file's queue is long
        self.running: list[SequenceState] = []
        self.retractions = 0
        self.connectors = connectors  # a sequence fetches from the first that takes it
        self._max_running = config.max_running_requests
        self._chunk_size = config.chunk_size
        self._reserved_share = min(RESERVED_SHARE * config.schedule_conservativeness, 1.0)
        self._draft_slots = draft_slots

    @property
    def leases(self) -> list[Lease]:
        """Every open lease."""
        held = [lease for connector in self.connectors for lease in connector.held_leases]
        return [seq.lease for seq in self.running] + held

    def plan(self) -> list[ScheduledSequence]:
        """Choose the next step's work and lease its slots. The plan may be empty until a step in flight is settled."""
        plan = []
        budget = self._chunk_size
        for seq in self.running:
            if seq.decoding:
                if seq.remaining > 1 or not seq.in_flight:  # else the step in flight ends the sequence
                    plan.append(ScheduledSequence(seq, run=1))
            elif budget and not seq.fetch:
                plan.append(ScheduledSequence(seq, run=min(seq.pending, budget)))
                budget -= plan[-1].run
        while budget and (admitted := self._admit_next()):
            if not admitted.fetch:
                plan.append(ScheduledSequence(admitted, run=min(admitted.pending, budget)))
                budget -= plan[-1].run
        while not self._lease(plan):
            if any(seq.in_flight for seq in self.running):
                return []
            victim = self._retract()
            plan = [scheduled for scheduled in plan if scheduled.seq is not victim]
        if self.pool.reuse and self.pool.states:
            self._plan_snapshots(plan)
        return plan

    def add(self, seq: SequenceState) -> None:
        self.waiting.append(seq)
        self.waiting_tokens += len(seq.tokens)

    def remove(self, seq: SequenceState) -> None:
        if seq in self.running:
            self.running.remove(seq)
            self._release(seq)
        else:
            self.waiting.remove(seq)
            self.waiting_tokens -= len(seq.tokens)

    def _release(self, seq: SequenceState) -> None:
        if seq.fetch:
            seq.fetch.end()
        self.pool.close(seq.lease)

    def _lease(self, plan: list[ScheduledSequence]) -> bool:
        """Lease the runs, with as many draft slots as fit."""
        draft_slots = self._draft_slots
        while True:
            for scheduled in plan:
                scheduled.draft_slots = self._draft_slots_of(scheduled.seq, draft_slots)
            if self.pool.extend([(scheduled.seq.lease, scheduled.end) for scheduled in plan]):
                return True
            if draft_slots == 0:
                return False
            draft_slots //= 2

    def _plan_snapshots(self, plan: list[ScheduledSequence]) -> None:
        """Choose where the step saves recurrent states. One place is where the next in the queue leaves a prompt."""
        for scheduled in plan:
            if self.waiting and not scheduled.seq.decoding:
                self.pool.expect_branch(scheduled.seq.lease, _shared_tokens(scheduled.seq, self.waiting[0]))
        self.pool.plan_snapshots([(scheduled.seq.lease, scheduled.seq.computed + scheduled.run) for scheduled in plan])

    @staticmethod
    def _draft_slots_of(seq: SequenceState, most: int) -> int:
        return most if seq.decoding and seq.request.speculate and seq.remaining > 1 else 0

    def _retract(self) -> SequenceState:
        """Send the newest sequence back to the queue. It will resume from what the cache still has of it."""
        if len(self.leases) == 1:
            raise InvariantError("a request that was accepted does not fit in the KV pool alone")
        seq = self.running.pop()
        self._release(seq)
        seq.computed = 0
        seq.retractions += 1
        self.retractions += 1
        self.waiting.appendleft(seq)
        self.waiting_tokens += len(seq.tokens)
        return seq

    def _admit_next(self) -> SequenceState | None:
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        seq = self.waiting[0]
        open_lease(seq, self.pool)
        if self.leases and (not self._has_room_for(seq) or self._about_to_be_cached(seq)):
            self.pool.close(seq.lease)
            return None
        start_at_hit(seq)
        for connector in self.connectors:
            seq.fetch = seq.fetch or connector.fetch(seq)
        self.running.append(self.waiting.popleft())
        self.waiting_tokens -= len(seq.tokens)
        return seq

    def _has_room_for(self, candidate: SequenceState) -> bool:
        return self.pool.has_room([self._reservation(seq) for seq in (*self.running, candidate)])

    def _reservation(self, seq: SequenceState) -> Reservation:
        output = int(self._reserved_share * min(seq.remaining, LONGEST_RESERVATION))
        return Reservation(seq.lease, len(seq.tokens) + output, run=min(seq.pending, self._chunk_size))

    def _about_to_be_cached(self, seq: SequenceState) -> bool:
        """Whether a running prefill has the sequence's next page. Waiting for that beats computing the page twice."""
        pool = self.pool
        page = len(seq.lease.shared)
        if not pool.reuse or page >= pool.keys.whole_pages(seq.reusable, pool.page_size):
            return False
        prefix = pool.keys.page_key(seq.tokens, 0, (page + 1) * pool.page_size)
        return any(
            not other.decoding
            and other.request.cache_salt == seq.request.cache_salt
            and tuple(other.tokens[: len(prefix)]) == prefix
            for other in self.running
        )


def _shared_tokens(running: SequenceState, waiting: SequenceState) -> int:
    """How many of its tokens a waiting sequence could take from a running one."""
    if running.request.cache_salt != waiting.request.cache_salt:
        return 0
    most = min(len(running.tokens), waiting.reusable)
    return next((index for index in range(most) if running.tokens[index] != waiting.tokens[index]), most)
