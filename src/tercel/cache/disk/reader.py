"""Searches the folder and reads its files into the pool, on other threads than the engine's."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from tercel.backends.base import KV_BYTES
from tercel.cache.disk.folder import CacheFolder
from tercel.cache.page_bytes import Pages

logger = logging.getLogger("tercel")

_READ_THREADS = 4  # so that a short prompt does not wait behind a long one
_SILENT_SECONDS = 10.0  # after which the disk counts as stalled

Result = TypeVar("Result")


class Part(NamedTuple):
    """A file, and the pool's page that it is read into."""

    name: str
    group: int
    number: int


class Read:
    """Pages on their way into the pool."""

    def __init__(self) -> None:
        self.moved = 0
        self.stopped = False
        self.copying = threading.Lock()  # held for one file's copy, never while waiting for the disk

    def stop(self) -> int:
        """Return how many leading pages have arrived whole. No page is touched after this."""
        with self.copying:
            self.stopped = True
            return self.moved


class Reader:
    def __init__(self, folder: CacheFolder, pages: Pages) -> None:
        self._folder = folder
        self._pages = pages
        self._searches = ThreadPoolExecutor(1, "tercel-disk-search")
        self._reads = ThreadPoolExecutor(_READ_THREADS, "tercel-disk-reader")
        self._ended = threading.Event()
        self._waiting_since: dict[int, float] = {}  # by thread, while it is in a call to the disk

    @property
    def stalled(self) -> bool:
        now = time.monotonic()
        return any(now - since > _SILENT_SECONDS for since in list(self._waiting_since.values()))

    def has(self, name: str) -> bool:
        """For the `work` of a search."""
        return self._timed(lambda: self._folder.has(name))

    def search(self, work: Callable[[], Result]) -> Future[Result]:
        return self._announced(self._searches.submit(work))

    def read(self, read: Read, pages: Iterable[list[Part]]) -> Future[None]:
        """Read each page's files, in order, up to the first that fails."""
        return self._announced(self._reads.submit(self._read, read, pages))

    def wait(self, seconds: float) -> None:
        """Return early if a search or a read has ended since the last call."""
        self._ended.wait(seconds)
        self._ended.clear()

    def close(self) -> None:
        for threads in (self._searches, self._reads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _announced(self, future: Future[Result]) -> Future[Result]:
        future.add_done_callback(lambda _: self._ended.set())
        return future

    def _read(self, read: Read, pages: Iterable[list[Part]]) -> None:
        buffer_of = cache(lambda group: np.empty(self._pages.bytes_of(group) // KV_BYTES, np.uint16))
        try:
            for parts in pages:
                for name, group, number in parts:
                    data = buffer_of(group)
                    self._timed(partial(self._folder.read, name, data))
                    with read.copying:
                        if read.stopped:
                            return
                        self._pages.import_page(group, number, data)
                read.moved += 1
        except FileNotFoundError:
            pass  # it was evicted after the search
        except OSError as error:
            logger.warning("Part of a prompt is computed again, because the prompt cache failed: %s", error)

    def _timed(self, call: Callable[[], Result]) -> Result:
        thread = threading.get_ident()
        self._waiting_since[thread] = time.monotonic()
        try:
            return call()
        finally:
            del self._waiting_since[thread]
