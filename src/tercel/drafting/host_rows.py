"""A draft model's passes, with rows that the host lays out. `runner/graph/drafting.py` has the GPU's versions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tercel.backends.base import Floats, Tensor
from tercel.core.step import ROOT, Step
from tercel.drafting.algorithms.base import Fuse
from tercel.drafting.base import Outcome
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model, StepOutput
from tercel.models.executor import Executor


@dataclass(slots=True)
class Scratch:
    """The part of one tree that the draft model has read in this round."""

    index: int  # in the draft buffers
    backlog: int = 0  # tokens before the root that the root's pass must read too
    places: dict[int, int] = field(default_factory=dict)  # node -> its number in the draft's KV; `ROOT` for the root
    parents: Sequence[int] = ()  # of the nodes in the draft's KV, which leaves out the root
    states: dict[int, Floats] = field(default_factory=dict)  # by node


class HostRows:
    """The `CommittedRows` of some outcomes. The last rows are those of the sequences that are decoding.

    Without `with_states`, a pass writes KV and returns no rows.
    """

    def __init__(
        self, executor: Executor[Model], outcomes: Sequence[Outcome], features: Tensor | None, with_states: bool = True
    ) -> None:
        self._executor = executor
        self._outcomes = outcomes
        self._features = features
        self._with_states = with_states

    def forward(self, lookahead: int, fuse: Fuse | None = None) -> Tensor:
        model = self._executor.model
        spans = []
        target_rows = list[int]()
        last_rows = []
        for outcome in self._outcomes:
            seq = outcome.seq
            first = outcome.start + lookahead
            tokens = _readable(seq.tokens[first : first + len(outcome.rows)], model.vocab_size)
            spans.append(seq.span(outcome.start, len(tokens), tokens))
            target_rows += outcome.rows[: len(tokens)]
            if fuse and seq.decoding and self._with_states:
                last_rows.append(len(target_rows) - 1)
        states = fuse(model.backend.take(self._tapped(), target_rows)) if fuse else None
        hidden = self._executor.forward(Step(spans, last_rows, features=states)).hidden
        self._executor.commit(spans, [()] * len(spans))
        return hidden

    def last_features(self) -> Tensor:
        last_rows = [outcome.rows[-1] for outcome in self._outcomes if outcome.seq.decoding]
        return self._executor.model.backend.take(self._tapped(), last_rows)

    def _tapped(self) -> Tensor:
        assert self._features is not None, "the draft reads the target's features, but taps no layer"
        return self._features


class HostFrontier:
    """A `Frontier` of any nodes of any trees. A tree's root comes first, and every node has its place in `scratch`."""

    def __init__(
        self, executor: Executor[Model], nodes: Mapping[DraftTree, list[int]], scratch: Mapping[DraftTree, Scratch]
    ) -> None:
        self._executor = executor
        self._backend = executor.model.backend
        self._nodes = nodes
        self._scratch = scratch

    def forward(self, lookahead: int, states: Tensor | None = None) -> StepOutput:
        spans = []
        output_rows = list[int]()
        rows = 0
        for tree, nodes in self._nodes.items():
            seq = tree.seq
            scratch = self._scratch[tree]
            run = scratch.backlog + 1 if nodes[0] == 0 else 0  # it ends with the root
            first = len(seq.tokens) - run
            tokens = seq.tokens[first:] + [tree.tokens[node] for node in nodes if node]
            tokens = _readable(tokens, self._executor.model.vocab_size)
            spans.append(seq.span(first - lookahead, run, tokens, scratch.parents))
            rows += len(tokens)
            output_rows += range(rows - len(nodes), rows)
        return self._executor.forward(Step(spans, output_rows, features=states))

    def forward_at_root(self, states: Tensor) -> StepOutput:
        spans = [
            tree.seq.span(tree.seq.computed, 0, [tree.tokens[node] for node in nodes], [ROOT] * len(nodes))
            for tree, nodes in self._nodes.items()
        ]
        return self._executor.forward(Step(spans, range(states.shape[0]), features=states))

    def without_roots(self) -> "HostFrontier | None":
        # A draft with states gets a root in a pass of its own.
        deeper = {tree: nodes for tree, nodes in self._nodes.items() if nodes != [0]}
        return HostFrontier(self._executor, deeper, self._scratch) if deeper else None

    def parent_states(self) -> Tensor:
        scratch = self._scratch
        rows = [scratch[tree].states[tree.parents[node]] for tree, nodes in self._nodes.items() for node in nodes]
        return self._backend.from_numpy(np.array(rows))

    def keep(self, states: Tensor) -> None:
        rows = iter(self._backend.to_numpy(states))
        for tree, nodes in self._nodes.items():
            self._scratch[tree].states.update(zip(nodes, rows, strict=False))

    def states(self) -> Tensor:
        rows = [self._scratch[tree].states[node] for tree, nodes in self._nodes.items() for node in nodes]
        return self._backend.from_numpy(np.array(rows))


def _readable(tokens: list[int], vocab_size: int) -> list[int]:
    """Replace the tokens that the draft lacks with 0. The target's vocabulary may have more padding."""
    if tokens and max(tokens) >= vocab_size:
        return [token if token < vocab_size else 0 for token in tokens]
    return tokens
