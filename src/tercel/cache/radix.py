"""The radix tree: a prefix tree whose nodes each stand for one page of tokens, so that none is ever split."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class CachedPage:
    """One cache group's page in a node. In a recurrent group, it is a snapshot of the state after the node's tokens."""

    number: int
    node: "Node"
    written: bool  # false while a lazy group's model has yet to read these tokens
    locks: int = 1
    worth: int = 0  # of a snapshot; this and `expiry` are explained in `StateAllocator`
    expiry: float = 0
    prompt_tail: tuple[int, ...] = ()  # of a `Worth.HEADER` snapshot: the prompt's tokens after the snapshot
    on_disk: bool = False  # it has been written to --prompt-cache-dir, or read from there


@dataclass(eq=False, slots=True)
class Node:
    key: Hashable
    parent: "Node | None"
    pages: list[CachedPage | None]  # by cache group; only a window group or a recurrent group may have none
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    forked: bool = False  # it has had two children at once
    digest: bytes = b""  # with --prompt-cache-dir: the hash in the names of its pages' files


class RadixTree:
    def __init__(self) -> None:
        self._roots: dict[Hashable, Node] = {}

    def match(self, keys: Iterable[Hashable]) -> list[Node]:
        """The longest path from the root that follows these keys."""
        path = []
        children = self._roots
        for key in keys:
            node = children.get(key)
            if node is None:
                break
            path.append(node)
            children = node.children
        return path

    def child(self, parent: Node | None, key: Hashable) -> Node | None:
        return self._children(parent).get(key)

    def add(self, parent: Node | None, key: Hashable, groups: int) -> Node:
        """Add a node that has no pages yet."""
        node = Node(key, parent, [None] * groups)
        if parent and parent.children:
            parent.forked = True
        self._children(parent)[key] = node
        return node

    def remove(self, leaf: Node) -> None:
        del self._children(leaf.parent)[leaf.key]

    def _children(self, parent: Node | None) -> dict[Hashable, Node]:
        return parent.children if parent else self._roots

    def __iter__(self) -> Iterator[Node]:
        pending = list(self._roots.values())
        while pending:
            node = pending.pop()
            pending += node.children.values()
            yield node
