"""Which prefixes one cache holds, under Dynamo's block hashes."""

import struct
from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tercel.cache.keys import BIGRAM, KeyScheme

_SEED = 1337
_pack_pair = struct.Struct("<QQ").pack


class Layout(NamedTuple):
    """How a cache cuts a prompt into blocks. Caches with equal layouts hash a prompt alike."""

    keys: KeyScheme
    page_size: int

    def __str__(self) -> str:
        return f"{'bigram' if self.keys == BIGRAM else 'plain'} keys in blocks of {self.page_size}"


def local_hashes(tokens: Sequence[int], layout: Layout, salt: str = "", lora: str = "") -> list[int]:
    """A hash for each whole block, of that block's tokens alone."""
    seed = _SEED + sum(xxh3_64_intdigest(name.encode(), kind) for kind, name in enumerate((lora, salt)) if name)
    seed %= 2**64
    data = struct.pack(f"<{len(tokens)}I", *tokens)
    stride = 4 * layout.page_size
    width = 4 * layout.keys.key_length(layout.page_size)
    end = stride * layout.keys.whole_pages(len(tokens), layout.page_size)
    return [xxh3_64_intdigest(data[start : start + width], seed) for start in range(0, end, stride)]


def chain(blocks: Iterable[int], parent: int | None = None) -> list[int]:
    """Turn local hashes into chained ones, each of which covers its block and all the blocks before it."""
    hashes = []
    for block in blocks:
        parent = block if parent is None else xxh3_64_intdigest(_pack_pair(parent, block), _SEED)
        hashes.append(parent)
    return hashes


def blocks_held(held: Container[int], deepest_first: Sequence[int]) -> int:
    """How many of a prompt's blocks are held. A cache that has a block has all before it, so this can bisect."""
    return len(deepest_first) - bisect_left(deepest_first, True, key=held.__contains__)


class PrefixIndex:
    """The hashes of the blocks in one cache.

    Each cache has its own index, so that caches of different layouts mix, and clearing one costs the others nothing.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.hashes: set[int] = set()
        self._by_id: dict[int | bytes, int] = {}  # by the worker's id for a block, our chained hash

    def store(self, ids: Sequence[int | bytes], parent_id: int | bytes | None, blocks: Sequence[int]) -> bool:
        """Add blocks, given by their local hashes. Returns False if their parent is unknown."""
        if parent_id is not None and parent_id not in self._by_id:
            return False
        hashes = chain(blocks, None if parent_id is None else self._by_id[parent_id])
        self._by_id.update(zip(ids, hashes, strict=True))
        self.hashes.update(hashes)
        return True

    def remove(self, ids: Iterable[int | bytes]) -> None:
        self.hashes.difference_update([self._by_id.pop(block) for block in ids if block in self._by_id])

    def clear(self) -> None:
        self.hashes.clear()
        self._by_id.clear()
