"""Which running prompt is read first."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tercel.scheduling.sequence import SequenceState

_MOST_STEPS_PASSED = 3


class Awaited(NamedTuple):
    """The first `pages` of the running prompt `reader`, which a waiting sequence will take from the cache."""

    reader: SequenceState
    pages: int


class PromptOrder:
    """The call with the fewest tokens left goes first, but the oldest prompt goes first in every fourth step at least.

    So a short prompt passes a long one, and none starves. Prompts of one length are read one after another, which
    gives all but the last their first token sooner than equal shares would.
    """

    def __init__(self) -> None:
        self._steps_passed = 0

    def sort(self, prompts: Sequence[SequenceState], awaited: Iterable[Awaited]) -> list[SequenceState]:
        """Order a step's prompts, which are given oldest first. An awaited prefix counts as a short prompt."""
        if not prompts:
            self._steps_passed = 0
            return []
        by_call = Counter[Hashable]()
        for seq in prompts:
            by_call[seq.call] += seq.pending
        left = {seq: by_call[seq.call] for seq in prompts}
        for reader, pages in awaited:
            if reader in left:
                left[reader] = min(left[reader], pages * reader.lease.page_size - reader.computed)
        oldest = prompts[0]
        if self._steps_passed == _MOST_STEPS_PASSED:
            left[oldest] = 0
        order = sorted(prompts, key=left.__getitem__)
        self._steps_passed = 0 if order[0] is oldest else self._steps_passed + 1
        return order
