"""Decides what the next step computes. It works on plain integers."""

from collections.abc import Sequence

from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool
from tercel.core.config import EngineConfig
from tercel.core.errors import InvariantError
from tercel.scheduling.admission import Admission
from tercel.scheduling.budget import TimeBudget
from tercel.scheduling.connector import KVConnector
from tercel.scheduling.prompt_order import PromptOrder
from tercel.scheduling.queue import RequestQueue
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

_SMALLEST_BURST = 8  # sequences
_LONGEST_BURST = 2048  # prompt tokens


class Scheduler:
    """A step has a row for each decoding sequence, and as much of the running prompts as its budget allows.

    Under pressure the cache is evicted, then trees shrink, and then the last in the queue's order is retracted.
    """

    def __init__(
        self,
        config: EngineConfig,
        pool: PagePool,
        draft_slots: int,
        time_budget: TimeBudget | None,
        connectors: Sequence[KVConnector],
    ) -> None:
        self.pool = pool
        self.connectors = connectors
        self.waiting = RequestQueue()
        self.running = self.waiting.running
        self._order = PromptOrder()
        self._admission = Admission(config, pool, self.waiting, connectors)
        self._time_budget = time_budget if config.chunked_prefill_size > 0 else None
        self._chunk_size = config.chunk_size
        self._draft_slots = draft_slots
        self._made_way = False  # in the last step
        self._prefilled = 0  # tokens, since the start
        self._burst_start = 0  # `_prefilled` at the last step that did not have both prompts and decoding sequences

    @property
    def waiting_tokens(self) -> int:
        return self.waiting.waiting_tokens

    @property
    def retractions(self) -> int:
        return self._admission.retractions

    @property
    def leases(self) -> list[Lease]:
        return self._admission.leases

    def add(self, seq: SequenceState) -> None:
        self.waiting.add(seq)

    def remove(self, seq: SequenceState) -> None:
        self._admission.remove(seq)

    def plan(self) -> list[ScheduledSequence]:
        """Choose the next step's work and lease its slots. The plan may be empty until a step in flight is settled."""
        if not self._admission.admit():
            return []
        ready = [seq for seq in self.running if not seq.fetch and not seq.awaits_mask]
        # With one token left, a step in flight ends the sequence.
        decoding = [seq for seq in ready if seq.decoding and (seq.remaining > 1 or not seq.in_flight)]
        prompts = self._order.sort([seq for seq in ready if not seq.decoding], self._admission.awaited.values())
        decoding = [] if self._reads_a_burst(decoding, prompts) else self._make_way(decoding, prompts)
        plan = [ScheduledSequence(seq, run=1) for seq in decoding] + self._plan_prefill(decoding, prompts)
        while not self._lease(plan):
            if any(seq.in_flight for seq in self.running):
                return []
            if len(self.leases) == 1:
                raise InvariantError("a request that was accepted does not fit in the KV pool alone")
            victim = self.waiting.running_after()[-1]
            self._admission.retract(victim)
            plan = [scheduled for scheduled in plan if scheduled.seq is not victim]
        if self.pool.reuse and self.pool.states:
            self._plan_snapshots(plan)
        return plan

    def _reads_a_burst(self, decoding: list[SequenceState], prompts: list[SequenceState]) -> bool:
        """Whether second tokens should wait until all prompts are read, since many came at once to an idle engine.

        A row is nearly free in a pass that only decodes, but not beside prompts. So a batch that starts together ends
        sooner. A stream that is already under way never waits.
        """
        if not prompts or not decoding:
            self._burst_start = self._prefilled
            return False
        burst_tokens = self._prefilled - self._burst_start + sum(seq.pending for seq in prompts)
        return (
            self._time_budget is not None
            and len(decoding) + len(prompts) >= _SMALLEST_BURST
            and burst_tokens <= _LONGEST_BURST
            and all(seq.generated == 1 for seq in decoding)
        )

    def _make_way(self, decoding: list[SequenceState], prompts: list[SequenceState]) -> list[SequenceState]:
        """Return the sequences that decode: all, or in every other step one of each call, to speed up a new prompt."""
        budget = self._time_budget
        if self._made_way or not prompts or not budget:
            self._made_way = False
            return decoding
        by_call = {seq.call: seq for seq in decoding}
        few = list(by_call.values())
        self._made_way = prompts[0].call not in by_call and budget.is_worth_making_way(decoding, few, prompts[0])
        return few if self._made_way else decoding

    def _plan_prefill(self, decoding: list[SequenceState], prompts: list[SequenceState]) -> list[ScheduledSequence]:
        if not prompts:
            return []
        runs = self._time_budget.runs(decoding, prompts) if self._time_budget else [seq.pending for seq in prompts]
        chunks = []
        left = self._chunk_size
        for seq, most in zip(prompts, runs, strict=False):
            if run := min(most, left):
                chunks.append(ScheduledSequence(seq, run))
                left -= run
        self._prefilled += self._chunk_size - left
        return chunks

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
        """Choose where the step saves recurrent states, including where the next waiting prompt branches off."""
        prompts = [scheduled.seq for scheduled in plan if not scheduled.seq.decoding]
        if prompts and (next_up := next(self.waiting.candidates(), None)):
            for seq in prompts:
                self.pool.expect_branch(seq.lease, next_up.shared_with(seq))
        self.pool.plan_snapshots([(scheduled.seq.lease, scheduled.seq.computed + scheduled.run) for scheduled in plan])

    @staticmethod
    def _draft_slots_of(seq: SequenceState, most: int) -> int:
        return most if seq.decoding and seq.request.speculate and seq.remaining > 1 else 0
