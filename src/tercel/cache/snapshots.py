"""The slots of a recurrent cache group: each request's live state, and the snapshots from which others can resume."""

from collections.abc import Sequence

from tercel.backends.recurrent import NO_STATE
from tercel.cache.allocator import Allocator
from tercel.cache.lease import Lease
from tercel.cache.radix import CachedPage, Node
from tercel.cache.resume_points import Worth
from tercel.core.step import StateSlots

_PROMPT_SPACING = 256  # about the most tokens that are read again after a prompt is aborted or retracted


class StateAllocator(Allocator):
    """Hands out the group's slots. A snapshot is the state at the end of a page, and is its node's page in this group.

    A request needs a live slot, and one more if it is to be handed off. Other snapshots are taken if there is room:
    at its resume points, and at the latest page edge, in case its text ends there. Such an edge snapshot has a worth
    of 0 while the text goes on, and the next snapshot replaces it.

    The snapshot with the earliest expiry is evicted first. Time is counted in requests. A `Worth.HEADER` snapshot
    expires after as many requests as the group has slots, and the others in proportion to their worth.
    """

    _requests = 0  # the clock of expiries

    def first_needed(self, resume_page: int) -> int:
        return resume_page - 1

    def resumable(self, path: Sequence[Node], length: int) -> int:
        """A faster form of the general search, since this one runs in decoding steps."""
        while length and not self.resumes_after(path[length - 1]):
            length -= 1
        return length

    def resumes_after(self, node: Node) -> bool:
        return node.pages[self.index] is not None

    def open(self, lease: Lease) -> None:
        lease.states[self.index] = StateSlots(live=NO_STATE)
        for node in lease.shared:
            if (snapshot := node.pages[self.index]) and snapshot.worth == Worth.SHARED:
                self._renew(snapshot, Worth.SHARED)
        self.rewind(lease, len(lease.shared))

    def rewind(self, lease: Lease, pages: int) -> None:
        """Put the lease's state back to the latest snapshot within its first `pages` shared pages."""
        self._release_all(lease)
        page = self.resumable(lease.shared, pages)
        position = page * self._page_size
        lease.tables[self.index].written = position
        if page:
            snapshot = self._page_of(lease.shared[page - 1])
            self._renew(snapshot, Worth.TEXT_END)
            lease.states[self.index].snapshots[position] = self._lock(snapshot)

    def missing(self, lease: Lease, length: int) -> int:
        return (lease.states[self.index].live == NO_STATE) + (not self.can_resume(lease, lease.hand_off_page))

    def grow(self, lease: Lease) -> None:
        if lease.states[self.index].live == NO_STATE:
            lease.states[self.index].live = self.take()
            self._requests += 1
        else:
            self.add_snapshot(lease, lease.hand_off_page)

    def reserved(self, lease: Lease, expected_length: int, run: int) -> int:
        """The lease's missing slots, and one for a snapshot while the target has a resume point ahead of it."""
        reads_prompt = not self.lazy and any(self._is_ahead(lease, page) for page in lease.resume_pages)
        return self.missing(lease, expected_length) + reads_prompt

    def wanted(self, lease: Lease, run_end: int) -> dict[int, Worth]:
        """The pages at whose ends the next step should take snapshots.

        The text may end, or be retracted, after any step. So the page edges on both sides of the run's end are wanted.
        A request seldom ends inside its prompt, so there they are wanted only every `_PROMPT_SPACING` tokens.
        A long accepted path may pass later edges too, but slots for those would evict more than they save.
        A lazy draft may not run at all, so it skips the resume points that are worth less than a fork.
        """
        edge = run_end // self._page_size
        points = {}
        if run_end >= lease.prompt_length or run_end - self._last_snapshot(lease) >= _PROMPT_SPACING:
            points = {edge: Worth.TEXT_END, edge + 1: Worth.TEXT_END}
        for page, worth in lease.resume_pages.items():
            if not self.lazy or worth >= Worth.FORK:
                points[page] = max(worth, points.get(page, worth))
        return {
            page: worth
            for page, worth in points.items()
            if self._is_ahead(lease, page) and page * self._page_size <= lease.length
        }

    def has_room_for(self, worth: Worth) -> bool:
        """Whether a slot is free, or an evictable snapshot expires no later than a new one of this worth would."""
        return bool(self.free or (self.evictable and self._next_to_expire().expiry <= self._expiry(worth)))

    def next_to_evict(self) -> Node:
        return self._next_to_expire().node

    def add_snapshot(self, lease: Lease, page: int) -> None:
        """Take a free slot for the state at the end of the first `page` pages."""
        lease.states[self.index].snapshots[page * self._page_size] = self.take()

    def commit(self, lease: Lease, tokens: Sequence[int], whole_pages: int) -> None:
        """Give the new snapshots to their nodes, and let go of every slot that the lease has no more use for.

        `whole_pages` pages have complete keys. A snapshot after those stays private until its node can be made.
        """
        written = lease.tables[self.index].written
        for position in sorted(lease.states[self.index].snapshots):
            page = position // self._page_size
            taken = position <= written
            if taken and page <= len(lease.shared) and not self._cached(lease, position):
                self._share(lease, page)
                if lease.resume_pages.get(page) == Worth.HEADER:
                    self._take_over_from_earlier_turns(lease, tokens, page)
            is_next_source = position == written
            waits_for_node = taken and page > whole_pages
            if not (is_next_source or waits_for_node or page == lease.hand_off_page):
                self._release(lease, position)
        self._renew_resume_points(lease)  # they must outlast a long reply

    def can_resume(self, lease: Lease, page: int) -> bool:
        return not page or page * self._page_size in lease.states[self.index].snapshots

    def numbers(self, lease: Lease, end: int) -> list[int | None]:
        snapshots = lease.states[self.index].snapshots
        return [snapshots.get(page * self._page_size) for page in range(1, end + 1)]

    def release_live(self, lease: Lease) -> None:
        slots = lease.states[self.index]
        if slots.live != NO_STATE:
            self._returned.append(slots.live)
            slots.live = NO_STATE

    def close(self, lease: Lease) -> None:
        """Release the lease's slots. Its latest cached snapshot now marks the end of a text, and gets that worth."""
        self._release_all(lease)
        self.release_live(lease)
        if last := self.resumable(lease.shared, len(lease.shared)):
            self._renew(self._page_of(lease.shared[last - 1]), Worth.TEXT_END)

    def _holdings(self, lease: Lease) -> tuple[list[CachedPage], list[int]]:
        slots = lease.states[self.index]
        locked = []
        private = [] if slots.live == NO_STATE else [slots.live]
        for position, slot in slots.snapshots.items():
            if snapshot := self._cached(lease, position):
                locked.append(snapshot)
            else:
                private.append(slot)
        return locked, private

    def _last_snapshot(self, lease: Lease) -> int:
        """The position, in tokens, of the last cached snapshot on the lease's path, or 0."""
        return self.resumable(lease.shared, len(lease.shared)) * self._page_size

    def _is_ahead(self, lease: Lease, page: int) -> bool:
        """Whether the lease's state has yet to reach the end of this page, and has no slot for a snapshot there."""
        return page * self._page_size > lease.tables[self.index].written and not self.can_resume(lease, page)

    def _share(self, lease: Lease, page: int) -> None:
        """Give a private snapshot to its node, and drop the edge snapshot that it replaces."""
        snapshots = lease.states[self.index].snapshots
        position = page * self._page_size
        node = lease.shared[page - 1]
        if snapshot := node.pages[self.index]:  # another request took the same snapshot first
            self._returned.append(snapshots[position])
            snapshots[position] = self._lock(snapshot)
        else:
            snapshot = CachedPage(snapshots[position], node, written=True, expiry=self._expiry(Worth.TEXT_END))
            node.pages[self.index] = snapshot
        self._renew_resume_points(lease)
        if earlier := self.resumable(lease.shared, page - 1):
            replaced = self._page_of(lease.shared[earlier - 1])
            if not (replaced.worth or replaced.locks):
                self.evict(replaced.node)

    def _take_over_from_earlier_turns(self, lease: Lease, tokens: Sequence[int], page: int) -> None:
        """Demote the snapshots before earlier turns' headers, now that this turn has its own after `page` pages.

        A chat then keeps about one header snapshot. If the turns only append to the text, as in a tool loop, the first
        turn's snapshot is kept too. At the user's next message, templates drop the reasoning of all those turns, so
        that request resumes from the first turn.
        """
        tail = tuple(tokens[page * self._page_size : lease.prompt_length])
        self._page_of(lease.shared[page - 1]).prompt_tail = tail
        first = True
        for pages, node in enumerate(lease.shared[: page - 1], start=1):
            snapshot = node.pages[self.index]
            if not snapshot or snapshot.worth != Worth.HEADER:
                continue
            start = pages * self._page_size
            if first and tuple(tokens[start : start + len(snapshot.prompt_tail)]) == snapshot.prompt_tail:
                snapshot.expiry = self._expiry(Worth.FORK)  # the text will fork there, but later than its next turn
            else:
                snapshot.worth = Worth.TEXT_END
                snapshot.expiry = self._expiry(Worth.TEXT_END)
            first = False

    def _renew_resume_points(self, lease: Lease) -> None:
        for page, worth in lease.resume_pages.items():
            if 0 < page <= len(lease.shared) and (snapshot := lease.shared[page - 1].pages[self.index]):
                self._renew(snapshot, worth)

    def _renew(self, snapshot: CachedPage, worth: Worth) -> None:
        snapshot.expiry = max(snapshot.expiry if snapshot.worth else 0, self._expiry(worth))
        snapshot.worth = max(snapshot.worth, worth)
        if not snapshot.locks:
            self._evictable.move_to_end(snapshot)

    def _expiry(self, worth: Worth) -> float:
        return self._requests + self.size * worth / Worth.HEADER

    def _next_to_expire(self) -> CachedPage:
        """The evictable snapshot with the earliest expiry, and among equals the least recently used."""
        return min(self._evictable, key=lambda snapshot: snapshot.expiry)

    def _cached(self, lease: Lease, position: int) -> CachedPage | None:
        """The tree's entry for one of the lease's snapshots, or None while that snapshot is private."""
        page = position // self._page_size
        snapshot = lease.shared[page - 1].pages[self.index] if page <= len(lease.shared) else None
        return snapshot if snapshot and snapshot.number == lease.states[self.index].snapshots[position] else None

    def _release_all(self, lease: Lease) -> None:
        for position in sorted(lease.states[self.index].snapshots):
            self._release(lease, position)

    def _release(self, lease: Lease, position: int) -> None:
        snapshot = self._cached(lease, position)
        slot = lease.states[self.index].snapshots.pop(position)
        if snapshot:
            self._unlock(snapshot)
        else:
            self._returned.append(slot)
