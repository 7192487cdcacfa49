"""Chooses which of the pool's pages go to disk, and when."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tercel.cache.allocator import Allocator
from tercel.cache.disk.names import PageNames
from tercel.cache.disk.writer import Write, Writer
from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool
from tercel.cache.radix import CachedPage
from tercel.cache.resume_points import resume_points

# Each page's stamp is this much older than that of the page before it, so a text is evicted from its end.
_NANOSECONDS_PER_PAGE = 1000


def pages_of_latest_text(stamps: set[int]) -> int:
    """How many pages the most recently used text has, judged by the stamps of the folder's files."""
    first = max(stamps, default=0)
    return next(page for page in itertools.count() if first - page * _NANOSECONDS_PER_PAGE not in stamps)


@dataclass(slots=True)
class _Text:
    """How much of one lease's text has been passed to the writer."""

    stamp: int  # of the first page's files
    resume_pages: set[int]  # the windows before these pages are saved
    named: int = 0  # leading nodes that have their digests
    offered: dict[int, int] = field(default_factory=dict)  # by group: leading nodes that the writer has been shown


class Keeper:
    """A `PoolWatcher` that writes through: a page goes to the writer as soon as it is cached.

    So little is unsaved when a page is evicted or the process is killed. Windows and snapshots are saved only where a
    later request is likely to resume.
    """

    def __init__(self, pool: PagePool, groups: Sequence[Allocator], names: PageNames, writer: Writer) -> None:
        self._pool = pool
        self._groups = groups
        self._names = names
        self._writer = writer
        self._texts: dict[Lease, _Text] = {}

    def committed(self, lease: Lease, tokens: Sequence[int]) -> None:
        text = self._texts.get(lease)
        if text is None:
            text = self._texts[lease] = _Text(time.time_ns(), self._likely_resume_pages(lease))
        for index in range(text.named, len(lease.shared)):
            node = lease.shared[index]
            if not node.digest:
                parent = node.parent.digest if node.parent else self._names.root(lease.salt)
                node.digest = self._names.digest(parent, tokens, index)
        text.named = len(lease.shared)
        self._offer(lease, text)

    def closing(self, lease: Lease) -> None:
        """Offer the whole text again, to save its last window or snapshot, and any file that was dropped or deleted."""
        if text := self._texts.pop(lease, None):
            end = len(lease.shared)
            # If the text ends at a page's edge, the same tokens would resume one page earlier.
            self._offer(lease, _Text(time.time_ns(), text.resume_pages | {end - 1, end}))

    def evicting(self, page: CachedPage) -> None:
        self._writer.rescue(page)

    def _likely_resume_pages(self, lease: Lease) -> set[int]:
        length = lease.prompt_length
        return set(resume_points([], 0, length - 1, length, self._pool.whole_pages))

    def _offer(self, lease: Lease, text: _Text) -> None:
        writes = []
        for group in self._groups:
            end = len(lease.shared)
            if group.lazy:
                end = min(end, lease.written([group.index]) // lease.page_size)
            for index in range(text.offered.get(group.index, 0), end):
                page = lease.shared[index].pages[group.index]
                if page and page.written and self._is_wanted(group, page, index, text.resume_pages, lease):
                    page.on_disk |= index in lease.tables[group.index].from_disk
                    writes.append(Write(page, group.index, text.stamp - index * _NANOSECONDS_PER_PAGE))
            text.offered[group.index] = end
        if writes:
            self._writer.add(sorted(writes, key=lambda write: -write.stamp))

    def _is_wanted(self, group: Allocator, page: CachedPage, index: int, ends: Iterable[int], lease: Lease) -> bool:
        if group.window:
            return any(group.first_needed(end) <= index < end for end in (*ends, *lease.resume_pages))
        return page.worth > 0 if group.recurrent else True
