"""A prompt's pages in all cache groups, as the bytes that go to a peer or to disk."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from tercel.backends.base import KV_BYTES, Halves
from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool
from tercel.cache.store import CacheStore

# One page of tokens: its number in each cache group, or None where the lease holds none of that group.
Page: TypeAlias = tuple[int | None, ...]


class Pages:
    """Reads and writes pages in the stores of the target and of its draft."""

    def __init__(self, pool: PagePool, stores: Sequence[CacheStore]) -> None:
        self._pool = pool
        self._stores = {group: store for store in stores for group in store.groups}
        self.groups = self._stores.keys()  # without the empty full group that `PoolShape` may add
        self._values = {  # by group, the 16-bit values in one page
            group: store.shape.groups[group].bytes_per_page(pool.page_size) // KV_BYTES
            for group, store in self._stores.items()
        }
        # The values in one page of all KV groups. Recurrent states are left out, since only the last page has them.
        self.kv_values = sum(values for group, values in self._values.items() if not pool.groups[group].recurrent)

    def of(self, lease: Lease, end: int) -> list[Page]:
        """The lease's first `end` pages."""
        return list(zip(*(group.numbers(lease, end) for group in self._pool.groups), strict=True))

    def needed(self, pages: Sequence[Page], first: int, end: int) -> list[Page] | None:
        """The pages from `first` to `end`, each with only the groups that a peer needs to resume at `end`.

        Returns None if `pages` lack something that the peer needs.
        """
        if end > len(pages):
            return None
        oldest = [group.first_needed(end) for group in self._pool.groups]
        needed = []
        for index in range(first, end):
            numbers = list(zip(pages[index], oldest, strict=True))
            if any(number is None and index >= start for number, start in numbers):
                return None
            needed.append(tuple(number if index >= start else None for number, start in numbers))
        return needed

    def values(self, pages: Sequence[Page]) -> int:
        """How many values these pages hold."""
        return sum(values for page in pages for group, values in self._values.items() if page[group] is not None)

    def bytes_of(self, group: int) -> int:
        """The size of one of the group's pages."""
        return self._values[group] * KV_BYTES

    def empty_page(self, group: int) -> Halves:
        return np.empty(self._values[group], np.uint16)

    def export_page(self, group: int, number: int) -> Halves:
        data = self.empty_page(group)
        self._stores[group].export_pages(group, [number], data)
        return data

    def import_page(self, group: int, number: int, data: Halves) -> None:
        self._stores[group].import_pages(group, [number], data)

    def read(self, pages: Sequence[Page], out: Halves) -> None:
        for group, numbers, part in self._parts(pages, out):
            self._stores[group].export_pages(group, numbers, part)

    def write(self, pages: Sequence[Page], data: Halves) -> None:
        for group, numbers, part in self._parts(pages, data):
            self._stores[group].import_pages(group, numbers, part)

    def _parts(self, pages: Sequence[Page], data: Halves) -> Iterator[tuple[int, list[int], Halves]]:
        """Each group, its page numbers, and its part of the data."""
        for group, values in self._values.items():
            numbers = [number for page in pages if (number := page[group]) is not None]
            size = len(numbers) * values
            if size:
                yield group, numbers, data[:size]
            data = data[size:]
