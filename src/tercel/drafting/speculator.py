"""The engine's one door to speculation: the drafters, cheapest first, and the planner that bounds them."""

from collections.abc import Sequence

from tercel.backends.base import Tensor
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.drafting.calibration import Calibration
from tercel.drafting.costs import Clock
from tercel.drafting.planner import Planner, Round
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import ScheduledSequence, SequenceState


class Speculator:
    """With no drafters this is plain decoding. With no planner, trees have the shape as given."""

    def __init__(self, drafters: Sequence[Drafter], shape: DraftShape, planner: Planner | None, clock: Clock) -> None:
        self.drafters = drafters
        self.shape = shape
        # At most one drafter has a model, and its needs are the speculator's.
        self.needs = next((drafter.needs for drafter in drafters if drafter.needs != DraftNeeds()), DraftNeeds())
        self._planner = planner
        self._clock = clock
        self._calibration = Calibration()
        self._started = self._drafted = 0.0

    @property
    def draft_slots(self) -> int:
        """The slots that a decoding request should lease. Draft scratch and verified nodes use the same ones."""
        return max(self.shape.nodes, self.needs.scratch_slots) if self.drafters else 0

    def draft(self, plan: Sequence[ScheduledSequence]) -> dict[SequenceState, DraftTree]:
        self._started = self._drafted = self._clock()
        if self._planner and not self._planner.may_search(plan):
            return {}
        trees = [
            DraftTree(
                scheduled.seq,
                scheduled.draft_slots,
                min(self.shape.depth, scheduled.seq.remaining - 1),
                self._calibration,
            )
            for scheduled in plan
            if scheduled.draft_slots
        ]
        if not trees:
            return {}
        priced = self._planner.open_round(trees, plan) if self._planner else None
        round_ = priced or Round(trees, self.shape)
        for drafter in self.drafters:
            drafter.propose(round_)
        round_.select()
        self._drafted = self._clock()
        if self._planner and priced:
            self._planner.close_round(priced, self._drafted - self._started)
        return {tree.seq: tree for tree in trees}

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None, pass_seconds: float) -> None:
        extending = self._clock()
        for drafter in self.drafters:
            drafter.observe(outcomes, features)
        draft_seconds = self._drafted - self._started + self._clock() - extending
        for outcome in outcomes:
            if outcome.tree:
                outcome.tree.learn(outcome.seq.tokens[outcome.start + 1 :])
        if self._planner and all(len(outcome.rows) == len(outcome.path) + 1 for outcome in outcomes):
            rows = [1 + len(outcome.tree.verified) if outcome.tree else 1 for outcome in outcomes]
            context = sum(outcome.start for outcome in outcomes)
            pairs = sum(count * outcome.start for count, outcome in zip(rows, outcomes, strict=True))
            self._planner.costs.observe(sum(rows), context, pairs, pass_seconds)
            tokens = sum(len(outcome.rows) for outcome in outcomes)
            self._planner.observe(len(outcomes), context, tokens, draft_seconds + pass_seconds)

    def release(self, seq: SequenceState) -> None:
        for drafter in self.drafters:
            drafter.release(seq)
