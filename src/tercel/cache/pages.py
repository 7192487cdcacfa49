"""The pages of a cache group that keeps KV, and the group's page table in each lease."""

from collections.abc import Iterable

from tercel.cache.allocator import Allocator
from tercel.cache.lease import Lease
from tercel.cache.radix import CachedPage, Node
from tercel.cache.shape import most_pages_held
from tercel.core.errors import InvariantError


class PageAllocator(Allocator):
    @property
    def null_page(self) -> int:
        """The number that stands for a page that has left the window. It is an extra page, which is never written."""
        return self.size

    def first_needed(self, resume_page: int) -> int:
        return 0 if self.window is None else max(resume_page * self._page_size - self.window, 0) // self._page_size

    def resumes_after(self, node: Node) -> bool:
        assert self.window
        ancestor: Node | None = node
        for _ in range(-(-self.window // self._page_size)):
            if ancestor is None:
                break
            if ancestor.pages[self.index] is None:
                return False
            ancestor = ancestor.parent
        return True

    def open(self, lease: Lease) -> None:
        table = lease.tables[self.index]
        table.first = self.first_needed(len(lease.shared))
        table.pages += [self.null_page] * table.first
        table.pages += [self._lock(self._page_of(node)) for node in lease.shared[table.first :]]

    def missing(self, lease: Lease, length: int) -> int:
        return max(-(-length // self._page_size) - len(lease.page_tables[self.index]), 0)

    def grow(self, lease: Lease) -> None:
        lease.page_tables[self.index].append(self.take())

    def reserved(self, lease: Lease, expected_length: int, run: int) -> int:
        table = lease.tables[self.index]
        pages = -(-expected_length // self._page_size)
        if self.window:
            pages = min(pages, table.first + most_pages_held(self.window, run, self._page_size))
        return pages - len(table.pages)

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

        Shared pages stay cached, but are the first to be evicted, unless a later request is likely to resume there.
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

    def can_resume(self, lease: Lease, page: int) -> bool:
        return lease.tables[self.index].first <= self.first_needed(page)

    def numbers(self, lease: Lease, end: int) -> list[int | None]:
        table = lease.tables[self.index]
        return [None if index < table.first else table.pages[index] for index in range(end)]

    def truncate(self, lease: Lease, kept: int) -> None:
        """Let go of all pages but the first `kept`."""
        table = lease.tables[self.index]
        if kept < len(table.pages):
            # From the leaf up, so that a node becomes evictable only after all its descendants.
            self._release(lease, reversed(range(max(kept, table.first), len(table.pages))))
            del table.pages[kept:]
            table.first = min(table.first, kept)

    def close(self, lease: Lease) -> None:
        self.truncate(lease, 0)

    def _holdings(self, lease: Lease) -> tuple[list[CachedPage], list[int]]:
        table = lease.tables[self.index]
        locked = [self._page_of(node) for node in lease.shared[table.first :]]
        leading = [self.null_page] * table.first + [page.number for page in locked]
        if table.pages[: len(leading)] != leading:
            raise InvariantError("a lease's pages differ from the tree's")
        return locked, table.pages[len(leading) :]

    def _release(self, lease: Lease, indices: Iterable[int]) -> None:
        pages = lease.page_tables[self.index]
        for index in indices:
            if index < len(lease.shared):
                self._unlock(self._page_of(lease.shared[index]))
            else:
                self._returned.append(pages[index])
