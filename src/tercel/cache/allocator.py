"""The pages of one cache group. Each is free, in the radix tree, or private to one lease."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from tercel.cache.groups import CacheGroup
from tercel.cache.lease import Lease
from tercel.cache.radix import CachedPage, Node
from tercel.core.errors import InvariantError


class PageAllocator:
    """Hands out the group's pages, and keeps the group's table in each lease."""

    def __init__(self, index: int, group: CacheGroup, size: int, page_size: int) -> None:
        self.index = index
        self.lazy = group.lazy
        self.window = group.window
        self.size = size
        self.null_page = size  # a window group's store has one page more, which is never written
        self._page_size = page_size
        # Returned pages are used again before new ones, so that memory is touched only as far as it is needed.
        self._returned: list[int] = []
        self._first_untouched = 0
        self._evictable: OrderedDict[CachedPage, None] = OrderedDict()  # unlocked, in the order of eviction

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._first_untouched

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    @property
    def available(self) -> int:
        return self.free + self.evictable

    def first_needed(self, resume_page: int) -> int:
        """The first page that rows from `resume_page` on can see."""
        return 0 if self.window is None else max(resume_page * self._page_size - self.window, 0) // self._page_size

    def has_window_before(self, node: Node | None) -> bool:
        """Whether the group has the pages that the rows after this node can see."""
        assert self.window
        for _ in range(-(-self.window // self._page_size)):
            if node is None:
                break
            if node.pages[self.index] is None:
                return False
            node = node.parent
        return True

    def take(self) -> int:
        """Take a free page."""
        if self._returned:
            return self._returned.pop()
        self._first_untouched += 1
        return self._first_untouched - 1

    def is_evictable(self, node: Node) -> bool:
        return node.pages[self.index] in self._evictable

    def next_to_evict(self) -> Node:
        return next(iter(self._evictable)).node

    def evict(self, node: Node) -> None:
        """Free the node's page, which must be unlocked, if the node has one."""
        if page := node.pages[self.index]:
            del self._evictable[page]
            self._returned.append(page.number)
            node.pages[self.index] = None

    def open(self, lease: Lease) -> None:
        """Fill an empty table from the lease's shared nodes."""
        table = lease.tables[self.index]
        table.first = self.first_needed(len(lease.shared))
        table.pages += [self.null_page] * table.first
        table.pages += [self._lock(self._page_of(node)) for node in lease.shared[table.first :]]

    def share(self, lease: Lease, node: Node) -> None:
        """Give the lease's first private page to the node, or exchange it for the page that the node has."""
        table = lease.tables[self.index]
        index = len(lease.shared)
        if index < table.first:
            return
        start = index * self._page_size
        if page := node.pages[self.index]:  # another request computed the same page first
            self._returned.append(table.pages[index])
            table.pages[index] = self._lock(page)
            if not page.written:
                table.written = min(table.written, start)
        else:
            written = not self.lazy or table.written >= start + self._page_size
            node.pages[self.index] = CachedPage(table.pages[index], node, written)

    def slide(self, lease: Lease, resume_page: int) -> None:
        """Let go of the pages that no row from `resume_page` on can see.

        Shared ones stay cached, but are the first to be evicted, unless a later request is likely to resume there.
        """
        table = lease.tables[self.index]
        first = self.first_needed(resume_page)
        if first > table.first:
            self._release(lease, range(table.first, min(first, len(table.pages))))
            for index in range(table.first, min(first, len(lease.shared))):
                page = self._page_of(lease.shared[index])
                if not page.locks and not any(self.first_needed(end) <= index < end for end in lease.resume_pages):
                    self._evictable.move_to_end(page, last=False)
            table.pages[table.first : first] = [self.null_page] * (first - table.first)
            table.first = first

    def truncate(self, lease: Lease, kept: int) -> None:
        """Let go of all pages but the first `kept`."""
        table = lease.tables[self.index]
        if kept < len(table.pages):
            # From the leaf up, so that a node becomes evictable only after all its descendants.
            self._release(lease, reversed(range(max(kept, table.first), len(table.pages))))
            del table.pages[kept:]
            table.first = min(table.first, kept)

    def audit(self, nodes: Sequence[Node], leases: Sequence[Lease]) -> None:
        """Check that every page has exactly one owner, and that locks match their holders."""
        cached = [page for node in nodes if (page := node.pages[self.index])]
        owned = self._returned + [page.number for page in cached]
        holders = Counter[CachedPage]()
        for lease in leases:
            table = lease.tables[self.index]
            locked = [self._page_of(node) for node in lease.shared[table.first :]]
            leading = [self.null_page] * table.first + [page.number for page in locked]
            if table.pages[: len(leading)] != leading:
                raise InvariantError("a lease's pages differ from the tree's")
            holders.update(locked)
            owned += table.pages[len(leading) :]
        if sorted(owned) != list(range(self._first_untouched)) or self._first_untouched > self.size:
            raise InvariantError(f"{len(owned)} pages are accounted for, out of {self._first_untouched} handed out")
        if holders != Counter({page: page.locks for page in cached}):
            raise InvariantError("the tree's locks differ from the leases that hold them")
        if self._evictable.keys() != {page for page in cached if not page.locks}:
            raise InvariantError("the eviction queue differs from the unlocked pages")

    def _page_of(self, node: Node) -> CachedPage:
        page = node.pages[self.index]
        if page is None:
            raise InvariantError("a lease holds a page that the tree has evicted")
        return page

    def _lock(self, page: CachedPage) -> int:
        page.locks += 1
        self._evictable.pop(page, None)
        return page.number

    def _release(self, lease: Lease, indices: Iterable[int]) -> None:
        pages = lease.page_tables[self.index]
        for index in indices:
            if index >= len(lease.shared):
                self._returned.append(pages[index])
                continue
            page = self._page_of(lease.shared[index])
            page.locks -= 1
            if not page.locks:
                self._evictable[page] = None
