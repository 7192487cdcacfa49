"""Speculation for the eager runner: the drafters, cheapest first, and the planner that bounds them."""

from collections.abc import Sequence

from tercel.backends.base import Tensor
from tercel.core.output import DecodeTimes
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.drafting.calibration import Calibration
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.planner import Planner
from tercel.drafting.rounds import DraftRound, PricedRound
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import ScheduledSequence, SequenceState


class Speculator:
    """Drafts each step's trees. With no drafters this is plain decoding. With no planner, trees have `shape`."""

    def __init__(
        self, drafters: Sequence[Drafter], shape: DraftShape, costs: CostCurve, planner: Planner | None, clock: Clock
    ) -> None:
        self.drafters = drafters
        self.costs = costs  # the target's
        self.needs = DraftNeeds.merge(drafter.needs for drafter in drafters)
        self.decode_times = DecodeTimes()
        self._shape = shape
        self._planner = planner
        self._clock = clock
        self._calibration = Calibration()
        self._draft_seconds = 0.0  # in this step
        self._round: PricedRound | None = None

    @property
    def draft_slots(self) -> int:
        """The slots that a decoding request should lease. Draft scratch and verified nodes use the same slots."""
        return max(self._shape.nodes, self.needs.scratch_slots)

    def draft(self, plan: Sequence[ScheduledSequence]) -> dict[SequenceState, DraftTree]:
        """Grow a tree for each sequence that has draft slots, and select the nodes to verify."""
        for drafter in self.drafters:
            drafter.begin_step()
        self._draft_seconds = 0.0
        self._round = None
        started = self._clock()
        if self._planner and not self._planner.may_search(plan):
            return {}
        trees = [
            DraftTree(scheduled.seq, scheduled.draft_slots, self._shape.depth, self._calibration)
            for scheduled in plan
            if scheduled.draft_slots
        ]
        if not trees:
            return {}
        self._round = self._planner.open_round(trees, plan) if self._planner else None
        round_ = self._round or DraftRound(trees, self._shape)
        for drafter in self.drafters:
            drafter.propose(round_)
        round_.select()
        self._draft_seconds = self._clock() - started
        if self._planner and self._round:
            self._planner.close_round(self._round, self._draft_seconds)
        return {tree.seq: tree for tree in trees}

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None, pass_seconds: float) -> None:
        """Tell the drafters, the calibration and the planner what the target's pass did."""
        started = self._clock()
        for drafter in self.drafters:
            drafter.observe(outcomes, features)
        draft_seconds = self._draft_seconds + self._clock() - started
        for outcome in outcomes:
            if outcome.tree:
                outcome.tree.learn(outcome.seq.tokens[outcome.start + 1 :])
        if self._planner:
            self._planner.ledger.book(pass_seconds, self._round.saved_by_model() if self._round else 0.0)
        self._round = None  # or an idle engine would keep its last requests
        self._report_step(outcomes, pass_seconds, draft_seconds)

    def flush_cache(self) -> None:
        for drafter in self.drafters:
            drafter.flush_cache()

    def catch_up(self, seq: SequenceState) -> None:
        for drafter in self.drafters:
            drafter.catch_up(seq)

    def release(self, seq: SequenceState) -> None:
        for drafter in self.drafters:
            drafter.release(seq)
        if self._planner:
            self._planner.lengths.record(seq)

    def close(self) -> None:
        for drafter in self.drafters:
            drafter.close()

    def _report_step(self, outcomes: Sequence[Outcome], pass_seconds: float, draft_seconds: float) -> None:
        """Give the cost curve and the planner the step's size and time, unless the step had a prefill chunk."""
        rows = 0
        context = 0
        pairs = 0
        tokens = 0
        for outcome in outcomes:
            committed = len(outcome.rows)
            if committed != len(outcome.path) + 1:
                return
            own_rows = 1 + len(outcome.tree.verified) if outcome.tree else 1
            rows += own_rows
            context += outcome.start
            pairs += own_rows * outcome.start
            tokens += committed
        self.costs.observe(rows, context, pairs, pass_seconds)
        plain_seconds = tokens * self.costs.plain_seconds_per_token(len(outcomes), context)
        self.decode_times.record(draft_seconds + pass_seconds, plain_seconds)
        if self._planner:
            self._planner.observe(draft_seconds + pass_seconds, plain_seconds)
