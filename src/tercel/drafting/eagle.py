"""Drafting with an EAGLE head, which reads the target's hidden states.

The head's slot i is computed from the target's state at i and token i + 1. So its KV is one token ahead in content, a
page is reusable only if the token after it matches too, and the root has been read before a round starts.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tercel.backends.base import Floats, Tensor
from tercel.cache.keys import BIGRAM
from tercel.core.step import ROOT, Step
from tercel.drafting.base import DraftNeeds, Outcome
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.model_drafter import ModelDrafter
from tercel.drafting.shape import DraftBuffer, DraftShape
from tercel.drafting.tree import DraftTree
from tercel.models.base import FeatureHead
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState


class EagleDrafter(ModelDrafter):
    reads_chains = False  # a node's input is its parent's output
    model: FeatureHead

    def __init__(
        self, head: Executor[FeatureHead], state_width: int, shape: DraftShape, costs: CostCurve, clock: Clock
    ) -> None:
        super().__init__(head, shape, costs, clock)
        self.needs = DraftNeeds(shape.scratch_slots, head.model.taps, BIGRAM)
        self._states = DraftBuffer("states", shape, np.float32, (state_width,))
        self._root_states: dict[SequenceState, Floats] = {}

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Draft-extend: write the KV of every committed row now, since the target's states are gone after this."""
        spans = []
        rows = list[int]()
        last_rows = {}
        for outcome in outcomes:
            seq = outcome.seq
            start = outcome.start
            following = seq.tokens[start + 1 : start + 1 + len(outcome.rows)]
            spans.append(seq.span(start, len(following), following))
            rows += outcome.rows[: len(following)]
            if seq.decoding:
                last_rows[seq] = len(rows) - 1
        ops = self.model.backend
        assert features is not None
        states = self.model.fuse(ops.take(features, rows))
        hidden = self.executor.forward(Step(spans, list(last_rows.values()), features=states)).hidden
        self.executor.commit(spans, [()] * len(spans))
        for seq, state in zip(last_rows, ops.to_numpy(hidden), strict=True):
            self._root_states[seq] = state.copy()

    def release(self, seq: SequenceState) -> None:
        self._root_states.pop(seq, None)

    def _backlog(self, tree: DraftTree) -> int | None:
        return 0 if tree.seq in self._root_states else None

    def _logits(self, frontier: Mapping[DraftTree, list[int]]) -> Floats:
        ops = self.model.backend
        spans = []
        inputs = []
        for tree, nodes in frontier.items():
            if nodes != [0]:
                spans.append(self._span(tree, nodes, start=tree.seq.computed))
                inputs += [self._state(tree, tree.parents[node]) for node in nodes]
            else:
                self._scratch[tree].places[0] = ROOT
        if spans:
            step = Step(spans, range(len(inputs)), features=ops.from_numpy(np.stack(inputs)))
            self._keep(frontier, ops.to_numpy(self.executor.forward(step).hidden))
        states = [self._state(tree, node) for tree, nodes in frontier.items() for node in nodes]
        return self.model.logits(ops.from_numpy(np.stack(states)))

    def _keep(self, frontier: Mapping[DraftTree, list[int]], outputs: Floats) -> None:
        for tree, nodes in frontier.items():
            if nodes != [0]:
                scratch = self._scratch[tree]
                self._states.fill(scratch.index, scratch.places[nodes[0]], outputs[: len(nodes)])
                outputs = outputs[len(nodes) :]

    def _state(self, tree: DraftTree, node: int) -> Floats:
        scratch = self._scratch[tree]
        return self._states[scratch.index][scratch.places[node]] if node else self._root_states[tree.seq]
