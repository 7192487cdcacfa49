"""The prefix cache: which prefixes the radix tree can serve, which it evicts, and which it announces to routers."""

from collections.abc import Hashable, Sequence

from tercel.cache.allocator import Allocator, common_resume_page
from tercel.cache.events import Journal
from tercel.cache.keys import KeyScheme
from tercel.cache.lease import Lease
from tercel.cache.pages import PageAllocator
from tercel.cache.radix import Node, RadixTree


class PrefixCache:
    """Matches prefixes in the radix tree, adds the leases' pages to it, and evicts from it.

    `full` is a group that has a page in every node. A `journal` is told which prefixes requests can resume from.
    """

    def __init__(
        self, groups: Sequence[Allocator], full: Allocator, keys: KeyScheme, page_size: int, journal: Journal | None
    ) -> None:
        self.tree = RadixTree()
        self.evictions = 0
        self._groups = groups
        self._full = full
        self._keys = keys
        self._page_size = page_size
        self._journal = journal
        self._paged = [group for group in groups if isinstance(group, PageAllocator)]
        self._states = [group for group in groups if group.recurrent and not group.lazy]
        self._sparse = [group for group in groups if group.sparse and not group.lazy]  # these can shorten a hit

    def match(self, tokens: Sequence[int], pages: int, salt: str) -> list[Node]:
        """The longest path that follows the first `pages` pages of these tokens."""
        return self.tree.match(self._key(tokens, index, salt) for index in range(pages))

    def resumable(self, path: Sequence[Node]) -> int:
        """The length of the path's longest prefix that every group can serve."""
        return common_resume_page(self._sparse, lambda group, end: group.resumable(path, end), len(path))

    def share(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Put the lease's first private page of KV in the tree."""
        parent = lease.shared[-1] if lease.shared else None
        key = self._key(tokens, len(lease.shared), lease.salt)
        node = self.tree.child(parent, key) or self.tree.add(parent, key, len(self._groups))
        for group in self._paged:
            group.share(lease, node)
        lease.shared.append(node)

    def announce(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Tell the journal of the lease's new nodes. With recurrent layers, only those up to a snapshot count."""
        if self._journal is None:
            return
        end = min(
            (group.resumable(lease.shared, len(lease.shared)) for group in self._states), default=len(lease.shared)
        )
        first = end
        while first and lease.shared[first - 1] not in self._journal:
            first -= 1
        for index, node in enumerate(lease.shared[first:end], first):
            self._journal.stored(node, node.parent, self._keys.page_key(tokens, index, self._page_size), lease.salt)

    def make_room(self, group: Allocator) -> None:
        """Evict one of the group's pages, unless one is free."""
        if group.free:
            return
        node = group.next_to_evict()
        if group.sparse:  # the node stays: a longer prefix may not need this page
            group.evict(node)
            self.prune(node)
        else:
            self._evict(node)
            self.prune(node.parent)

    def prune(self, node: Node | None) -> None:
        """From this node up, evict the leaves from which no request could resume.

        Then tell the journal to remove the nodes that stay in the tree, but have no snapshot at or below them.
        """
        while node and not node.children and self._full.is_evictable(node):
            if all(group.resumes_after(node) for group in self._sparse):
                return
            self._evict(node)
            node = node.parent
        while node and self._journal and node in self._journal and not self._leads_to_snapshot(node, self._journal):
            self._journal.removed(node)
            node = node.parent

    def flush(self) -> None:
        """Empty the tree. No lease may be open."""
        while self._full.evictable:
            self._remove(self._full.next_to_evict())
        if self._journal:
            self._journal.cleared()

    def _leads_to_snapshot(self, node: Node, journal: Journal) -> bool:
        """Whether the node, or one below it, has the states that a hit needs. Without recurrent layers, all have."""
        has_states = all(group.resumes_after(node) for group in self._states)
        return has_states or any(child in journal for child in node.children.values())

    def _key(self, tokens: Sequence[int], index: int, salt: str) -> Hashable:
        key = self._keys.page_key(tokens, index, self._page_size)
        return key if index else (salt, key)

    def _evict(self, leaf: Node) -> None:
        self._remove(leaf)
        self.evictions += 1
        if self._journal and leaf in self._journal:
            self._journal.removed(leaf)

    def _remove(self, leaf: Node) -> None:
        self.tree.remove(leaf)
        for group in self._groups:
            group.evict(leaf)
