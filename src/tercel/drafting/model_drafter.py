"""Best-first tree growth with a draft model. Subclasses say how their model reads a node."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tercel.backends.base import Floats
from tercel.core.step import ROOT, Span
from tercel.drafting.base import Drafter
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.forecast import Forecast
from tercel.drafting.planner import Expansion, Round
from tercel.drafting.shape import DraftBuffer, DraftShape
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.sampling.noise import noise_key
from tercel.scheduling.sequence import SequenceState

# The target takes its best token, so a draft's favourite is right more often than its own softmax says.
_SHARPNESS = 1.5


@dataclass(slots=True)
class Scratch:
    """The part of one tree that the draft model has read in this round."""

    index: int  # in the draft buffers
    places: dict[int, int] = field(default_factory=dict)  # node -> its number in the draft's KV; `ROOT` for the root

    @property
    def nodes(self) -> int:
        return max(len(self.places) - 1, 0)


class ModelDrafter(Drafter, ABC):
    reads_chains: bool  # can it read a node in the same pass as the node's parent?

    def __init__(self, executor: Executor[Model], shape: DraftShape, costs: CostCurve, clock: Clock) -> None:
        self.executor = executor
        self.model = executor.model
        self.shape = shape
        self._forecast = Forecast(costs)
        self._clock = clock
        self._parents = DraftBuffer("parents", shape, np.int32)
        self._scratch: dict[DraftTree, Scratch] = {}

    def propose(self, round_: Round) -> None:
        self._scratch = {tree: Scratch(index) for index, tree in enumerate(round_.trees)}
        self._forecast.idle_seconds += round_.plain_seconds
        for _ in range(self.shape.passes):
            offers = [offer for tree in round_.trees for offer in self._offers(tree, round_.least_reach)]
            frontier: dict[DraftTree, list[int]] = {}
            for tree, node, _ in round_.choose(offers, self._forecast) if offers else ():
                frontier.setdefault(tree, []).append(node)
            if not frontier:
                return
            self._read_backlogs(list(frontier))
            self._run_pass(frontier)

    def catch_up(self, seq: SequenceState) -> None:
        """Write the draft's KV for all that the target has computed, so that the sequence's pages can be handed off."""

    @abstractmethod
    def _backlog(self, tree: DraftTree) -> int | None:
        """Tokens before the root that the model has yet to read, or None if it cannot draft for this tree."""

    def _read_backlogs(self, trees: Sequence[DraftTree]) -> None:
        """Read long backlogs, ahead of the pass."""

    @abstractmethod
    def _logits(self, frontier: Mapping[DraftTree, list[int]]) -> Floats:
        """Read the nodes, and return one row for each, in order."""

    def _span(self, tree: DraftTree, nodes: list[int], start: int, run: Sequence[int] = ()) -> Span:
        """Give the nodes their places in the draft's KV, after the run."""
        scratch = self._scratch[tree]
        written = scratch.nodes
        parents = []
        for node in nodes:
            if node:
                parents.append(scratch.places[tree.parents[node]])
            scratch.places[node] = scratch.nodes if node else ROOT
        self._parents.fill(scratch.index, written, parents)
        tokens = self._readable([*run, *(tree.tokens[node] for node in nodes if node)])
        return tree.seq.span(start, len(run), tokens, self._parents[scratch.index][: scratch.nodes].tolist())

    def _readable(self, tokens: list[int]) -> list[int]:
        """The target's vocabulary may be padded further than the draft's."""
        size = self.model.vocab_size
        return tokens if max(tokens, default=0) < size else [token if token < size else 0 for token in tokens]

    def _offers(self, tree: DraftTree, least_reach: float) -> list[Expansion]:
        scratch = self._scratch[tree]
        offers = []
        readable = set(scratch.places)
        if not readable:
            backlog = self._backlog(tree)
            if backlog is None:
                return []
            offers.append(Expansion(tree, 0, backlog))
            if not self.reads_chains:
                return offers
            readable.add(0)
        room = min(self.shape.width, min(self.shape.scratch_slots, tree.draft_slots) - scratch.nodes)
        for node in tree.best(len(tree.tokens)):
            if len(offers) >= room or tree.reach[node] < least_reach:
                break
            if node not in readable and tree.parents[node] in readable and tree.depths[node] < tree.max_depth:
                offers.append(Expansion(tree, node))
                if self.reads_chains:
                    readable.add(node)
        return offers

    def _run_pass(self, frontier: Mapping[DraftTree, list[int]]) -> None:
        started = self._clock()
        expanded = [(tree, node) for tree, nodes in frontier.items() for node in nodes]
        backlog = sum(self._backlog(tree) or 0 for tree, node in expanded if node == 0)
        temperatures = [tree.seq.request.sampling.temperature for tree, _ in expanded]
        # Ranking under the target's own noise keeps acceptance high at any temperature.
        keys = [
            noise_key(tree.seq.seed, tree.seq.request.choice, len(tree.seq.tokens) + tree.depths[node])
            for tree, node in expanded
        ]
        logits = self._logits(frontier)
        tokens, probabilities = self.model.backend.rank_drafts(
            logits, min(self.shape.width, logits.shape[1]), temperatures, keys, _SHARPNESS, self.model.token_ids
        )
        chances = []
        for (tree, node), candidates, claims in zip(expanded, tokens, probabilities, strict=True):
            opinion = {token: claim for token, claim in zip(candidates, claims, strict=True) if claim >= 0}  # not NaN
            tree.grow(node, opinion, "model")
            chances += [tree.chances[tree.children[node][token]] for token in opinion]
        self._forecast.record(chances, len(expanded))
        context = sum(tree.seq.computed for tree in frontier)
        rows = len(expanded) + backlog
        self._forecast.costs.observe(rows, context, rows * context / len(frontier), self._clock() - started)
