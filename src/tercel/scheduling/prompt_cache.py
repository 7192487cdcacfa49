"""The prompt cache on disk, as the scheduler sees it: a sequence looks there for what follows its cache hit."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from tercel.cache.allocator import Allocator
from tercel.cache.disk.folder import CacheFolder
from tercel.cache.disk.keeper import Keeper, pages_of_latest_text
from tercel.cache.disk.names import PageNames
from tercel.cache.disk.privacy import locate_folder
from tercel.cache.disk.reader import Part, Read, Reader
from tercel.cache.disk.search import Search
from tercel.cache.disk.writer import Writer
from tercel.cache.lease import Lease
from tercel.cache.page_bytes import Pages
from tercel.cache.pool import PagePool
from tercel.cache.resume_points import Worth
from tercel.cache.store import CacheStore
from tercel.core.info import EngineInfo
from tercel.scheduling.connector import accept_pages, start_over
from tercel.scheduling.sequence import SequenceState

logger = logging.getLogger("tercel")

_SECONDS_TO_FINISH_WRITES = 10.0


class _Restore:
    """One sequence's fetch: first a search of the folder, and then a read of what that found."""

    def __init__(
        self, seq: SequenceState, pool: PagePool, groups: Sequence[Allocator], reader: Reader, search: Search
    ) -> None:
        self.seq = seq
        self._pool = pool
        self._groups = groups
        self._reader = reader
        self._search = search
        self._found = reader.search(lambda: search.run(groups))
        self._ends: dict[int, int] = {}
        self._read: Read | None = None

    def advance(self) -> None:
        if self._read is None:
            if self._found.done():
                self._start_read()
        elif self._read.done:
            self.end()

    def end(self) -> None:
        seq = self.seq
        seq.fetch = None
        if self._read is None:
            self._found.cancel()
            return
        arrived = self._read.stop()
        for group in self._groups:
            seq.lease.tables[group.index].from_disk = self._indices(group, self._search.first + arrived)
        tokens = accept_pages(seq, self._pool, self._ends, arrived)
        if not seq.retractions:
            seq.cached_tokens = seq.computed
            seq.disk_tokens = tokens

    def _start_read(self) -> None:
        seq = self.seq
        matched, end, self._ends = self._found.result()
        if matched > end:  # the prompt branches off a text on disk, so keep a window or a snapshot at the branch
            seq.lease.resume_pages.setdefault(matched, Worth.FORK)
        if end == self._search.first:
            seq.fetch = None
        elif self._pool.prepare_to_receive(seq.lease, end, self._ends):
            seq.lease.resume_pages.setdefault(end, Worth.TEXT_END)
            numbers = {group: group.numbers(seq.lease, end) for group in self._groups}
            self._read = self._reader.read(self._parts(numbers, end))
        else:
            seq.fetch = None
            start_over(seq, self._pool)

    def _indices(self, group: Allocator, limit: int) -> range:
        """The pages before `limit` for which the group's files are read."""
        end = self._ends[group.index]
        return range(max(group.first_needed(end), self._search.first), min(end, limit))

    def _parts(self, numbers: dict[Allocator, list[int | None]], end: int) -> Iterator[list[Part]]:
        """Yield the files to read for each page. This runs on the reader's threads."""
        for index in range(self._search.first, end):
            yield [
                Part(self._search.file(index, group.index), group.index, number)
                for group in self._groups
                if index in self._indices(group, end) and (number := numbers[group][index]) is not None
            ]


class PromptCache:
    """The `KVConnector` of --prompt-cache-dir. No call but `close` waits for the disk."""

    def __init__(self, info: EngineInfo, pool: PagePool, stores: Sequence[CacheStore]) -> None:
        config = info.config
        assert config.prompt_cache_dir
        pages = Pages(pool, stores)
        self._pool = pool
        self._groups = [group for group in pool.groups if group.index in pages.groups]
        self._names = PageNames(info.pairing, pool.keys, pool.page_size)
        self.folder = CacheFolder(locate_folder(config.prompt_cache_dir), round(config.prompt_cache_gb * 1e9))
        self.writer = Writer(self.folder, self._names, pages)
        self._reader = Reader(self.folder, pages)
        self._restores: list[_Restore] = []
        pool.watch(Keeper(pool, self._groups, self._names, self.writer))
        with contextlib.suppress(OSError):  # the writer warns of a folder that fails
            self._touch_pool(pages, pages_of_latest_text(self.folder.stamps(self._names.prefix)))

    @property
    def busy(self) -> bool:
        return bool(self._restores)

    @property
    def held_leases(self) -> list[Lease]:
        return []

    def fetch(self, seq: SequenceState) -> _Restore | None:
        shared = seq.lease.shared
        limit = self._pool.whole_pages(seq.reusable)
        if len(shared) == limit or self.writer.clearing or self._reader.stalled:
            return None
        parent = shared[-1].digest if shared else self._names.root(seq.lease.salt)
        search = Search(self._names, self._reader.has, parent, seq.tokens, len(shared), limit)
        self._restores.append(_Restore(seq, self._pool, self._groups, self._reader, search))
        return self._restores[-1]

    def collect(self) -> None:
        if not self._restores:
            return
        stalled = self._reader.stalled
        if stalled:
            logger.warning("%s does not answer; prompts are computed until it does", self.folder.path)
        for restore in self._restores:
            if restore.seq.fetch is restore:
                if stalled:
                    restore.end()
                else:
                    restore.advance()
        self._restores = [restore for restore in self._restores if restore.seq.fetch is restore]

    def wait(self, seconds: float) -> None:
        self._reader.wait(seconds)

    def close(self) -> None:
        for restore in self._restores:
            if restore.seq.fetch is restore:
                restore.end()
        self._reader.close()
        self.writer.close(_SECONDS_TO_FINISH_WRITES)

    def _touch_pool(self, pages: Pages, count: int) -> None:
        """Write to the pool's first pages, which are free, so that the first read does not wait for their memory.

        In a virtual machine that is given memory only on first use, the page faults take longer than the read.
        """
        for group in self._groups:
            if not group.sparse:
                zeros = np.zeros_like(pages.empty_page(group.index))
                for number in range(min(count, group.size)):
                    pages.import_page(group.index, number, zeros)
