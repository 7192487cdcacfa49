"""Finds the longest prefix of a text that the folder can serve."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tercel.cache.allocator import Allocator, common_resume_page
from tercel.cache.disk.names import PageNames


class Found(NamedTuple):
    """The result of a search. Lengths are in pages, from the text's start."""

    matched: int  # how far the folder has the text, if windows and snapshots are left aside
    end: int  # where a request can resume
    ends: dict[int, int]  # by group: `end`, or less for a lazy one


class Search:
    """Looks for the files of the pages from `first` to `limit`.

    `parent` is the digest of the page before `first`, and `has(name)` tells whether a file exists.
    """

    def __init__(
        self, names: PageNames, has: Callable[[str], bool], parent: bytes, tokens: Sequence[int], first: int, limit: int
    ) -> None:
        self.first = first
        self._limit = limit
        self._names = names
        self._has_file = has
        self._tokens = tokens
        self._digests = [parent]

    def file(self, index: int, group: int) -> str:
        """The name of the group's file for one page. Digests are computed as far as they are needed."""
        while (page := self.first + len(self._digests) - 1) <= index:
            self._digests.append(self._names.digest(self._digests[-1], self._tokens, page))
        return self._names.file(self._digests[index - self.first + 1], group)

    def run(self, groups: Sequence[Allocator]) -> Found:
        needed = [group for group in groups if not group.lazy]
        matched = self._first_missing([group for group in needed if not group.sparse], self._limit)
        end = common_resume_page([group for group in needed if group.sparse], self._resumable, matched)
        ends = {group.index: end for group in needed}

        # A lazy draft reads on from wherever its KV ends, and a recurrent one from its last snapshot before that.
        lazy = [group for group in groups if group.lazy]
        drafted = self._first_missing([group for group in lazy if not group.recurrent], end)
        for group in lazy:
            ends[group.index] = self._resumable(group, drafted) if group.recurrent else drafted
        return Found(matched, end, ends)

    def _first_missing(self, groups: Sequence[Allocator], limit: int) -> int:
        """The first page that one of these groups lacks, or `limit` if they have all before it."""
        pages = range(self.first, limit)
        return next((index for index in pages if not all(self._has(index, group) for group in groups)), limit)

    def _resumable(self, group: Allocator, end: int) -> int:
        """The last page edge, up to `end`, at which the group has its window or snapshot."""
        return group.last_resume_page(lambda index: self._has(index, group), self.first, end)

    def _has(self, index: int, group: Allocator) -> bool:
        return self._has_file(self.file(index, group.index))
