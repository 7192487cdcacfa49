"""Searches the folder and reads its files into the pool, on other threads than the engine's."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

from tercel.cache.disk.folder import CacheFolder
from tercel.cache.page_bytes import Pages

logger = logging.getLogger("tercel")

# Several threads share a read, since most of its time goes to waiting for the disk and to the pool's first page faults.
_THREADS_PER_READ = 4
_READS_AT_ONCE = 2  # so that a short prompt does not wait behind a long one
_SILENT_SECONDS = 10.0  # after which the disk counts as stalled

Result = TypeVar("Result")


class Part(NamedTuple):
    """A file, and the pool's page that it is read into."""

    name: str
    group: int
    number: int


class Read:
    """One request's read of pages into the pool. Each page is a list of parts. Threads take the pages in order."""

    def __init__(self, pages: Iterable[list[Part]]) -> None:
        self.threads: list[Future[None]] = []
        self.arrived: set[int] = set()
        self.failed = False
        self._pages = enumerate(pages)
        self._stopped = False
        self._copying = 0
        self._changed = threading.Condition()  # never held while waiting for the disk

    @property
    def done(self) -> bool:
        if not all(thread.done() for thread in self.threads):
            return False
        for thread in self.threads:
            thread.result()  # raises what the thread did not expect
        return True

    def stop(self) -> int:
        """Stop the read, and return how many leading pages have arrived whole. No page is touched after this."""
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._copying)
        return next(index for index in itertools.count() if index not in self.arrived)

    def take(self) -> tuple[int, list[Part]] | None:
        with self._changed:
            return None if self._stopped or self.failed else next(self._pages, None)

    def copy(self, into_pool: Callable[[], None]) -> bool:
        """Run the copy, unless the read has been stopped."""
        with self._changed:
            if self._stopped:
                return False
            self._copying += 1
        try:
            into_pool()
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify()
        return True


class Reader:
    def __init__(self, folder: CacheFolder, pages: Pages) -> None:
        self._folder = folder
        self._pages = pages
        self._searches = ThreadPoolExecutor(1, "tercel-disk-search")
        self._reads = ThreadPoolExecutor(_THREADS_PER_READ * _READS_AT_ONCE, "tercel-disk-reader")
        self._ended = threading.Event()
        self._waiting_since: dict[int, float] = {}  # by thread, while it is in a call to the disk

    @property
    def stalled(self) -> bool:
        now = time.monotonic()
        return any(now - since > _SILENT_SECONDS for since in list(self._waiting_since.values()))

    def has(self, name: str) -> bool:
        """Whether the file exists. The `work` of a search calls this, so that a stalled disk is noticed."""
        return self._timed(lambda: self._folder.has(name))

    def search(self, work: Callable[[], Result]) -> Future[Result]:
        return self._announced(self._searches.submit(work))

    def read(self, pages: Iterable[list[Part]]) -> Read:
        """Read each page's files, up to the first that fails."""
        read = Read(pages)
        read.threads += [self._announced(self._reads.submit(self._read, read)) for _ in range(_THREADS_PER_READ)]
        return read

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds`, and return early if a search or a read has ended since the last call."""
        self._ended.wait(seconds)
        self._ended.clear()

    def close(self) -> None:
        for threads in (self._searches, self._reads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _announced(self, future: Future[Result]) -> Future[Result]:
        future.add_done_callback(lambda _: self._ended.set())
        return future

    def _read(self, read: Read) -> None:
        buffer_of = cache(self._pages.empty_page)
        try:
            for index, parts in iter(read.take, None):
                for name, group, number in parts:
                    self._timed(partial(self._folder.read, name, buffer_of(group)))
                    if not read.copy(partial(self._pages.import_page, group, number, buffer_of(group))):
                        return
                read.arrived.add(index)
        except OSError as error:
            read.failed = True
            if not isinstance(error, FileNotFoundError):  # which only means that it was evicted after the search
                logger.warning("Part of a prompt is computed again, because the prompt cache failed: %s", error)

    def _timed(self, call: Callable[[], Result]) -> Result:
        thread = threading.get_ident()
        self._waiting_since[thread] = time.monotonic()
        try:
            return call()
        finally:
            del self._waiting_since[thread]
