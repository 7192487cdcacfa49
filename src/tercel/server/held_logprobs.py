"""Bounds the logprobs that all open calls have gathered.

Logprobs are counted as they arrive. Reserving all that `max_tokens` allows would turn away ordinary calls, most of
which end long before that limit.
"""

from collections.abc import Callable

from tercel.protocol.budget import MAX_OUTPUT_LOGPROBS

MAX_HELD_LOGPROBS = 8 * MAX_OUTPUT_LOGPROBS

Evict = Callable[[], None]  # ends a call, and also serves as that call's key


class HeldLogprobs:
    """Counts each open call's logprobs. When the total passes the limit, the call with the most is evicted."""

    def __init__(self) -> None:
        self._counts: dict[Evict, int] = {}
        self._total = 0

    def open(self, call: Evict) -> None:
        self._counts[call] = 0

    def add(self, call: Evict, count: int) -> None:
        if call not in self._counts:  # the engine's last deltas may come after a call has ended
            return
        self._counts[call] += count
        self._total += count
        while self._total > MAX_HELD_LOGPROBS:
            evict = max(self._counts, key=self._counts.__getitem__)
            self.close(evict)
            evict()

    def close(self, call: Evict) -> None:
        self._total -= self._counts.pop(call, 0)
