"""The KV of a draft model that reads a request's text only when it is about to draft, and so is free while idle."""

from collections.abc import Mapping, Sequence

from tercel.drafting.algorithms.base import Draft
from tercel.drafting.base import Outcome
from tercel.drafting.host_rows import HostRows, Scratch
from tercel.drafting.tree import DraftTree
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.scheduling.sequence import SequenceState

_BACKLOG_IN_PASS = 16  # a longer backlog gets passes of its own
_CATCH_UP_CHUNK = 512


class LazyCache:
    """Tracks how far the draft has read each sequence. That progress lives in the sequence's lease."""

    def __init__(self, draft: Draft, executor: Executor[Model]) -> None:
        self._draft = draft
        self._executor = executor
        self._groups = executor.store.groups

    def backlog(self, seq: SequenceState) -> int:
        """The tokens that the target has computed, and the draft has not."""
        return seq.computed - seq.lease.written(self._groups)

    def catch_up(self, seq: SequenceState, leave: int = 0) -> None:
        """Read the backlog, until at most `leave` tokens of it are left."""
        while (backlog := self.backlog(seq)) > leave:
            start = seq.computed - backlog
            count = min(backlog, _CATCH_UP_CHUNK)
            self._draft.extend(HostRows(self._executor, [Outcome(seq, start, range(count))], features=None))
            seq.lease.mark_written(self._groups, start + count)

    def prepare_roots(self, trees: Sequence[DraftTree], scratches: Mapping[DraftTree, Scratch]) -> None:
        """Read the long backlogs now, and leave the short ones to the pass that is about to read these trees' roots."""
        for tree in trees:
            self.catch_up(tree.seq, leave=_BACKLOG_IN_PASS)
        for tree in trees:  # marking at once means that only one tree writes a page that several share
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
