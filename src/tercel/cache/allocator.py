"""What the allocators of all cache groups share. Each page is free, in the radix tree, or private to one lease."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from tercel.cache.groups import CacheGroup
from tercel.cache.lease import Lease
from tercel.cache.radix import CachedPage, Node
from tercel.core.errors import InvariantError


class Allocator(ABC):
    """Hands out one group's pages, and keeps the group's part of each lease. A recurrent group's page is one state."""

    def __init__(self, index: int, group: CacheGroup, size: int, page_size: int) -> None:
        self.index = index
        self.lazy = group.lazy
        self.window = group.window
        self.recurrent = group.recurrent
        self.sparse = bool(group.window) or group.recurrent  # a node of the radix tree may lack this group's page
        self.size = size
        self.before_eviction: Callable[[CachedPage], None] = lambda page: None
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

    @abstractmethod
    def first_needed(self, resume_page: int) -> int:
        """The first page that rows from `resume_page` on need."""

    @abstractmethod
    def resumes_after(self, node: Node) -> bool:
        """Whether the group has what the rows after this node need."""

    @abstractmethod
    def open(self, lease: Lease) -> None:
        """Lock the cached pages that a new lease needs from its prefix hit."""

    @abstractmethod
    def missing(self, lease: Lease, length: int) -> int:
        """How many more pages the lease needs for this length."""

    @abstractmethod
    def grow(self, lease: Lease) -> None:
        """Give the lease one of its missing pages. One must be free."""

    @abstractmethod
    def reserved(self, lease: Lease, expected_length: int, run: int) -> int:
        """How many more pages to set aside for the lease to reach this length, in steps of at most `run` tokens."""

    @abstractmethod
    def can_resume(self, lease: Lease, page: int) -> bool:
        """Whether the lease holds the earlier pages, or the snapshot slot, that rows from this page on need."""

    @abstractmethod
    def numbers(self, lease: Lease, end: int) -> list[int | None]:
        """The group's page for each of the lease's first `end` pages of tokens, or None where the lease has none."""

    @abstractmethod
    def close(self, lease: Lease) -> None:
        """Let go of all that the lease holds."""

    @abstractmethod
    def _holdings(self, lease: Lease) -> tuple[list[CachedPage], list[int]]:
        """The lease's locked pages, and its private ones."""

    def resumable(self, path: Sequence[Node], length: int) -> int:
        """The longest prefix, of at most `length` nodes, for which the group has what later rows need."""
        return self.last_resume_page(lambda index: path[index].pages[self.index] is not None, 0, length)

    def last_resume_page(self, has_page: Callable[[int], bool], first: int, end: int) -> int:
        """The last page up to `end` at which a request can resume, if the group has only the pages of `has_page`.

        The pages before `first` count as present.
        """
        index = end - 1
        while index >= max(self.first_needed(end), first):
            if not has_page(index):
                end = index
            index -= 1
        return end

    def take(self) -> int:
        """Take a free page."""
        if self._returned:
            return self._returned.pop()
        self._first_untouched += 1
        return self._first_untouched - 1

    def held_only_by(self, leases: Sequence[Lease]) -> int:
        """How many pages would become available if these leases were closed."""
        holders, private = self._all_holdings(leases)
        return len(private) + sum(count == page.locks for page, count in holders.items())

    def is_evictable(self, node: Node) -> bool:
        return node.pages[self.index] in self._evictable

    def next_to_evict(self) -> Node:
        return next(iter(self._evictable)).node

    def evict(self, node: Node) -> None:
        """Free the node's page, which must be unlocked, if the node has one."""
        if page := node.pages[self.index]:
            self.before_eviction(page)
            del self._evictable[page]
            self._returned.append(page.number)
            node.pages[self.index] = None

    def audit(self, nodes: Sequence[Node], leases: Sequence[Lease]) -> None:
        """Check that every page has exactly one owner, and that locks match their holders."""
        cached = [page for node in nodes if (page := node.pages[self.index])]
        holders, private = self._all_holdings(leases)
        owned = self._returned + [page.number for page in cached] + private
        if sorted(owned) != list(range(self._first_untouched)) or self._first_untouched > self.size:
            raise InvariantError(f"{len(owned)} pages are accounted for, out of {self._first_untouched} handed out")
        if holders != Counter({page: page.locks for page in cached}):
            raise InvariantError("the tree's locks differ from the leases that hold them")
        if self._evictable.keys() != {page for page in cached if not page.locks}:
            raise InvariantError("the eviction queue differs from the unlocked pages")

    def _all_holdings(self, leases: Sequence[Lease]) -> tuple[Counter[CachedPage], list[int]]:
        """How many of these leases lock each cached page, and their private pages."""
        holders = Counter[CachedPage]()
        all_private = []
        for lease in leases:
            locked, private = self._holdings(lease)
            holders.update(locked)
            all_private += private
        return holders, all_private

    def _page_of(self, node: Node) -> CachedPage:
        page = node.pages[self.index]
        if page is None:
            raise InvariantError("a lease holds a page that the tree has evicted")
        return page

    def _lock(self, page: CachedPage) -> int:
        page.locks += 1
        self._evictable.pop(page, None)
        return page.number

    def _unlock(self, page: CachedPage) -> None:
        page.locks -= 1
        if not page.locks:
            self._evictable[page] = None


def common_resume_page(groups: Sequence[Allocator], last_of: Callable[[Allocator, int], int], end: int) -> int:
    """The last page up to `end` at which all groups can resume. `last_of(group, end)` is the same for one group.

    A group that can resume at one page may be unable to at an earlier one, so this repeats until all agree.
    """
    while (served := min((last_of(group, end) for group in groups), default=end)) < end:
        end = served
    return end
