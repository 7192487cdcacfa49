"""Keeps ranks in the same pass, whatever each has to do.

A step has phases: draft passes, the target's pass, draft-extend. Before each pass the leaders tell each other their
phase and their rows. The earliest phase runs, and a leader that is past it, or idle, runs it with an empty step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from tercel.backends.base import Tensor
from tercel.core.step import Span, Step
from tercel.distributed.collective import Collective
from tercel.distributed.experts import SharedExperts
from tercel.distributed.layout import RankCounts
from tercel.models.base import Model, StepOutput


class Phase(IntEnum):
    DRAFT = 0
    TARGET = 1
    EXTEND = 2
    END = 3


@dataclass(slots=True)
class Party:
    """One model's part in the phases."""

    model: Model
    experts: SharedExperts
    no_features: Tensor | None = None  # what an empty step gives a head


@dataclass(slots=True)
class Order:
    """What a leader tells the other ranks of its attention group. An empty one says that it is still there."""

    phase: Phase | None = None
    rows: list[int] = field(default_factory=list)  # for each group
    spans: list[Span] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    taps: list[int] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)
    stop: bool = False


class Lockstep:
    def __init__(self, leaders: Collective | None, group: Collective, parties: Mapping[Phase, Party]) -> None:
        self._leaders = leaders
        self._group = group
        self._parties = parties
        self._verified = False  # has this step's target pass run here?

    def run_target(self, step: Step) -> StepOutput:
        self._verified = True
        return self._run(Phase.TARGET, self._reach(Phase.TARGET, step.rows), step)

    def run_draft(self, step: Step) -> StepOutput:
        if self._verified:
            return self._run(Phase.EXTEND, self._reach(Phase.EXTEND, step.rows), step)
        return self._run(Phase.DRAFT, self._reach(Phase.DRAFT, step.rows), step)

    def end_step(self) -> None:
        """Run the passes that the others still have."""
        self._reach(Phase.END, 0)
        self._verified = False

    def tell(self, order: Order) -> None:
        self._group.share(order, Order)

    def follow(self) -> None:
        """The life of a rank that does not lead."""
        while not (order := self._group.share(Order(), Order)[0]).stop:
            if order.moves:
                self._parties[Phase.TARGET].model.move_kv(*zip(*order.moves, strict=True))
            if order.phase is not None:
                rows = RankCounts(tuple(order.rows), len(order.rows))
                self._forward(order.phase, rows, Step(order.spans, order.output_rows, order.taps))

    def _reach(self, phase: Phase, rows: int) -> RankCounts:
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
        order = Order(phase, list(rows.counts))
        if phase == Phase.TARGET:  # a draft's dense layers are on the leader alone, so the others bring only experts
            order.spans = list(step.spans)
            order.output_rows = list(step.output_rows)
            order.taps = list(step.taps)
        self.tell(order)
        return self._forward(phase, rows, step)

    def _forward(self, phase: Phase, rows: RankCounts, step: Step) -> StepOutput:
        party = self._parties[phase]
        others = (0,) * (self._group.size - 1)
        by_rank = tuple(count for leader in rows.counts for count in (leader, *others))
        party.experts.rows = RankCounts(by_rank, rows.ranks * self._group.size)
        if not step.spans:
            step = Step([], [], features=party.no_features)
        return party.model.forward(step)


class _InLockstep:
    """A `Model` whose passes wait for the other ranks. The engine above it cannot tell."""

    def __init__(self, model: Model, lockstep: Lockstep) -> None:
        self._model = model
        self._lockstep = lockstep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class DraftInLockstep(_InLockstep):
    def forward(self, step: Step) -> StepOutput:
        return self._lockstep.run_draft(step)


class TargetInLockstep(_InLockstep):
    def forward(self, step: Step) -> StepOutput:
        return self._lockstep.run_target(step)

    def move_kv(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._lockstep.tell(Order(moves=list(zip(sources, targets, strict=True))))
        self._model.move_kv(sources, targets)
