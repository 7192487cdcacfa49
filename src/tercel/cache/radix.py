"""A prefix tree with one page in each node, with locks and least-recently-used eviction."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    page: int
    key: Hashable
    siblings: dict[Hashable, "Node"]  # the parent's `children`
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    locks: int = 1
    has_draft_kv: bool = False


class RadixTree:
    """A holder locks a whole path from the root, and unlocks it from the leaf up.

    So a node becomes evictable only after all its descendants, and the oldest evictable node is always a leaf.
    """

    def __init__(self) -> None:
        self._roots: dict[Hashable, Node] = {}
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    def lock_child(self, parent: Node | None, key: Hashable) -> Node | None:
        node = (parent.children if parent else self._roots).get(key)
        if node is not None:
            node.locks += 1
            self._evictable.pop(node, None)
        return node

    def add_locked_child(self, parent: Node | None, key: Hashable, page: int) -> Node:
        siblings = parent.children if parent else self._roots
        node = siblings[key] = Node(page, key, siblings)
        return node

    def unlock(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.locks -= 1
            if node.locks == 0:
                self._evictable[node] = None

    def evict(self) -> int:
        node, _ = self._evictable.popitem(last=False)
        del node.siblings[node.key]
        return node.page

    def __iter__(self) -> Iterator[Node]:
        pending = list(self._roots.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node
