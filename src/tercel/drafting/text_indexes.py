"""The texts that lookup copies from, indexed within a bound on memory and on each step's time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tercel.loader.memory import LOOKUP_BYTES_LIMIT, LOOKUP_BYTES_PER_TOKEN
from tercel.scheduling.sequence import SequenceState

if TYPE_CHECKING:
    from tercel.backends._native import GramIndex

_STEP_TOKENS = 40_000  # the most that one step indexes, for all requests
_LEAST_HEADROOM = 1024  # tokens of output that a new index has room for
_LARGEST_SHARE = 0.25  # of the memory that is left, for one index; so long texts always leave room for shorter ones


class Match(NamedTuple):
    length: int
    text: "Sequence[int] | GramIndex"
    next: int  # where the copy would go on in `text`


@dataclass(slots=True)
class _Text:
    lead: Sequence[int]  # indexed before `tokens`: for a prediction, the end of the prompt
    tokens: Sequence[int]
    max_length: int
    index: "GramIndex | None" = None

    @property
    def length(self) -> int:
        return len(self.lead) + len(self.tokens)

    @property
    def backlog(self) -> int:
        """The tokens to index. A text that has outgrown its index starts again, in a larger one."""
        fits = self.index is not None and self.length <= self.index.capacity
        return self.length - len(self.index or ()) if fits else self.length

    def part(self, start: int, count: int) -> list[int]:
        lead = self.lead[start : start + count]
        first = max(start - len(self.lead), 0)
        return [*lead, *self.tokens[first : first + count - len(lead)]]


class TextIndexes:
    """Indexes each sequence's tokens and `prediction`. Indexing may wait for time or memory, at the cost of drafts."""

    def __init__(self, longest_match: int) -> None:
        self.bytes = 0
        self._longest_match = longest_match
        self._texts: dict[SequenceState, list[_Text]] = {}

    def update(self, seqs: Sequence[SequenceState]) -> None:
        """Index the sequences' new tokens. The smallest backlogs go first, so a long text holds up no other."""
        for seq in seqs:
            if seq not in self._texts:
                self._texts[seq] = self._texts_of(seq)
        left = _STEP_TOKENS
        for text in sorted((text for seq in seqs for text in self._texts[seq]), key=lambda text: text.backlog):
            count = min(text.backlog, left)
            if count and (index := self._index_with_room(text)) is not None:
                index.extend(text.part(len(index), count))
                left -= count

    def matches(self, seq: SequenceState) -> list[Match]:
        """The places where the sequence's latest tokens occur before another token."""
        latest = seq.tokens[-self._longest_match :]
        return [
            Match(length, text.index if text.lead else text.tokens, place)
            for text in self._texts[seq]
            if text.index is not None
            for length, place in text.index.matches(latest)
        ]

    def of(self, seq: SequenceState) -> "list[GramIndex]":
        return [text.index for text in self._texts[seq] if text.index is not None]

    def release(self, seq: SequenceState) -> None:
        for text in self._texts.pop(seq, ()):
            self._drop_index(text)

    def _texts_of(self, seq: SequenceState) -> list[_Text]:
        own = _Text((), seq.tokens, seq.max_length)
        prediction = seq.request.prediction
        if not prediction:
            return [own]
        # The prompt's end leads into the prediction, as it does into the output.
        lead = seq.request.prompt[-self._longest_match :]
        return [_Text(lead, prediction, len(lead) + len(prediction)), own]

    def _index_with_room(self, text: _Text) -> "GramIndex | None":
        """An index that holds the whole text, if memory allows. Until it does, an outgrown index goes on drafting."""
        if text.index is None or text.length > text.index.capacity:
            capacity = min(text.length + max(text.length // 4, _LEAST_HEADROOM), text.max_length)
            others = self.bytes - (0 if text.index is None else text.index.bytes)
            if capacity * LOOKUP_BYTES_PER_TOKEN > _LARGEST_SHARE * (LOOKUP_BYTES_LIMIT - others):
                return None
            self._drop_index(text)
            text.index = new_index(capacity)
            self.bytes += text.index.bytes
        return text.index

    def _drop_index(self, text: _Text) -> None:
        if text.index is not None:
            self.bytes -= text.index.bytes
            text.index = None


def new_index(capacity: int) -> "GramIndex":
    # Imported here, so that scripts/check-gpu runs from sources that were never built.
    from tercel.backends._native import GramIndex

    return GramIndex(capacity)
