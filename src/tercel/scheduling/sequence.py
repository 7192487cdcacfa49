"""A request inside the engine. Its state is a few lengths; the work to do is the gap between them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tercel.cache.lease import Lease
from tercel.core.request import Request
from tercel.core.step import Span


class Fetch(Protocol):
    """KV that is on its way into a sequence's lease."""

    def end(self) -> None:
        """Keep the KV that has arrived, and let no more be written."""


@dataclass(eq=False, slots=True)
class SequenceState:
    request: Request
    seed: int
    max_length: int  # prompt and output together
    tokens: list[int]  # the prompt, then the output so far
    score_from: int | None = None  # the first row whose logits a prompt logprob still needs
    lease: Lease = field(init=False)  # while the sequence runs
    computed: int = 0  # tokens with committed target KV
    in_flight: int = 0  # the most tokens that launched but unsettled steps may add
    cached_tokens: int | None = None  # the cache hit at the first admission; None until then
    disk_tokens: int = 0  # those of `cached_tokens` that came from --prompt-cache-dir
    fetch: Fetch | None = None  # the sequence has no part in a plan until its fetch ends
    transferred_tokens: int = 0
    retractions: int = 0
    forced: Sequence[int] = ()  # tokens that the grammar says must come next
    awaits_mask: bool = False  # its grammar's next mask is not ready, so it has no part in a plan

    @property
    def call(self) -> Hashable:
        """A key that is equal for the sequences of one call."""
        return self.request.call or self

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def pending(self) -> int:
        """Tokens that are known but have no KV yet."""
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.generated > 0

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: a row whose logits are needed must be computed."""
        return len(self.tokens) - 1 if self.score_from is None else self.score_from

    def shared_with(self, other: "SequenceState") -> int:
        """How many of its tokens the sequence could take from the other's KV."""
        if self.request.cache_salt != other.request.cache_salt:
            return 0
        most = min(self.reusable, len(other.tokens))
        return next((index for index in range(most) if self.tokens[index] != other.tokens[index]), most)

    def span(self, start: int, run: int, tokens: Sequence[int], parents: Sequence[int] = ()) -> Span:
        lease = self.lease
        return Span(lease.page_tables, lease.length, start, run, tokens, parents, lease.states)


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's part of a plan. The sequence's lease covers the run and the draft slots."""

    seq: SequenceState
    run: int  # pending tokens to compute
    draft_slots: int = 0  # after the run, for a draft model's scratch nodes and for the nodes to verify

    @property
    def end(self) -> int:
        return self.seq.computed + self.seq.in_flight + self.run + self.draft_slots
