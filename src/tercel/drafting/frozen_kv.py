"""Drafting with a head that attends to the target's KV, and writes none.

Every node of a round sits at the root's position and sees only the committed tokens. What came between the root and a
node reaches it through its parent's state alone. So there is no draft-extend, and a resting drafter costs nothing.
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
from tercel.models.base import FrozenHead
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState


class FrozenKvDrafter(ModelDrafter):
    reads_chains = False  # a node's input is its parent's output

    def __init__(
        self, head: Executor[FrozenHead], state_width: int, shape: DraftShape, costs: CostCurve, clock: Clock
    ) -> None:
        super().__init__(head, shape, costs, clock)
        # Unigram keys would do, but SGLang and Dynamo take this algorithm's workers to have bigram keys.
        self.needs = DraftNeeds(shape.scratch_slots, head.model.taps, BIGRAM)
        self._states = DraftBuffer("states", shape, np.float32, (state_width,))  # the root's, then by place
        self._target_states: dict[SequenceState, Floats] = {}  # at the last committed token

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        assert features is not None
        ops = self.model.backend
        decoding = [outcome for outcome in outcomes if outcome.seq.decoding]
        states = ops.to_numpy(ops.take(features, [outcome.rows[-1] for outcome in decoding]))
        for outcome, state in zip(decoding, states, strict=True):
            self._target_states[outcome.seq] = state.copy()

    def release(self, seq: SequenceState) -> None:
        self._target_states.pop(seq, None)

    def _backlog(self, tree: DraftTree) -> int | None:
        return 0 if tree.seq in self._target_states else None

    def _logits(self, frontier: Mapping[DraftTree, list[int]]) -> Floats:
        ops = self.model.backend
        spans = []
        inputs = []
        for tree, nodes in frontier.items():
            spans.append(
                tree.seq.span(tree.seq.computed, 0, [tree.tokens[node] for node in nodes], [ROOT] * len(nodes))
            )
            inputs += [self._input(tree, node) for node in nodes]
        hidden, states = self.executor.forward(
            Step(spans, range(len(inputs)), features=ops.from_numpy(np.stack(inputs)))
        )
        assert states is not None
        outputs = ops.to_numpy(states)
        for tree, nodes in frontier.items():
            scratch = self._scratch[tree]
            self._states.fill(scratch.index, len(scratch.places), outputs[: len(nodes)])
            outputs = outputs[len(nodes) :]
            for node in nodes:
                scratch.places[node] = scratch.nodes if node else ROOT
        return self.model.logits(hidden)

    def _input(self, tree: DraftTree, node: int) -> Floats:
        if node == 0:
            return self._target_states[tree.seq]
        scratch = self._scratch[tree]
        state: Floats = self._states[scratch.index][scratch.places[tree.parents[node]] - ROOT]
        return state
