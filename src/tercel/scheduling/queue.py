"""The sequences that wait and those that run, and who comes before whom."""

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tercel.scheduling.sequence import SequenceState


@dataclass(eq=False, slots=True)
class _Call:
    """The prompts and choices that a client asked for together. They start in order."""

    ticket: int
    waiting: deque[SequenceState] = field(default_factory=deque)
    running: list[SequenceState] = field(default_factory=list)

    @property
    def next_priority(self) -> tuple[int, int]:
        return len(self.running), self.ticket


class RequestQueue:
    """Every call's first sequence comes before any call's second, and so on. Ties go to the oldest ticket.

    A call takes a ticket when it arrives, and a new one whenever one of its sequences ends. So calls also take turns
    where only one sequence fits at a time. Iterating gives the waiting sequences.
    """

    def __init__(self) -> None:
        self.running: list[SequenceState] = []
        self.waiting_tokens = 0  # kept as a total, since every step reports it and a batch file's queue is long
        self.changes = 0
        self._waiting_count = 0
        self._calls = OrderedDict[Hashable, _Call]()  # by ticket
        self._tickets = itertools.count()

    def __len__(self) -> int:
        return self._waiting_count

    def __iter__(self) -> Iterator[SequenceState]:
        return (seq for call in self._calls.values() for seq in call.waiting)

    def add(self, seq: SequenceState) -> None:
        if seq.call not in self._calls:
            self._calls[seq.call] = _Call(next(self._tickets))
        self._calls[seq.call].waiting.append(seq)
        self._count_waiting(seq, +1)

    def start(self, seq: SequenceState) -> None:
        call = self._calls[seq.call]
        call.waiting.remove(seq)
        call.running.append(seq)
        self.running.append(seq)
        self._count_waiting(seq, -1)

    def put_back(self, seq: SequenceState) -> None:
        call = self._calls[seq.call]
        call.running.remove(seq)
        self.running.remove(seq)
        call.waiting.appendleft(seq)
        self._count_waiting(seq, +1)

    def remove(self, seq: SequenceState) -> None:
        call = self._calls[seq.call]
        if seq in call.running:
            self.put_back(seq)
            call.ticket = next(self._tickets)
            self._calls.move_to_end(seq.call)
        call.waiting.remove(seq)
        self._count_waiting(seq, -1)
        if not call.waiting and not call.running:
            del self._calls[seq.call]

    def candidates(self) -> Iterator[SequenceState]:
        """Yield each call's next waiting sequence, by priority. If one is started, its call gets another turn."""
        yield from (call.waiting[0] for call in self._calls.values() if not call.running)  # there may be very many
        heap = [(call.next_priority, call) for call in self._running_calls() if call.waiting]
        heapq.heapify(heap)
        while heap:
            _, call = heapq.heappop(heap)
            seq = call.waiting[0]
            yield seq
            if call.waiting and call.waiting[0] is not seq:
                heapq.heappush(heap, (call.next_priority, call))

    def running_after(self, candidate: SequenceState | None = None) -> list[SequenceState]:
        """The running sequences that come after the candidate in priority, or all of them. The lowest is last."""
        least = self._calls[candidate.call].next_priority if candidate else (0, 0)
        places = {(index, call.ticket): seq for call in self._running_calls() for index, seq in enumerate(call.running)}
        return [places[priority] for priority in sorted(places) if priority >= least]

    def _running_calls(self) -> set[_Call]:
        return {self._calls[seq.call] for seq in self.running}

    def _count_waiting(self, seq: SequenceState, change: int) -> None:
        self._waiting_count += change
        self.waiting_tokens += change * len(seq.tokens)
        self.changes += 1
