"""What one pass of a block drafter says about the children of a node."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tercel.backends.base import Floats, Ints, Tensor
from tercel.drafting.ranking import Opinion, rank_children
from tercel.models.dflash.links import CandidateSelector, MarkovHead
from tercel.models.dflash.model import DFlashModel
from tercel.scheduling.sequence import SequenceState

Parents: TypeAlias = Mapping[int, Sequence[int]]  # by row of the pass: the tokens of the nodes that the row follows


class BlockScores:
    """The scores of one pass. Row `request * model.drafts + depth` scores the children of the nodes at that depth."""

    def __init__(self, model: DFlashModel, seqs: Sequence[SequenceState], hidden: Tensor, width: int) -> None:
        self._model = model
        self._backend = model.backend
        self._seqs = seqs
        self._hidden = hidden
        self._logits = model.logits(hidden)
        self._width = width

    def children(self, parents: Parents) -> list[Opinion]:
        """One opinion for each parent, in order."""
        link = self._model.link
        token_ids = self._model.token_ids
        if isinstance(link, MarkovHead):
            # The bias may lift any token, so all are scored. One matrix product serves the whole level.
            rows = [row for row, tokens in parents.items() for _ in tokens]
            previous = [token for tokens in parents.values() for token in tokens]
            scores = self._backend.to_numpy(link.bias(self._backend.take(self._hidden, rows), previous))
            for score, row in zip(scores, rows, strict=True):
                score += self._logits[row]
            return self._rank(scores, rows, self._width, token_ids)
        rows = list(parents)
        best = self._rank(self._logits[rows], rows, link.top_k if link else self._width, token_ids)
        opinions = []
        for (row, tokens), opinion in zip(parents.items(), best, strict=True):
            opinions += self._select(link, row, tokens, list(opinion)) if link and opinion else [opinion] * len(tokens)
        return opinions

    def _select(self, link: CandidateSelector, row: int, previous: Sequence[int], tokens: list[int]) -> list[Opinion]:
        """Rescore the row's best `tokens` after each of the `previous` tokens."""
        token_ids = self._model.token_ids
        candidates = np.array(tokens, np.int32)
        columns = candidates if token_ids is None else [np.argmax(token_ids == token) for token in tokens]
        scores = self._logits[row, columns] + link.bias(self._backend.take(self._hidden, [row]), previous, tokens)[0]
        return self._rank(scores, [row] * len(previous), self._width, candidates)

    def _rank(self, scores: Floats, rows: Sequence[int], count: int, token_ids: Ints | None) -> list[Opinion]:
        drafts = self._model.drafts
        parents = [(self._seqs[row // drafts], row % drafts) for row in rows]
        return rank_children(self._backend, scores, parents, count, token_ids)
