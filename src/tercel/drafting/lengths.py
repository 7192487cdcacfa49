"""Guesses how long an answer will go on, which decides whether a draft model should read its prompt."""

from collections import deque
from statistics import median_low

from tercel.scheduling.sequence import SequenceState

_SHORT = 8  # tokens
_TYPICAL = 160
_MEMORY = 32  # answers


class AnswerLengths:
    """Predicts an answer's remaining length as the median over the recent answers that were longer than it is now."""

    def __init__(self) -> None:
        self._recent = deque([_SHORT, _TYPICAL], maxlen=_MEMORY)

    def record(self, seq: SequenceState) -> None:
        """Learn from a sequence that has ended. One that was cut off by its token limit counts as longer."""
        if seq.generated:
            self._recent.append(seq.generated + (0 if seq.remaining else _TYPICAL))

    def expected_remaining(self, seq: SequenceState) -> int:
        """The tokens that the sequence will probably still write."""
        generated = seq.generated
        remainders = [length - generated for length in self._recent if length > generated]
        return min(median_low(remainders or [_TYPICAL]), seq.remaining)
