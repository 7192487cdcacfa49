"""Turns what drafters claim into what really gets accepted."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

_PRIOR_HITS = 1.5  # the prior's weight: a record outweighs it once its claims add up to more than this
_MEMORY = 300  # trials, after which the record is halved
_SUREST = 0.995


class Claim(NamedTuple):
    """A drafter's own probability that a token follows a node."""

    source: Hashable
    kind: Hashable  # a source's claims of one kind share a correction
    probability: float


@dataclass(slots=True)
class _Record:
    hits: float = 0.0
    claimed: float = 0.0
    trials: int = 0

    def ratio(self, prior: float) -> float:
        """Real hits over claimed hits, smoothed towards `prior`."""
        return (self.hits + _PRIOR_HITS * prior) / (self.claimed + _PRIOR_HITS)

    def add(self, claimed: float, hit: bool) -> None:
        self.hits += hit
        self.claimed += claimed
        self.trials += 1
        if self.trials > _MEMORY:
            self.hits = self.hits / 2
            self.claimed = self.claimed / 2
            self.trials = self.trials // 2


class Calibration:
    """Scales each claim by how claims of its kind have turned out.

    A new kind of claim starts from its source's overall record, so a useless drafter is found out in a few steps.
    """

    def __init__(self) -> None:
        self._sources = defaultdict[Hashable, _Record](_Record)
        self._kinds = defaultdict[Hashable, _Record](_Record)

    def correct(self, claim: Claim) -> float:
        ratio = self._kinds[claim.source, claim.kind].ratio(self._sources[claim.source].ratio(1.0))
        return min(claim.probability * ratio, _SUREST)

    def record(self, claim: Claim, hit: bool) -> None:
        self._sources[claim.source].add(claim.probability, hit)
        self._kinds[claim.source, claim.kind].add(claim.probability, hit)
