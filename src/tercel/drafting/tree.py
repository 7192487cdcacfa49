"""The candidates for one request in one round. Several drafters may grow the same tree."""

from bisect import bisect
from collections.abc import Hashable, Mapping, Sequence

from tercel.core.step import ROOT
from tercel.drafting.calibration import Calibration, Claim
from tercel.scheduling.sequence import SequenceState

# Claims are calibrated in groups: by the band of their probability, and by that of what earlier sources claimed.
_CLAIM_BANDS = (0.001, 0.02, 0.06, 0.15, 0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_EARLIER_BANDS = (0.0, 0.25, 0.55, 0.85)


class DraftTree:
    """A tree as parallel lists. Node 0 is the root, the request's last token. A node's number is above its parent's."""

    def __init__(self, seq: SequenceState, draft_slots: int, max_depth: int, calibration: Calibration) -> None:
        self.seq = seq
        self.draft_slots = draft_slots
        self.max_depth = min(max_depth, seq.remaining - 1)  # the token after a path needs room too
        self.tokens = [seq.tokens[-1]]
        self.parents = [ROOT]
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]  # by token
        self.conditional_probabilities = [1.0]  # that a node is accepted, if its parent is
        self.path_probabilities = [1.0]  # that a node is accepted
        self.verified: list[int] = []  # the nodes that get a row, in order
        self.came_true: list[int] = []  # the nodes that saved a token, or would have with a row
        self._claims = [Claim(None, None, 1.0)]
        self._calibration = calibration

    def grow(self, parent: int, opinion: Mapping[int, float], source: Hashable) -> None:
        """Add one source's probabilities for the token after `parent`, and calibrate them.

        If another source has already given `parent` children, the claims that agree with that source and those that
        disagree are calibrated separately.
        """
        children = self.children[parent]
        conditional = self.conditional_probabilities
        earlier = {token: conditional[child] for token, child in children.items()}
        rivals = sum(earlier.values())
        for token in {**opinion, **earlier}:
            said = opinion.get(token, 0.0)
            band = bisect(_CLAIM_BANDS, said)
            if token in earlier:
                before = earlier[token]
                claim = Claim(source, (band, bisect(_EARLIER_BANDS, before)), said + (1 - said) * before / 2)
            else:
                claim = Claim(source, (band, -bisect(_EARLIER_BANDS, rivals) if earlier else 0), said)
                self._add(parent, token)
            self._claims[children[token]] = claim
            conditional[children[token]] = self._calibration.correct(claim)
        total = max(sum(map(conditional.__getitem__, children.values())), 1.0)
        for child in children.values():
            conditional[child] /= total
        self._spread(parent)

    def uncovered(self, node: int) -> float:
        """The probability that this node is accepted and its best child is not, which is what expanding it could gain.

        The other children are ignored, since a draft model that picks the right one among them saves the others' rows.
        """
        best = max(map(self.conditional_probabilities.__getitem__, self.children[node].values()), default=0.0)
        return self.path_probabilities[node] * (1 - best)

    def best(self, count: int) -> list[int]:
        """The likeliest nodes, best first. Any prefix of the result is a tree, because ties keep parents first."""
        return sorted(range(1, len(self.tokens)), key=self.path_probabilities.__getitem__, reverse=True)[:count]

    def verified_parents(self) -> list[int]:
        """The parents of the verified nodes, as `Span.parents` numbers them."""
        index = {0: ROOT} | {node: index for index, node in enumerate(self.verified)}
        return [index[self.parents[node]] for node in self.verified]

    def learn(self, tokens: Sequence[int]) -> None:
        """Score the candidates against the tokens that really followed the root, candidates without a row too."""
        node = 0
        for token in tokens:
            for candidate, child in self.children[node].items():
                self._calibration.record(self._claims[child], candidate == token)
            if token not in self.children[node]:
                return
            node = self.children[node][token]
            self.came_true.append(node)
        if node in self.verified:  # the step ended here, as at a stop token, so this node's row brought nothing
            self.came_true.pop()

    def _add(self, parent: int, token: int) -> None:
        self.children[parent][token] = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.children.append({})
        self.conditional_probabilities.append(0.0)
        self.path_probabilities.append(0.0)
        self._claims.append(self._claims[0])

    def _spread(self, parent: int) -> None:
        """Work out the path probabilities below `parent` again."""
        for child in self.children[parent].values():
            self.path_probabilities[child] = self.path_probabilities[parent] * self.conditional_probabilities[child]
            if self.children[child]:
                self._spread(child)
