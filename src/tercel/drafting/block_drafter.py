"""Tree growth on the host from a block drafter's one pass."""

from collections.abc import Sequence
from dataclasses import replace

from tercel.backends.base import Tensor
from tercel.cache.store import CacheStore
from tercel.drafting.algorithms.dflash import BlockDraft
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.drafting.block_scores import BlockScores
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.forecast import Forecast
from tercel.drafting.host_rows import HostRows
from tercel.drafting.rounds import DraftRound, Expansion
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.dflash.links import MarkovHead
from tercel.models.executor import Executor

_HOPED_ACCEPTANCE = 0.8  # the assumed chance that a draft is accepted if its parent is, until that is measured
# A mask does not see the drafts before it, so claims are calibrated for each depth. Deeper ones share the last entry.
_CALIBRATED_DEPTHS = 4
_TIMED_BLOCKS = (1, 2, 4)
_TIMED_CONTEXT = 1024


class BlockDrafter(Drafter):
    """Offers each tree's root for expansion. In the forecast, a whole block counts as one row and one expansion."""

    def __init__(
        self, draft: BlockDraft, executor: Executor[Model], shape: DraftShape, costs: CostCurve, clock: Clock
    ) -> None:
        self.executor = executor
        self.model = draft.model
        self.needs = DraftNeeds(draft.slots, draft.taps)
        self._draft = draft
        self._shape = shape
        self._clock = clock
        self._forecast = Forecast(costs, [_HOPED_ACCEPTANCE ** (depth + 1) for depth in range(self.model.drafts)], 1)
        self._drafted: dict[DraftTree, list[int]] = {}  # the nodes of this step's blocks

    def propose(self, round_: DraftRound) -> None:
        self._forecast.idle_seconds += round_.plain_seconds
        offers = [Expansion(tree, 0) for tree in round_.trees if tree.draft_slots >= self._draft.slots]
        trees = [offer.tree for offer in round_.choose(offers, self._forecast)] if offers else []
        if not trees:
            return
        started = self._clock()
        scores = BlockScores(self.model, [tree.seq for tree in trees], self._predict(trees), self._shape.width)
        self._drafted = self._grow(trees, scores, round_.least_probability)
        context = sum(tree.seq.computed for tree in trees)
        self._forecast.costs.observe(len(trees), context, context, self._clock() - started)

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Write the draft's KV, even while it is idle, since the target's features are gone after this step."""
        self._draft.extend(HostRows(self.executor, outcomes, features))
        if blocks := [outcome for outcome in outcomes if outcome.tree in self._drafted]:
            self._forecast.record([value for outcome in blocks for value in self._worth(outcome)], len(blocks))
        self._drafted = {}

    def _predict(self, trees: Sequence[DraftTree]) -> Tensor:
        size = self.model.block_size
        blocks = [tree.seq.span(tree.seq.computed, size, self.model.block(tree.tokens[0])) for tree in trees]
        return self._draft.predict(self.executor.store, blocks)

    def _grow(
        self, trees: Sequence[DraftTree], scores: BlockScores, least_probability: float
    ) -> dict[DraftTree, list[int]]:
        """Grow the trees level by level, from other drafters' nodes too. Return the nodes that the block proposed."""
        drafted: dict[DraftTree, list[int]] = {tree: [] for tree in trees}
        for depth in range(self.model.drafts):
            expanded = []
            parents = {}
            for index, tree in enumerate(trees):
                if nodes := self._level(tree, depth, least_probability):
                    expanded += [(tree, node) for node in nodes]
                    parents[index * self.model.drafts + depth] = [tree.tokens[node] for node in nodes]
            if not expanded:
                break
            for (tree, node), opinion in zip(expanded, scores.children(parents), strict=True):
                tree.grow(node, opinion, ("block", min(depth, _CALIBRATED_DEPTHS)))
                drafted[tree] += [tree.children[node][token] for token in opinion]
        return drafted

    def _level(self, tree: DraftTree, depth: int, least_probability: float) -> list[int]:
        """The likeliest nodes at this depth whose children could get a row."""
        if depth >= tree.max_depth:
            return []
        if depth == 0:
            return [0]
        nodes = [node for node in tree.best(self._shape.nodes - 1) if tree.depths[node] == depth]
        return [node for node in nodes[: self._shape.width] if tree.path_probabilities[node] >= least_probability]

    def _worth(self, outcome: Outcome) -> list[float]:
        """What a block brought, for the forecast: nothing if it missed the next token, or else its path probabilities.

        Those are conditional on a hit at depth 1. Calibrated claims alone would have the same mean, but would keep a
        useless drafter running until the calibration had caught up.
        """
        tree = outcome.tree
        assert tree is not None
        nodes = self._drafted[tree]
        first = {tree.tokens[node]: tree.path_probabilities[node] for node in nodes if tree.depths[node] == 1}
        following = outcome.seq.tokens[outcome.start + 1 :]  # empty if the request failed in this step
        if not (following and first.get(following[0])):
            return []
        # Count only as many nodes as a chain has, since the forecast would price further rows too low.
        best = sorted((tree.path_probabilities[node] for node in nodes), reverse=True)[: self.model.drafts]
        return [min(probability / sum(first.values()), 1.0) for probability in best]


def measure_block_costs(draft: BlockDraft, store: CacheStore, clock: Clock) -> CostCurve:
    """Time passes by their number of blocks. They write to page 0, so call this before the pool is in use."""
    model = draft.model

    def time_pass(blocks: int, context: int = 0) -> float:
        room = store.probe_span(context, [0] * (1 + draft.slots))
        span = replace(room, run=model.block_size, tokens=model.block(0))
        started = clock()
        hidden = draft.predict(store, [span] * blocks)
        model.logits(hidden)
        if isinstance(model.link, MarkovHead):  # it reads a matrix as tall as the vocabulary at every level
            for _ in range(model.drafts):
                model.link.bias(model.backend.take(hidden, range(blocks)), [0] * blocks)
        return max(clock() - started, 1e-9)

    time_pass(1)  # warms up
    seconds = {blocks: time_pass(blocks) for blocks in _TIMED_BLOCKS}
    attention = max(time_pass(1, _TIMED_CONTEXT) - seconds[1], 0.0)
    return CostCurve(seconds, read=0.0, pair=attention / _TIMED_CONTEXT)
