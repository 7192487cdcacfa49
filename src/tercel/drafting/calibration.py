"""Turns what drafters claim into what really gets accepted."""

from collections.abc import Hashable
from typing import NamedTuple

_PRIOR_HITS = 1.5  # a kind of claim is taken at its word until about this many hits were due
_MEMORY = 400  # trials, after which old ones fade
_SUREST = 0.995


class Claim(NamedTuple):
    kind: Hashable  # claims of one kind share a correction
    probability: float


class Calibration:
    def __init__(self) -> None:
        self._records: dict[Hashable, list[float]] = {}  # [hits, claimed hits, trials]

    def correct(self, claim: Claim) -> float:
        hits, claimed, _ = self._records.get(claim.kind) or (0.0, 0.0, 0.0)
        return min(claim.probability * (hits + _PRIOR_HITS) / (claimed + _PRIOR_HITS), _SUREST)

    def record(self, claim: Claim, hit: bool) -> None:
        record = self._records.setdefault(claim.kind, [0.0, 0.0, 0.0])
        record[0] += hit
        record[1] += claim.probability
        record[2] += 1
        if record[2] > _MEMORY:
            record[:] = [value / 2 for value in record]
