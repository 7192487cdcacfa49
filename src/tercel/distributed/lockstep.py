"""Keeps ranks in the same pass, whatever each has to do.

A step has phases: draft passes, the target's pass, draft-extend. Before each pass the leaders tell each other their
phase and their rows. The earliest phase runs, and a leader that is past it, or idle, runs it with an empty step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tercel.backends.base import Tensor
from tercel.core.step import ModelInput, Span, Step
from tercel.distributed.collective import Collective
from tercel.distributed.experts import SharedExperts
from tercel.distributed.layout import RankCounts
from tercel.models.base import Model, StepOutput
from tercel.models.executor import Executor


class Phase(IntEnum):
    DRAFT = 0
    TARGET = 1
    EXTEND = 2
    END = 3


@dataclass(slots=True)
class PhaseModel:
    """The model that runs in a phase."""

    executor: Executor[Model]
    experts: SharedExperts
    no_features: Tensor | None = None  # the zero rows of hidden states that a draft head gets in an empty step


@dataclass(slots=True)
class PassOrder:
    """What a leader tells the other ranks of its attention group. An empty order is a heartbeat."""

    phase: Phase | None = None
    rows: list[int] = field(default_factory=list)  # for each attention group
    spans: list[Span] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    taps: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # accepted in the last target pass; commit these first
    stop: bool = False


class Lockstep:
    """Runs one rank's passes together with those of the other ranks.

    `group` joins the ranks of this attention group. `leaders` joins all groups' leaders, and is None on a follower.
    """

    def __init__(self, leaders: Collective | None, group: Collective, models: Mapping[Phase, PhaseModel]) -> None:
        self._leaders = leaders
        self._group = group
        self._models = models
        self._verified = False  # has this step's target pass run here?
        self._unsent_paths: list[list[int]] = []

    def run_target(self, step: Step) -> StepOutput:
        self._verified = True
        return self._run(Phase.TARGET, self._reach(Phase.TARGET, step.rows), step)

    def run_draft(self, step: Step) -> StepOutput:
        if self._verified:
            return self._run(Phase.EXTEND, self._reach(Phase.EXTEND, step.rows), step)
        return self._run(Phase.DRAFT, self._reach(Phase.DRAFT, step.rows), step)

    def note_commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Have the followers commit the last target pass. The paths go with the next order, which saves an exchange."""
        self._unsent_paths = [list(path) for path in paths]

    def end_step(self) -> None:
        """Run the passes that the other leaders still have."""
        self._reach(Phase.END, 0)
        self._verified = False

    def tell(self, order: PassOrder) -> None:
        order.paths = self._unsent_paths
        self._unsent_paths = []
        self._group.share(order, PassOrder)

    def follow(self) -> None:
        """Carry out the leader's orders until it says to stop."""
        verified: list[Span] = []
        while True:
            order = self._group.share(PassOrder(), PassOrder)[0]
            if order.stop:
                return
            if order.paths:
                self._models[Phase.TARGET].executor.commit(verified, order.paths)
            if order.phase == Phase.TARGET:
                verified = order.spans
            if order.phase is not None:
                rows = RankCounts(tuple(order.rows), len(order.rows))
                self._forward(order.phase, rows, Step(order.spans, order.output_rows, order.taps))

    def _reach(self, phase: Phase, rows: int) -> RankCounts:
        """Take part in the other leaders' earlier phases, and return every leader's rows in this one."""
        leaders = self._leaders
        assert leaders is not None
        while True:
            everyone = leaders.gather(np.array([[phase, rows]]), leaders.counts([1] * leaders.size)).tolist()
            earliest = Phase(min(theirs for theirs, _ in everyone))
            counts = leaders.counts(count if theirs == earliest else 0 for theirs, count in everyone)
            if earliest == phase:
                return counts
            self._run(earliest, counts, Step([], []))

    def _run(self, phase: Phase, rows: RankCounts, step: Step) -> StepOutput:
        if phase == Phase.TARGET:
            self.tell(PassOrder(phase, list(rows.counts), list(step.spans), list(step.output_rows), list(step.taps)))
        else:  # a draft's dense layers are on the leader alone, so the followers bring only their experts
            self.tell(PassOrder(phase, list(rows.counts)))
        return self._forward(phase, rows, step)

    def _forward(self, phase: Phase, rows: RankCounts, step: Step) -> StepOutput:
        model = self._models[phase]
        followers = (0,) * (self._group.size - 1)
        by_rank = tuple(count for leader in rows.counts for count in (leader, *followers))
        model.experts.rows = RankCounts(by_rank, rows.ranks * self._group.size)
        if not step.spans:
            step = Step([], [], features=model.no_features)
        return model.executor.forward(step)


class _LockstepExecutor(Executor[Model]):
    """An executor whose passes wait for the other ranks. The runner above it cannot tell."""

    def __init__(self, local: Executor[Model], lockstep: Lockstep) -> None:
        super().__init__(local.model, local.store)
        self._lockstep = lockstep


class DraftInLockstep(_LockstepExecutor):
    def forward(self, step: ModelInput) -> StepOutput:
        assert isinstance(step, Step)  # ranks run under the eager runner
        return self._lockstep.run_draft(step)


class TargetInLockstep(_LockstepExecutor):
    def forward(self, step: ModelInput) -> StepOutput:
        assert isinstance(step, Step)  # ranks run under the eager runner
        return self._lockstep.run_target(step)

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        self._lockstep.note_commit(paths)
        super().commit(spans, paths)
