"""What one pass of a block drafter says about the children of a node."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tercel.backends.base import Floats, Ints, Tensor
from tercel.drafting.algorithms.base import SHARPNESS
from tercel.models.dflash.links import CandidateSelector, MarkovHead
from tercel.models.dflash.model import DFlashModel
from tercel.sampling.noise import noise_key
from tercel.scheduling.sequence import SequenceState

Opinion: TypeAlias = dict[int, float]  # the claimed probability of each of the best tokens
Parents: TypeAlias = Mapping[int, Sequence[int]]  # by row of the pass: the tokens of the nodes that the row follows


class BlockScores:
    """Row `request * model.drafts + depth` scores the children of that request's nodes at that depth."""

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
            # The bias may lift any token, so all are scored. A level's nodes share the product.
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
        token_ids = self._model.token_ids
        candidates = np.array(tokens, np.int32)
        columns = candidates if token_ids is None else [np.argmax(token_ids == token) for token in tokens]
        scores = self._logits[row, columns] + link.bias(self._backend.take(self._hidden, [row]), previous, tokens)[0]
        return self._rank(scores, [row] * len(previous), self._width, candidates)

    def _rank(self, scores: Floats, rows: Sequence[int], count: int, token_ids: Ints | None) -> list[Opinion]:
        """Rank under the target's own noise, which keeps acceptance high at any temperature."""
        temperatures = []
        keys = []
        for row in rows:
            request, depth = divmod(row, self._model.drafts)
            seq = self._seqs[request]
            temperatures.append(seq.request.sampling.temperature)
            keys.append(noise_key(seq.seed, seq.request.choice, len(seq.tokens) + depth))
        count = min(count, scores.shape[1])
        tokens, claims = self._backend.rank_drafts(scores, count, temperatures, keys, SHARPNESS, token_ids)
        return [
            {token: claim for token, claim in zip(*ranked, strict=True) if claim >= 0}  # not NaN
            for ranked in zip(tokens, claims, strict=True)
        ]
