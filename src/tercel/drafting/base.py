"""What a drafter is. The scheduler, the cache and the runner know a drafter only by its needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tercel.backends.base import Floats, Tensor
from tercel.core.errors import InvariantError
from tercel.drafting.rounds import DraftRound
from tercel.drafting.tree import DraftTree
from tercel.scheduling.sequence import SequenceState


@dataclass(frozen=True, slots=True)
class DraftNeeds:
    scratch_slots: int = 0  # KV slots for each request, after its last token
    taps: tuple[int, ...] = ()  # the target's layers to keep, as in `Step.taps`

    @classmethod
    def merge(cls, needs: Iterable["DraftNeeds"]) -> "DraftNeeds":
        """What these drafters need together. They all get the same features, so those with taps must agree on them."""
        merged = cls()
        for one in needs:
            if one.taps and merged.taps and one.taps != merged.taps:
                raise InvariantError(f"one drafter taps the layers {merged.taps}, and another {one.taps}")
            merged = cls(max(merged.scratch_slots, one.scratch_slots), merged.taps or one.taps)
        return merged


@dataclass(slots=True)
class Outcome:
    """What one target pass did for one sequence. `seq.tokens` already has the new tokens."""

    seq: SequenceState
    start: int  # the index of the first token whose KV the pass committed
    rows: Sequence[int]  # the rows of the pass that were committed, in order: the run, then the accepted nodes
    tree: DraftTree | None = None
    path: Sequence[int] = ()  # the accepted nodes of `tree`
    logits: Floats | None = None  # of the run's last token and then the verified nodes; no rows inside a prompt


class Drafter:
    """Proposes tokens from the host. A subclass overrides only the hooks that it needs."""

    needs = DraftNeeds()

    def begin_step(self) -> None:
        """Called at the start of every step, also one that drafts nothing. The step ends with `observe`."""

    def propose(self, round_: DraftRound) -> None:
        """Grow the round's trees, as far as the round says that growing pays."""

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        """Called after every target pass, prefill too, while the pass's leases are still valid."""

    def flush_cache(self) -> None:
        """Forget the text of earlier requests."""

    def catch_up(self, seq: SequenceState) -> None:
        """Write the KV that the sequence's lazy cache groups lack, so that its pages can be handed off."""

    def release(self, seq: SequenceState) -> None:
        """Forget a sequence that has ended. A retracted one is not released: its next outcome starts further back."""

    def close(self) -> None:
        """End any work in the background."""
