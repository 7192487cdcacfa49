"""The pool of KV pages. Every page is free, in the radix tree, or private to one lease."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from tercel.cache.events import Journal
from tercel.cache.keys import KeyScheme
from tercel.cache.radix import Node, RadixTree
from tercel.core.errors import InvariantError


@dataclass(eq=False, slots=True)
class Lease:
    """One request's pages, in order. The leading ones are shared through the tree, and stay locked there."""

    page_size: int
    salt: str
    pages: list[int] = field(default_factory=list)
    shared: list[Node] = field(default_factory=list)
    length: int = 0  # slots that the next step may use
    draft_length: int = 0  # leading slots whose draft KV is valid, for a draft that may fall behind

    def advance_draft(self, length: int) -> None:
        for node in self.shared[self.draft_length // self.page_size : length // self.page_size]:
            node.has_draft_kv = True
        self.draft_length = length

    def adopt_draft(self) -> None:
        """Skip the shared pages whose draft KV another request has written."""
        page = self.draft_length // self.page_size
        while page < len(self.shared) and self.shared[page].has_draft_kv:
            page += 1
            self.draft_length = page * self.page_size

    def slot(self, index: int) -> int:
        return self.pages[index // self.page_size] * self.page_size + index % self.page_size

    def moves(self, start: int, nodes: Sequence[int]) -> list[tuple[int, int]]:
        """The (source, target) slots that turn a path through the tree at `start` into a run."""
        return [
            (self.slot(start + node), self.slot(start + depth)) for depth, node in enumerate(nodes) if node != depth
        ]


class PagePool:
    def __init__(self, pages: int, page_size: int, keys: KeyScheme, reuse: bool = True) -> None:
        self.size = pages
        self.page_size = page_size
        self.keys = keys
        self.reuse = reuse
        self.evictions = 0
        self.journal: Journal | None = None  # set where KV events are published
        self._tree = RadixTree()
        # Returned pages are used again before new ones, so that memory is touched only as far as it is needed.
        self._returned: list[int] = []
        self._first_untouched = 0

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._first_untouched

    @property
    def evictable(self) -> int:
        return self._tree.evictable

    @property
    def available(self) -> int:
        return self.free + self.evictable

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def open(self, tokens: Sequence[int], usable: int, salt: str) -> Lease:
        """Lock the longest cached prefix that the first `usable` tokens identify."""
        lease = Lease(self.page_size, salt)
        for index in range(self.keys.whole_pages(usable, self.page_size)):
            node = self._tree.lock_child(*self._place(lease, tokens, index))
            if node is None:
                break
            lease.shared.append(node)
            lease.pages.append(node.page)
            lease.length += self.page_size
        return lease

    def extend(self, lengths: Sequence[tuple[Lease, int]]) -> bool:
        """Grow every lease to its length, evicting as needed, or change nothing. This is the only way to get slots."""
        missing = [max(self.pages_for(length) - len(lease.pages), 0) for lease, length in lengths]
        if sum(missing) > self.available:
            return False
        for (lease, length), count in zip(lengths, missing, strict=True):
            lease.pages += [self._take_page() for _ in range(count)]
            lease.length = length
        return True

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, trim: bool = True) -> None:
        """Share the pages that the first `length` slots fill, and with `trim` free the slots after those."""
        if trim:
            kept = self.pages_for(length)
            self._returned += reversed(lease.pages[kept:])
            del lease.pages[kept:]
            lease.length = length
        if self.reuse:
            for index in range(len(lease.shared), self.keys.whole_pages(length, self.page_size)):
                self._share(lease, tokens, index)

    def close(self, lease: Lease) -> None:
        self._returned += reversed(lease.pages[len(lease.shared) :])
        self._tree.unlock(lease.shared)
        lease.pages = []
        lease.shared = []
        lease.length = 0
        lease.draft_length = 0

    def flush(self) -> None:
        """Empty the tree. No lease may be open."""
        while self._tree.evictable:
            self._returned.append(self._tree.evict())
        if self.journal:
            self.journal.cleared()

    def audit(self, leases: Iterable[Lease]) -> None:
        """Check that every page has exactly one owner, and that locks match their holders."""
        nodes = list(self._tree)
        holders = Counter[Node]()
        owned = self._returned + [node.page for node in nodes]
        for lease in leases:
            holders.update(lease.shared)
            owned += lease.pages[len(lease.shared) :]
            if lease.pages[: len(lease.shared)] != [node.page for node in lease.shared]:
                raise InvariantError("a lease's pages differ from the tree's")
        if sorted(owned) != list(range(self._first_untouched)) or self._first_untouched > self.size:
            raise InvariantError(f"{len(owned)} pages are accounted for, out of {self._first_untouched} handed out")
        if holders != Counter({node: node.locks for node in nodes}):
            raise InvariantError("the tree's locks differ from the leases that hold them")
        if self.evictable != sum(node.locks == 0 for node in nodes):
            raise InvariantError("the eviction queue differs from the unlocked nodes")

    def _place(self, lease: Lease, tokens: Sequence[int], index: int) -> tuple[Node | None, Hashable]:
        key = self.keys.page_key(tokens, index, self.page_size)
        return (lease.shared[index - 1], key) if index else (None, (lease.salt, key))

    def _share(self, lease: Lease, tokens: Sequence[int], index: int) -> None:
        parent, key = self._place(lease, tokens, index)
        node = self._tree.lock_child(parent, key)
        if node is None:
            node = self._tree.add_locked_child(parent, key, lease.pages[index])
            node.has_draft_kv = lease.draft_length >= (index + 1) * self.page_size
            if self.journal:
                page_key = self.keys.page_key(tokens, index, self.page_size)
                self.journal.stored(node.page, parent.page if parent else None, page_key, lease.salt)
        else:
            # Another request computed the same page first. Ours goes back, and our draft KV with it.
            self._returned.append(lease.pages[index])
            lease.pages[index] = node.page
            if not node.has_draft_kv:
                lease.draft_length = min(lease.draft_length, index * self.page_size)
        lease.shared.append(node)

    def _take_page(self) -> int:
        if self._returned:
            return self._returned.pop()
        if self._first_untouched < self.size:
            self._first_untouched += 1
            return self._first_untouched - 1
        self.evictions += 1
        page = self._tree.evict()
        if self.journal:
            self.journal.removed(page)
        return page
