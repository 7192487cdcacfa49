"""The pool of KV pages: leases over all cache groups, and the prefix cache that they share."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tercel.cache.allocator import PageAllocator
from tercel.cache.events import Journal
from tercel.cache.keys import KeyScheme
from tercel.cache.lease import Lease
from tercel.cache.radix import Node, RadixTree
from tercel.cache.shape import PoolShape, most_pages_held


class Reservation(NamedTuple):
    """What a request is expected to need."""

    lease: Lease
    expected_length: int
    run: int  # the most slots that one step adds


class Usage(NamedTuple):
    """Tokens, which add up to the pool's size."""

    free: int
    evictable: int
    held: int


class PagePool:
    """`reuse` turns the prefix cache on. A `journal` is told of every change to it."""

    def __init__(self, shape: PoolShape, keys: KeyScheme, reuse: bool = True, journal: Journal | None = None) -> None:
        self.page_size = shape.page_size
        self.keys = keys
        self.reuse = reuse
        self.journal = journal
        self.evictions = 0
        self.groups = [
            PageAllocator(index, group, pages, shape.page_size)
            for index, (group, pages) in enumerate(zip(shape.groups, shape.pages, strict=True))
        ]
        # This group has a page for every cached or leased token.
        self.full = next(group for group in self.groups if not (group.window or group.lazy))
        self._windows = [group for group in self.groups if group.window]
        self._tree = RadixTree()

    def usage(self) -> Usage:
        """How the pool's tokens are used. The group that is closest to running out stands for the pool."""
        group = min((self.full, *self._windows), key=lambda group: group.available / group.size)
        tokens = self.full.size * self.page_size
        free = tokens * group.free // group.size
        available = tokens * group.available // group.size
        return Usage(free, evictable=available - free, held=tokens - available)

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def open(self, tokens: Sequence[int], usable: int, salt: str) -> Lease:
        """Lock the longest prefix of the first `usable` tokens that every group can serve."""
        pages = self.keys.whole_pages(usable, self.page_size)
        path = self._tree.match(self._key(tokens, index, salt) for index in range(pages))
        lease = Lease(len(self.groups), self.page_size, salt)
        lease.shared += path[: self._resumable(path)]
        branches = path and path[-1].children
        lease.resume_pages = [len(path), pages] if branches else [pages]
        lease.length = len(lease.shared) * self.page_size
        for group in self.groups:
            group.open(lease)
        return lease

    def has_room(self, reservations: Sequence[Reservation]) -> bool:
        return all(
            sum(self._reserved(group, entry) for entry in reservations) <= group.available for group in self.groups
        )

    def extend(self, lengths: Sequence[tuple[Lease, int]]) -> bool:
        """Grow every lease to its length, evicting as needed, or change nothing. This is the only way to get slots."""
        wanted = [(lease.page_tables, self.pages_for(length)) for lease, length in lengths]
        for group in self.groups:
            if sum(max(pages - len(tables[group.index]), 0) for tables, pages in wanted) > group.available:
                return False
        for tables, pages in wanted:
            for group, table in zip(self.groups, tables, strict=True):
                while len(table) < pages:
                    table.append(self._take_page(group))
        for lease, length in lengths:
            lease.length = length
        return True

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, trim: bool = True) -> None:
        """Share the pages that the first `length` slots fill, and slide the windows. `trim` frees the later slots."""
        if trim:
            kept = self.pages_for(length)
            for group in self.groups:
                group.truncate(lease, kept)
            lease.length = length
        if self.reuse:
            for _ in range(len(lease.shared), self.keys.whole_pages(length, self.page_size)):
                self._share(lease, tokens)
        if self._windows:
            # The same tokens, sent again or handed off, would resume here.
            self.slide(lease, self.keys.whole_pages(length - 1, self.page_size))

    def slide(self, lease: Lease, resume_page: int) -> None:
        """Let go of the window groups' pages that no row from `resume_page` on can see."""
        for group in self._windows:
            group.slide(lease, resume_page)

    def can_resume(self, lease: Lease, page: int) -> bool:
        """Whether no window of the lease has slid past what rows from this page on can see."""
        return all(lease.tables[group.index].first <= group.first_needed(page) for group in self._windows)

    def close(self, lease: Lease) -> None:
        for group in self.groups:
            group.truncate(lease, 0)
        lease.shared.clear()
        lease.length = 0

    def flush(self) -> None:
        """Empty the tree. No lease may be open."""
        while self.full.evictable:
            self._remove(self.full.next_to_evict())
        if self.journal:
            self.journal.cleared()

    def audit(self, leases: Iterable[Lease]) -> None:
        """Check that every page of every group has exactly one owner, and that locks match their holders."""
        nodes = list(self._tree)
        leases = list(leases)
        for group in self.groups:
            group.audit(nodes, leases)

    def _key(self, tokens: Sequence[int], index: int, salt: str) -> Hashable:
        key = self.keys.page_key(tokens, index, self.page_size)
        return key if index else (salt, key)

    def _resumable(self, path: Sequence[Node]) -> int:
        """The length of the path's longest prefix whose last window is cached in every window group."""
        length = len(path)
        if self._windows:
            for index in reversed(range(length)):
                needing = [group for group in self._windows if index >= group.first_needed(length)]
                if not needing:
                    break
                if not all(path[index].pages[group.index] for group in needing):
                    length = index
        return length

    def _reserved(self, group: PageAllocator, reservation: Reservation) -> int:
        table = reservation.lease.tables[group.index]
        pages = self.pages_for(reservation.expected_length)
        if group.window:
            pages = min(pages, table.first + most_pages_held(group.window, reservation.run, self.page_size))
        return pages - len(table.pages)

    def _share(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Put the lease's first private page in the tree."""
        index = len(lease.shared)
        parent = lease.shared[-1] if index else None
        key = self._key(tokens, index, lease.salt)
        node = self._tree.child(parent, key)
        if node is None:
            node = self._tree.add(parent, key, len(self.groups))
            if self.journal:
                self.journal.stored(node, parent, self.keys.page_key(tokens, index, self.page_size), lease.salt)
        for group in self.groups:
            group.share(lease, node)
        lease.shared.append(node)

    def _take_page(self, group: PageAllocator) -> int:
        if not group.free:
            node = group.next_to_evict()
            if group.window:  # an inner node stays, since a longer prefix may not need this page
                group.evict(node)
                self._prune(node)
            else:
                self._evict(node)
        return group.take()

    def _prune(self, node: Node | None) -> None:
        """Evict leaves from which no request could resume, so that routers stop counting on them."""
        while node and not node.children and self.full.is_evictable(node):
            if all(group.has_window_before(node) for group in self._windows):
                return
            self._evict(node)
            node = node.parent

    def _evict(self, leaf: Node) -> None:
        self._remove(leaf)
        self.evictions += 1
        if self.journal:
            self.journal.removed(leaf)

    def _remove(self, leaf: Node) -> None:
        self._tree.remove(leaf)
        for group in self.groups:
            group.evict(leaf)
