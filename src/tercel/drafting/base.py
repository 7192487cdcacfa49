"""The drafter protocol. The scheduler, the cache and the runner know a drafter only by its needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tercel.backends.base import Tensor
from tercel.cache.keys import UNIGRAM, KeyScheme
from tercel.drafting.planner import Round
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import SequenceState


@dataclass(frozen=True, slots=True)
class DraftNeeds:
    scratch_slots: int = 0  # per request, after its last token
    taps: tuple[int, ...] = ()  # the target's layers to keep, as in `Step.taps`
    keys: KeyScheme = UNIGRAM


@dataclass(slots=True)
class Outcome:
    """What one target pass did for one sequence. `seq.tokens` already has the new tokens."""

    seq: SequenceState
    start: int  # the index of the first token whose KV the pass committed
    rows: list[int]  # the rows of the pass that were committed, in order: the run, then the accepted nodes
    tree: DraftTree | None = None
    path: Sequence[int] = ()  # the accepted nodes of `tree`


class Drafter(Protocol):
    needs: DraftNeeds

    def propose(self, round_: Round) -> None:
        """Grow the round's trees, as far as the round says that it pays."""

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Called after every target pass, prefill too, while the pass's leases still hold."""

    def release(self, seq: SequenceState) -> None:
        """The sequence has ended. A retracted sequence is not released: its next outcome just starts further back."""
