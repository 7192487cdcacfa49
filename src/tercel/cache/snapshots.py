"""The slots of a recurrent cache group: each request's live state, and the snapshots from which others can resume."""

from collections.abc import Sequence

from tercel.backends.recurrent import NO_STATE
from tercel.cache.allocator import Allocator
from tercel.cache.lease import Lease
from tercel.cache.radix import CachedPage, Node
from tercel.core.step import StateSlots

# An earlier turn is rendered without the end of its generation header, which is never this long.
_HEADER_TOKENS = 16
# Each further snapshot is this many times as far from the prompt's end, so a late edit costs little.
_SPACING = 8


def earlier_snapshots(prompt_length: int) -> list[int]:
    """After how many of a prompt's tokens to take snapshots, besides at its end. The most useful come first."""
    positions = []
    distance = _HEADER_TOKENS
    while distance < prompt_length:
        positions.append(prompt_length - distance)
        distance *= _SPACING
    return positions


class StateAllocator(Allocator):
    """Hands out the group's slots. A snapshot is the state at the end of a page, and is its node's page in this group.

    A request needs one live slot. Its snapshots are optional, and it holds only those from the latest resume point on.
    """

    def first_needed(self, resume_page: int) -> int:
        return resume_page - 1

    def resumable(self, path: Sequence[Node], length: int) -> int:
        while length and not self.resumes_after(path[length - 1]):
            length -= 1
        return length

    def resumes_after(self, node: Node) -> bool:
        return node.pages[self.index] is not None

    def open(self, lease: Lease) -> None:
        lease.states[self.index] = StateSlots(live=NO_STATE)
        self.rewind(lease, len(lease.shared))

    def rewind(self, lease: Lease, pages: int) -> None:
        """Put the lease's state back to the latest snapshot within its first `pages` shared pages."""
        self._release_snapshots(lease)
        page = self.resumable(lease.shared, pages)
        position = page * self._page_size
        lease.tables[self.index].written = position
        if page:
            snapshot = self._page_of(lease.shared[page - 1])
            snapshot.provisional = False
            lease.states[self.index].snapshots[position] = self._lock(snapshot)

    def missing(self, lease: Lease, length: int) -> int:
        return int(lease.states[self.index].live == NO_STATE)

    def grow(self, lease: Lease) -> None:
        lease.states[self.index].live = self.take()

    def reserved(self, lease: Lease, expected_length: int, run: int) -> int:
        """A live slot, and for a prompt one snapshot too."""
        return self.missing(lease, expected_length) + (run > 1)

    def wanted(self, lease: Lease, run_end: int) -> list[int]:
        """The pages at whose ends the next step should take snapshots, the most useful first.

        The text may end, or be retracted, after any step. So the page edges on both sides of the run's end are wanted.
        """
        pages = dict.fromkeys([*lease.resume_pages, run_end // self._page_size, run_end // self._page_size + 1])
        written = lease.tables[self.index].written
        return [page for page in pages if written < page * self._page_size <= lease.length]

    def add_snapshot(self, lease: Lease, page: int) -> None:
        """Take a free slot for the state at the end of the first `page` pages."""
        lease.states[self.index].snapshots[page * self._page_size] = self.take()

    def share_snapshots(self, lease: Lease) -> None:
        """Give the snapshots that have been taken to their nodes, and free the slots that no pass reached."""
        snapshots = lease.states[self.index].snapshots
        for position, slot in list(snapshots.items()):
            page = position // self._page_size
            if position > lease.tables[self.index].written:
                self._release(lease, position)
            elif page <= len(lease.shared) and not self._cached(lease, position):
                node = lease.shared[page - 1]
                if snapshot := node.pages[self.index]:  # another request took the same snapshot first
                    self._returned.append(slot)
                    snapshots[position] = self._lock(snapshot)
                else:
                    node.pages[self.index] = CachedPage(slot, node, written=True, provisional=True)

    def slide(self, lease: Lease, resume_page: int) -> None:
        """Keep the latest snapshot up to `resume_page`, and let go of those before it. Provisional ones are freed."""
        snapshots = lease.states[self.index].snapshots
        passed = sorted(position for position in snapshots if position <= resume_page * self._page_size)
        for position in passed[:-1]:
            snapshot = self._cached(lease, position)
            self._release(lease, position)
            if snapshot and position // self._page_size in lease.resume_pages:
                snapshot.provisional = False
            elif snapshot and snapshot.provisional and not snapshot.locks:
                self.evict(snapshot.node)

    def can_resume(self, lease: Lease, page: int) -> bool:
        return not page or page * self._page_size in lease.states[self.index].snapshots

    def numbers(self, lease: Lease, end: int) -> list[int | None]:
        snapshots = lease.states[self.index].snapshots
        return [snapshots.get(page * self._page_size) for page in range(1, end + 1)]

    def close(self, lease: Lease) -> None:
        self._release_snapshots(lease)
        slots = lease.states[self.index]
        if slots.live != NO_STATE:
            self._returned.append(slots.live)
            slots.live = NO_STATE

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

    def _cached(self, lease: Lease, position: int) -> CachedPage | None:
        """The tree's entry for one of the lease's snapshots, or None while that snapshot is private."""
        page = position // self._page_size
        snapshot = lease.shared[page - 1].pages[self.index] if page <= len(lease.shared) else None
        return snapshot if snapshot and snapshot.number == lease.states[self.index].snapshots[position] else None

    def _release_snapshots(self, lease: Lease) -> None:
        """Let go of all. They mark where the text has ended, so they stay cached."""
        for position in sorted(lease.states[self.index].snapshots):
            if snapshot := self._cached(lease, position):
                snapshot.provisional = False
            self._release(lease, position)

    def _release(self, lease: Lease, position: int) -> None:
        snapshot = self._cached(lease, position)
        slot = lease.states[self.index].snapshots.pop(position)
        if snapshot:
            self._unlock(snapshot)
        else:
            self._returned.append(slot)
