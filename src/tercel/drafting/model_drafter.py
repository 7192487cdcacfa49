"""Best-first tree growth on the host, for any drafting algorithm that has a model."""

from collections.abc import Mapping, Sequence

from tercel.backends.base import Floats, Tensor
from tercel.core.step import MAX_TREE_NODES, ROOT
from tercel.drafting.algorithms.base import Draft
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.drafting.costs import Clock, CostCurve
from tercel.drafting.forecast import Forecast
from tercel.drafting.host_rows import HostFrontier, HostRows, Scratch
from tercel.drafting.lazy_cache import LazyCache
from tercel.drafting.ranking import rank_children
from tercel.drafting.rounds import DraftRound, Expansion
from tercel.drafting.shape import DraftBuffer, DraftShape
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState

_TYPICAL_READ = 256  # tokens
_IDLE_ROUNDS = 8  # a head that has been idle for this many rounds computes its states only once in this many


class ModelDrafter(Drafter):
    """Offers the round the likeliest nodes that it could expand, and runs a pass over those that the round chooses."""

    def __init__(
        self, draft: Draft, executor: Executor[Model], shape: DraftShape, costs: CostCurve, clock: Clock
    ) -> None:
        self.executor = executor
        self.model = executor.model
        self.needs = DraftNeeds(shape.scratch_slots, draft.taps)
        self._draft = draft
        self._shape = shape
        self._forecast = Forecast(costs)
        self._clock = clock
        store = executor.store
        is_lazy = any(store.shape.groups[group].lazy for group in store.groups)
        self._lazy_cache = LazyCache(draft, executor) if is_lazy else None
        # A node that reads its parent's state cannot share a pass with that parent.
        self._has_states = draft.state_width is not None
        self._request_states: dict[SequenceState, Floats] = {}
        self._parents = DraftBuffer("parents", shape)
        self._scratch: dict[DraftTree, Scratch] = {}

    def propose(self, round_: DraftRound) -> None:
        self._scratch = {tree: Scratch(index) for index, tree in enumerate(round_.trees)}
        self._forecast.idle_seconds += round_.plain_seconds
        self._forecast.idle_rounds += 1
        if self._lazy_cache:
            self._lazy_cache.open_round(round_.trees, self._readable_tokens(round_))
        for _ in range(self._shape.passes):
            offers = [offer for tree in round_.trees for offer in self._offers(tree, round_.least_probability)]
            chosen = round_.choose(offers, self._forecast) if offers else []
            if self._lazy_cache:
                self._lazy_cache.prepare_roots([tree for tree, node, _ in chosen if node == 0], self._scratch)
                chosen = [offer for offer in chosen if offer.tree.seq not in self._lazy_cache.behind]
            if not chosen:
                break
            frontier: dict[DraftTree, list[int]] = {}
            for tree, node, _ in chosen:
                frontier.setdefault(tree, []).append(node)
            for tree, nodes in frontier.items():
                self._place(tree, nodes)
            self._run_pass(frontier)
        if self._lazy_cache:
            # Charged as read, not as offered: requests may share a prompt, or end before it is read.
            for tokens in self._lazy_cache.reads:
                round_.charge_reading(self._forecast.reading_seconds(tokens))

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Run draft-extend now, since the target's features are gone after this step. A lazy draft only commits."""
        if self._lazy_cache:
            self._lazy_cache.commit(outcomes, self._scratch)
        else:
            self._extend(outcomes, features)
        self._scratch = {}

    def catch_up(self, seq: SequenceState) -> None:
        if self._lazy_cache:
            self._lazy_cache.catch_up(seq)

    def release(self, seq: SequenceState) -> None:
        self._request_states.pop(seq, None)
        if self._lazy_cache:
            self._lazy_cache.behind.discard(seq)

    def _extend(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Run draft-extend. An idle head must still write its KV, but in most steps does not compute its states."""
        decoding = [outcome.seq for outcome in outcomes if outcome.seq.decoding]
        idle_rounds = self._forecast.idle_rounds
        may_draft_next = idle_rounds < _IDLE_ROUNDS or idle_rounds % _IDLE_ROUNDS == 0
        with_states = may_draft_next and any(seq.request.speculate for seq in decoding)
        states = self._draft.extend(HostRows(self.executor, outcomes, features, with_states))
        if not with_states:
            for seq in decoding:
                self._request_states.pop(seq, None)  # the state is stale, and without one the request is not drafted
        elif states is not None:
            for seq, state in zip(decoding, self.model.backend.to_numpy(states), strict=True):
                self._request_states[seq] = state.copy()

    def _readable_tokens(self, round_: DraftRound) -> float:
        """How many backlog tokens the round has time for. The minimum ensures that a backlog does not grow."""
        context = max((tree.seq.computed for tree in round_.trees), default=0) // 2
        seconds = self._forecast.costs.seconds(_TYPICAL_READ, context, _TYPICAL_READ * context)
        return max(round_.backlog_seconds / seconds * _TYPICAL_READ, MAX_TREE_NODES)

    def _offers(self, tree: DraftTree, least_probability: float) -> list[Expansion]:
        """The tree's nodes that the next pass could expand, best first."""
        if self._lazy_cache and tree.seq in self._lazy_cache.behind:
            return []
        scratch = self._scratch[tree]
        offers = []
        readable = set(scratch.places)
        if not readable:
            if self._has_states:
                return [Expansion(tree, 0)] if tree.seq in self._request_states else []
            offers.append(Expansion(tree, 0, self._lazy_cache.backlog(tree.seq) if self._lazy_cache else 0))
            readable.add(0)
        free_slots = min(self.needs.scratch_slots, tree.draft_slots) - len(scratch.parents)
        room = min(self._shape.width, free_slots)
        for node in tree.best(len(tree.tokens)):
            if len(offers) >= room or tree.path_probabilities[node] < least_probability:
                break
            if node not in readable and tree.parents[node] in readable and tree.depths[node] < tree.max_depth:
                offers.append(Expansion(tree, node))
                if not self._has_states:
                    readable.add(node)
        return offers

    def _place(self, tree: DraftTree, nodes: list[int]) -> None:
        """Give the nodes their places in the draft's KV. A root also gets its request's state."""
        scratch = self._scratch[tree]
        if nodes[0] == 0:
            nodes = nodes[1:]
            scratch.places[0] = ROOT
            if self._has_states:
                scratch.states = dict.fromkeys((ROOT, 0), self._request_states[tree.seq])
        if nodes:
            written = len(scratch.parents)
            scratch.places.update(zip(nodes, range(written, written + len(nodes)), strict=True))
            parents = [scratch.places[tree.parents[node]] for node in nodes]
            scratch.parents = self._parents.fill(scratch.index, written, parents)

    def _run_pass(self, frontier: Mapping[DraftTree, list[int]]) -> None:
        """Expand the nodes, add their children to the trees, and tell the forecast what that cost and brought."""
        started = self._clock()
        logits = self._logits(frontier)
        expanded = []
        parents = []
        backlog = 0
        context = 0
        for tree, nodes in frontier.items():
            seq = tree.seq
            context += seq.computed
            if nodes[0] == 0:
                backlog += self._scratch[tree].backlog
            for node in nodes:
                expanded.append((tree, node))
                parents.append((seq, tree.depths[node]))
        opinions = rank_children(self.model.backend, logits, parents, self._shape.width, self.model.token_ids)
        probabilities = []
        for (tree, node), opinion in zip(expanded, opinions, strict=True):
            tree.grow(node, opinion, "model")
            probabilities += [tree.conditional_probabilities[tree.children[node][token]] for token in opinion]
        self._forecast.record(probabilities, len(expanded))
        rows = len(expanded) + backlog
        self._forecast.costs.observe(rows, context, rows * context / len(frontier), self._clock() - started)

    def _logits(self, frontier: Mapping[DraftTree, list[int]]) -> Floats:
        """The draft's logits after each of the nodes, in order."""
        return self.model.logits(self._draft.expand(HostFrontier(self.executor, frontier, self._scratch)))
