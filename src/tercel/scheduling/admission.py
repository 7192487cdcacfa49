"""Decides which sequences hold a running slot and a lease."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool, Reservation
from tercel.core.config import EngineConfig
from tercel.scheduling.connector import KVConnector, open_lease, start_at_hit
from tercel.scheduling.prompt_order import Awaited
from tercel.scheduling.queue import RequestQueue
from tercel.scheduling.sequence import SequenceState

_RESERVED_SHARE = 0.5  # of a request's remaining output, since most stop well before their limit
# A large limit says little, so a reply is expected to add as many tokens as it already has, within these bounds.
_SHORTEST_OUTLOOK = 256
_LONGEST_OUTLOOK = 2048
# These bound the host's time in one step, however long the queue is.
_MOST_CANDIDATES = 512
_MOST_REFUSALS = 32  # each costs a prefix match


class _Refusal(NamedTuple):
    """What is remembered of a sequence that did not fit."""

    needs: list[int]  # the pages that it needs in each cache group
    earlier_leases: set[Lease]  # the leases that were open when it was first refused

    def fits(self, spare: list[int]) -> bool:
        return all(needed <= left for needed, left in zip(self.needs, spare, strict=True))


class Admission:
    """Starts sequences in the queue's order. Later sequences may overtake one that does not fit.

    A waiting sequence's *juniors* are the running sequences that come after it in that order. If it would fit without
    them, as many as necessary are retracted. So nobody waits behind a blocked sequence, and a large one waits only for
    those that came before it. The same rule gives a new call its share of the slots and pages that a large call holds.
    """

    def __init__(
        self, config: EngineConfig, pool: PagePool, queue: RequestQueue, connectors: Sequence[KVConnector]
    ) -> None:
        self.retractions = 0
        self.awaited: dict[SequenceState, Awaited] = {}  # by the sequence that waits
        self._config = config
        self._pool = pool
        self._queue = queue
        self._connectors = connectors  # a sequence fetches from the first that takes it
        self._refusals: dict[SequenceState, _Refusal] = {}
        self._last_situation = (0, 0, 0)

    @property
    def held_leases(self) -> list[Lease]:
        """The leases that have outlived their sequences."""
        return [lease for connector in self._connectors for lease in connector.held_leases]

    @property
    def leases(self) -> list[Lease]:
        """Every open lease."""
        return [seq.lease for seq in self._queue.running] + self.held_leases

    def admit(self) -> bool:
        """Start every sequence that can start. Returns False if that needs a retraction while a step is in flight."""
        queue = self._queue
        if not queue or self._situation() == self._last_situation:
            return True
        reading = {seq for seq in queue.running if not seq.decoding}
        self.awaited = {
            seq: prefix
            for seq, prefix in self.awaited.items()
            if prefix.reader in reading and len(prefix.reader.lease.shared) < prefix.pages
        }
        spare = self._spare_pages()
        refusals = 0
        first_in_line = True
        for seq in islice(queue.candidates(), _MOST_CANDIDATES):
            refusal = self._refusals.get(seq)
            if seq in self.awaited or (refusal and not first_in_line and not refusal.fits(spare)):
                continue
            juniors = queue.running_after(seq)
            if self._slots_are_full and not juniors:
                break
            if self._can_start(seq, juniors, spare):
                if not self._start(seq, juniors):
                    return False
                spare = self._spare_pages()
                continue
            if seq not in self.awaited:
                first_in_line = False
                if self._waits_only_for_later_hand_offs(seq, juniors):
                    break
            refusals += 1
            if refusals == _MOST_REFUSALS:
                return True
        self._last_situation = self._situation()
        return True

    def retract(self, seq: SequenceState) -> None:
        """Send a sequence back to the queue. It will resume from what the cache still has of it."""
        self._release(seq)
        self._queue.put_back(seq)
        seq.computed = 0
        seq.retractions += 1
        self.retractions += 1

    def remove(self, seq: SequenceState) -> None:
        if seq in self._queue.running:
            self._release(seq)
        self._queue.remove(seq)
        self._refusals.pop(seq, None)
        self.awaited.pop(seq, None)

    @property
    def _slots_are_full(self) -> bool:
        return len(self._queue.running) >= self._config.max_running_requests

    def _situation(self) -> tuple[int, int, int]:
        """A summary of the state that admission depends on. While it stays the same, `admit` does not try again."""
        unread = sum([seq.pending for seq in self._queue.running if not seq.decoding])
        return self._queue.changes, len(self.held_leases), unread

    def _can_start(self, seq: SequenceState, juniors: list[SequenceState], spare: list[int]) -> bool:
        """Whether the sequence fits, if need be without its juniors. If it does, its lease is left open."""
        open_lease(seq, self._pool)
        if prefix := self._prefix_being_read(seq):
            self.awaited[seq] = prefix
            self._pool.expect_branch(prefix.reader.lease, seq.shared_with(prefix.reader))
        elif self._has_room(seq) or (juniors and self._has_room(seq, without=juniors)):
            return True
        else:
            needs = [before - after for before, after in zip(spare, self._spare_pages(seq), strict=True)]
            earlier = self._refusals[seq].earlier_leases if seq in self._refusals else set(self.leases)
            self._refusals[seq] = _Refusal(needs, earlier)
        self._pool.close(seq.lease)
        return False

    def _waits_only_for_later_hand_offs(self, seq: SequenceState, juniors: list[SequenceState]) -> bool:
        """Whether only hand-offs that overtook the sequence are in its way.

        Hand-offs cannot be retracted, and each further request that overtook would add one, so it could wait for ever.
        """
        earlier = self._refusals[seq].earlier_leases
        return len(juniors) == len(self._queue.running) and earlier.isdisjoint(self.held_leases)

    def _start(self, seq: SequenceState, juniors: list[SequenceState]) -> bool:
        """Start the sequence, retracting juniors as needed. Returns False if such a junior has a step in flight."""
        while self._slots_are_full or not self._has_room(seq):
            if juniors[-1].in_flight:
                self._pool.close(seq.lease)
                return False
            self.retract(juniors.pop())
        start_at_hit(seq)
        for connector in self._connectors:
            seq.fetch = seq.fetch or connector.fetch(seq)
        self._queue.start(seq)
        self._refusals.pop(seq, None)
        return True

    def _release(self, seq: SequenceState) -> None:
        if seq.fetch:
            seq.fetch.end()
        self._pool.close(seq.lease)

    def _has_room(self, candidate: SequenceState, without: Sequence[SequenceState] = ()) -> bool:
        """Whether the pool has room for the candidate, if `without` were retracted. Alone, any valid request fits."""
        alone = len(without) == len(self._queue.running) and not self.held_leases
        return alone or min(self._spare_pages(candidate, without)) >= 0

    def _spare_pages(self, candidate: SequenceState | None = None, without: Sequence[SequenceState] = ()) -> list[int]:
        staying = {*self._queue.running, candidate}.difference(without)
        reservations = [self._reservation(seq) for seq in staying if seq]
        return self._pool.spare_pages(reservations, closed=[seq.lease for seq in without])

    def _reservation(self, seq: SequenceState) -> Reservation:
        outlook = min(max(seq.generated, _SHORTEST_OUTLOOK), _LONGEST_OUTLOOK)
        likely = min(_RESERVED_SHARE * seq.remaining, outlook)
        expected = self._config.schedule_conservativeness * likely if likely else 0  # the flag may be infinite
        length = len(seq.tokens) + int(min(expected, seq.remaining))
        return Reservation(seq.lease, length, run=min(seq.pending, self._config.chunk_size))

    def _prefix_being_read(self, seq: SequenceState) -> Awaited | None:
        """The longest prefix of the sequence that a running prompt is about to cache. Waiting saves computing it."""
        pool = self._pool
        hit = len(seq.lease.shared)
        if not pool.reuse or hit >= pool.whole_pages(seq.reusable):
            return None
        next_page = pool.keys.page_key(seq.tokens, hit, pool.page_size)
        shared = {
            other: pool.whole_pages(seq.shared_with(other))
            for other in self._queue.running
            if not other.decoding
            # A fetch from a prefill worker can be slow, so only other choices of the same prompt wait for it.
            and (not (other.fetch and other.request.hand_off) or other.request.prompt == seq.request.prompt)
            and pool.keys.page_key(other.tokens, hit, pool.page_size) == next_page
        }
        ahead = [Awaited(other, pages) for other, pages in shared.items() if pages > max(hit, len(other.lease.shared))]
        return max(ahead, key=attrgetter("pages"), default=None)
