"""The KV of a draft model that reads a request's text only when it is about to draft, and so is free while idle."""

import math
from collections.abc import Mapping, Sequence

from tercel.drafting.algorithms.base import Draft
from tercel.drafting.base import Outcome
from tercel.drafting.host_rows import HostRows, Scratch
from tercel.drafting.rounds import SHORT_BACKLOG
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState

_CATCH_UP_CHUNK = 512


class LazyProgress:
    """How far a lazy draft has read each sequence, on the host or on a GPU. The sequence's lease records that."""

    def __init__(self, executor: Executor[Model]) -> None:
        self._groups = executor.store.groups

    def backlog(self, seq: SequenceState) -> int:
        """The number of tokens that the target has computed and the draft has not."""
        return seq.computed - seq.lease.written(self._groups)


class LazyCache(LazyProgress):
    """Keeps a lazy draft's KV up to date for `ModelDrafter`.

    A backlog that is too long for one step is read over several, so that no stream pauses. Meanwhile its sequence is in
    `behind`, and gets no drafts from the model.
    """

    def __init__(self, draft: Draft, executor: Executor[Model]) -> None:
        super().__init__(executor)
        self._draft = draft
        self._executor = executor
        self.behind: set[SequenceState] = set()
        self.reads: list[int] = []  # how many tokens of each long backlog this round has read
        self._allowance = math.inf  # the tokens that this round may still read

    def catch_up(self, seq: SequenceState) -> None:
        self._read(seq, self.backlog(seq))

    def open_round(self, trees: Sequence[DraftTree], allowance: float) -> None:
        """Go on with the backlogs that earlier rounds began. This round may read `allowance` tokens in all."""
        self._allowance = allowance
        self.reads = []
        self.behind = {tree.seq for tree in trees if tree.seq in self.behind and not self._shorten(tree.seq)}

    def prepare_roots(self, trees: Sequence[DraftTree], scratches: Mapping[DraftTree, Scratch]) -> None:
        """Read the long backlogs now, and leave the short ones to the pass that is about to read these trees' roots."""
        self.behind.update([tree.seq for tree in trees if not self._shorten(tree.seq)])
        trees = [tree for tree in trees if tree.seq not in self.behind]
        for tree in trees:  # each is marked before the next, so only one tree writes a page that several share
            scratches[tree].backlog = self.backlog(tree.seq)
            tree.seq.lease.mark_written(self._groups, len(tree.seq.tokens))

    def commit(self, outcomes: Sequence[Outcome], scratches: Mapping[DraftTree, Scratch]) -> None:
        """Commit what the draft has read in this round: its backlog, the root, and the accepted nodes."""
        spans = []
        paths = []
        for outcome in outcomes:
            scratch = scratches.get(outcome.tree) if outcome.tree else None
            if scratch and scratch.places:
                after_root = outcome.start + 1
                path = [scratch.places[node] for node in outcome.path if node in scratch.places]
                start = outcome.start - scratch.backlog
                run = outcome.seq.tokens[start:after_root]
                spans.append(outcome.seq.span(start, len(run), run))
                paths.append(path)
                outcome.seq.lease.mark_written(self._groups, after_root + len(path))
        self._executor.commit(spans, paths)

    def _shorten(self, seq: SequenceState) -> bool:
        """Read a long backlog as far as the round allows, and return whether what is left fits in a draft pass."""
        backlog = self.backlog(seq)
        count = int(min(backlog, self._allowance))
        if backlog > SHORT_BACKLOG and count:
            self._allowance -= count
            self.reads.append(count)
            self._read(seq, count)
        return self.backlog(seq) <= SHORT_BACKLOG

    def _read(self, seq: SequenceState, tokens: int) -> None:
        left_unread = self.backlog(seq) - tokens
        while (backlog := self.backlog(seq)) > left_unread:
            start = seq.computed - backlog
            count = min(backlog - left_unread, _CATCH_UP_CHUNK)
            self._draft.extend(HostRows(self._executor, [Outcome(seq, start, range(count))], features=None))
            seq.lease.mark_written(self._groups, start + count)
