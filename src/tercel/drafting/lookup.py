"""Drafters that need no model: they copy text that the request already has."""

from operator import attrgetter

from tercel.drafting.base import Drafter
from tercel.drafting.rounds import DraftRound
from tercel.drafting.text_indexes import Match, TextIndexes
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import SequenceState

# How often a match of each length goes on, before calibration. Longer matches count as the last entry.
_CONTINUES = (0.0, 0.17, 0.35, 0.5, 0.62, 0.7, 0.76, 0.8, 0.84, 0.86, 0.87, 0.89, 0.9, 0.92, 0.94, 0.95, 0.97)
_LONGEST_MATCH = len(_CONTINUES) - 1
_FORCED_CLAIM = 0.9  # the chance that the model tokenises forced text as the grammar does, before calibration


class LookupDrafter(Drafter):
    """Continues the places in the prompt, the output and the request's `prediction` that match the latest tokens.

    It serves the graph runner, whose logits never reach the host. Elsewhere `RecyclingDrafter` takes its place.
    """

    def __init__(self) -> None:
        self._indexes = TextIndexes(_LONGEST_MATCH)

    def propose(self, round_: DraftRound) -> None:
        self._indexes.update([tree.seq for tree in round_.trees])
        for tree in round_.trees:
            matches = sorted(self._indexes.matches(tree.seq), key=attrgetter("length"), reverse=True)
            self._follow(round_, tree, 0, matches, [])

    def release(self, seq: SequenceState) -> None:
        self._indexes.release(seq)

    def _follow(self, round_: DraftRound, tree: DraftTree, node: int, matches: list[Match], path: list[int]) -> None:
        """Grow the tree below `node` along the matches. `path` has the tokens from the root down to `node`."""
        if not matches or len(path) >= tree.max_depth:
            return
        branches: dict[int, list[Match]] = {}
        for length, text, place in matches:
            if place < len(text):
                token = text[place]
            elif text is tree.seq.tokens:  # the copy has run into its own output, and repeats that
                token = path[place - len(text)]
            else:
                continue
            if token in branches or len(branches) < round_.shape.width:
                branches.setdefault(token, []).append(Match(length + 1, text, place + 1))
        opinion = {}
        left = 1.0
        for token, group in branches.items():
            opinion[token] = left * _CONTINUES[min(group[0].length - 1, _LONGEST_MATCH)]
            left -= opinion[token]
        greedy = tree.seq.request.sampling.temperature == 0
        tree.grow(node, opinion, ("lookup", greedy, len(branches) > 1))
        for token, group in branches.items():
            child = tree.children[node][token]
            if tree.path_probabilities[child] >= round_.least_probability:
                self._follow(round_, tree, child, group, [*path, token])


class GrammarDrafter(Drafter):
    """Proposes the tokens that a request's grammar forces. The model may still spell that text in other tokens."""

    def propose(self, round_: DraftRound) -> None:
        for tree in round_.trees:
            node = 0
            for token in tree.seq.forced[: tree.max_depth]:
                tree.grow(node, {token: _FORCED_CLAIM}, "grammar")
                node = tree.children[node][token]
