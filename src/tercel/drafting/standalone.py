"""Drafting with an ordinary smaller model."""

from collections.abc import Mapping, Sequence

from tercel.backends.base import Floats, Tensor
from tercel.core.step import Step
from tercel.drafting.base import DraftNeeds, Outcome
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState

_BACKLOG_IN_PASS = 16  # a longer one gets passes of its own
_CATCH_UP_CHUNK = 512


class StandaloneDrafter(ModelDrafter):
    """It reads a request's text only when it is about to draft for it, so a resting drafter costs nothing."""

    reads_chains = True

    def __init__(self, executor: Executor[Model], shape: DraftShape, costs: CostCurve, clock: Clock) -> None:
        super().__init__(executor, shape, costs, clock)
        self._groups = executor.store.groups
        self.needs = DraftNeeds(scratch_slots=shape.scratch_slots)

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Keep the KV of accepted nodes that the draft has already read."""
        spans = []
        paths = []
        for outcome in outcomes:
            scratch = self._scratch.get(outcome.tree) if outcome.tree else None
            if scratch and scratch.places:
                lease = outcome.seq.lease
                start = lease.written(self._groups)
                spans.append(outcome.seq.span(start, 0, ()))
                paths.append([scratch.places[node] for node in outcome.path if node in scratch.places])
                lease.mark_written(self._groups, start + len(paths[-1]))
        self.executor.commit(spans, paths)

    def release(self, seq: SequenceState) -> None:
        """Its progress lives in the sequence's lease."""

    def catch_up(self, seq: SequenceState) -> None:
        self._read_backlog(seq, leave=0)

    def _backlog(self, tree: DraftTree) -> int:
        return self._unread(tree.seq)

    def _read_backlogs(self, trees: Sequence[DraftTree]) -> None:
        for tree in trees:
            self._read_backlog(tree.seq, leave=_BACKLOG_IN_PASS)

    def _read_backlog(self, seq: SequenceState, leave: int) -> None:
        while self._unread(seq) > leave:
            start = seq.lease.written(self._groups)
            run = self._readable(seq.tokens[start : min(start + _CATCH_UP_CHUNK, seq.computed)])
            spans = [seq.span(start, len(run), run)]
            self.executor.forward(Step(spans, output_rows=()))
            self.executor.commit(spans, [()])
            seq.lease.mark_written(self._groups, start + len(run))

    def _logits(self, frontier: Mapping[DraftTree, list[int]]) -> Floats:
        spans = []
        output_rows = list[int]()
        rows = 0
        for tree, nodes in frontier.items():
            seq = tree.seq
            start = tree.seq.lease.written(self._groups)
            spans.append(self._span(tree, nodes, start, seq.tokens[start:]))  # the first run ends with the root
            seq.lease.mark_written(self._groups, len(seq.tokens))
            rows += len(spans[-1].tokens)
            output_rows += range(rows - len(nodes), rows)
        return self.model.logits(self.executor.forward(Step(spans, output_rows)).hidden)

    def _unread(self, seq: SequenceState) -> int:
        return seq.computed - seq.lease.written(self._groups)
