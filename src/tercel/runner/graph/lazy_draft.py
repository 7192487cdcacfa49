"""A standalone draft on a GPU reads a request's text only while it drafts, so it costs nothing while it is idle."""

from collections.abc import Sequence
from statistics import mean

from tercel.drafting.base import Outcome
from tercel.drafting.buckets import Backlog
from tercel.drafting.costs import CostCurve
from tercel.drafting.lazy_cache import LazyProgress
from tercel.drafting.lengths import AnswerLengths
from tercel.runner.graph.drafting import DeviceDrafter
from tercel.scheduling.sequence import SequenceState


class LazyDraft(LazyProgress):
    """Keeps a lazy draft's KV up to date for the graph runner.

    A round that drafts also reads the accepted paths. Any other text is a backlog, and is read outside the graphs.
    """

    def __init__(self, drafter: DeviceDrafter, reading: CostCurve, chunk_size: int) -> None:
        super().__init__(drafter.executor)
        self.lengths = AnswerLengths()
        self._drafter = drafter
        self._reading = reading  # the cost of a pass, by the tokens that it reads
        self._chunk_size = chunk_size
        self._following = set[SequenceState]()  # the sequences whose accepted paths the latest round reads

    def is_current(self, seq: SequenceState) -> bool:
        """Whether the draft will have read all tokens before the root when the next round starts."""
        if seq.in_flight:
            return seq in self._following and not self.backlog(seq)
        return seq.lease.written(self._groups) >= len(seq.tokens) - 1

    def start_round(self, seqs: Sequence[SequenceState], drafts: bool) -> set[SequenceState]:
        """Return the sequences whose accepted paths this round will read. Call `mark_read` for each when it settles."""
        self._following = {seq for seq in seqs if drafts and self.is_current(seq)}
        return self._following

    def mark_read(self, seq: SequenceState, root: int) -> None:
        # Since the launch, the lease may have swapped a page for a cached one that the draft never wrote.
        if seq.lease.written(self._groups) >= root:
            seq.lease.mark_written(self._groups, seq.computed)

    def price_backlogs(self, seqs: Sequence[SequenceState]) -> Backlog:
        seconds = self._reading.seconds(sum(map(self.backlog, seqs)))
        return Backlog(len(seqs), seconds, tokens_left=mean(map(self.lengths.expected_remaining, seqs)))

    def read(self, seqs: Sequence[SequenceState]) -> float:
        """Launch one pass over the backlogs, of at most a prefill chunk. Return the seconds that it should take."""
        outcomes = []
        left = self._chunk_size
        for seq in seqs:  # each is marked before the next, so only one sequence writes a page that several share
            backlog = self.backlog(seq)
            if count := min(backlog, left):
                start = seq.computed - backlog
                outcomes.append(Outcome(seq, start, range(count)))
                seq.lease.mark_written(self._groups, start + count)
                left -= count
        self._drafter.read(outcomes, features=None)
        return self._reading.seconds(self._chunk_size - left)
