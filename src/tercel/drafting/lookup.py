"""Drafters that need no model: they copy text that the request already has."""

from collections.abc import Sequence
from typing import NamedTuple

from tercel.backends.base import Tensor
from tercel.drafting.base import DraftNeeds, Outcome
from tercel.drafting.planner import Round
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import SequenceState

_GRAM_SIZES = (6, 3, 2, 1)
# How often a match of each length goes on, before calibration. Longer matches count as the last entry.
_CONTINUES = (0.0, 0.17, 0.35, 0.5, 0.62, 0.7, 0.76, 0.8, 0.84, 0.86, 0.87, 0.89, 0.9, 0.92, 0.94, 0.95, 0.97)
_LONGEST_MATCH = len(_CONTINUES) - 1


class Match(NamedTuple):
    length: int
    text: Sequence[int]
    next: int  # where the copy would go on in `text`


class GramIndex:
    """Where each short run of tokens ended, the last two times. The text may grow."""

    def __init__(self, text: Sequence[int]) -> None:
        self.text = text
        self._ends: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._indexed = 1

    def matches(self, tokens: Sequence[int]) -> list[Match]:
        """Places where the end of `tokens` occurs with something after it."""
        text = self.text
        ends = self._ends
        for end in range(self._indexed, len(text)):
            for size in _GRAM_SIZES:
                if size <= end:
                    gram = tuple(text[end - size : end])
                    ends[gram] = (end, *ends.get(gram, ())[:1])
        self._indexed = max(len(text), 1)
        places = dict.fromkeys(end for size in _GRAM_SIZES for end in ends.get(tuple(tokens[-size:]), ()))
        return [Match(self._length(tokens, end), text, end) for end in places]

    def _length(self, tokens: Sequence[int], end: int) -> int:
        length = 1
        limit = min(_LONGEST_MATCH, end, len(tokens))
        while length < limit and self.text[end - length - 1] == tokens[-length - 1]:
            length += 1
        return length


class LookupDrafter:
    """Continues the places in the prompt, the output and the request's `prediction` that match the latest tokens."""

    needs = DraftNeeds()

    def __init__(self) -> None:
        self._indexes: dict[SequenceState, list[GramIndex]] = {}

    def propose(self, round_: Round) -> None:
        for tree in round_.trees:
            seq = tree.seq
            if seq not in self._indexes:
                self._indexes[seq] = [GramIndex(seq.tokens)]
                if seq.request.prediction:  # the prompt's end leads into it, as it does into the output
                    self._indexes[seq].insert(
                        0, GramIndex(seq.request.prompt[-_LONGEST_MATCH:] + seq.request.prediction)
                    )
            matches = [match for index in self._indexes[seq] for match in index.matches(seq.tokens)]
            matches.sort(key=lambda match: match.length, reverse=True)
            self._follow(round_, tree, 0, matches, [])

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """The index catches up when it is next asked."""

    def release(self, seq: SequenceState) -> None:
        self._indexes.pop(seq, None)

    def _follow(self, round_: Round, tree: DraftTree, node: int, matches: list[Match], path: list[int]) -> None:
        if not matches or len(path) >= tree.max_depth:
            return
        branches: dict[int, list[Match]] = {}
        for length, text, place in matches:
            if place < len(text):
                token = text[place]
            elif text is tree.seq.tokens:  # the copy has run into its own output, so it repeats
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
            if tree.reach[child] >= round_.least_reach:
                self._follow(round_, tree, child, group, [*path, token])


class GrammarDrafter:
    """Proposes the tokens that a request's grammar forces. The model may still spell that text in other tokens."""

    needs = DraftNeeds()

    def propose(self, round_: Round) -> None:
        for tree in round_.trees:
            node = 0
            for token in tree.seq.forced[: tree.max_depth]:
                tree.grow(node, {token: 0.9}, "grammar")
                node = tree.children[node][token]

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """It keeps no state."""

    def release(self, seq: SequenceState) -> None:
        """It keeps no state."""
