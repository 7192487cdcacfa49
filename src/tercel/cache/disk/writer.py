"""Writes cached pages to the folder, on a thread of its own."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tercel.backends.base import Halves
from tercel.cache.disk.folder import CacheFolder
from tercel.cache.disk.names import PageNames
from tercel.cache.page_bytes import Pages
from tercel.cache.radix import CachedPage

logger = logging.getLogger("tercel")

_MOST_COPIED_BYTES = 256 * 2**20
_SECONDS_BETWEEN_WARNINGS = 600.0


@dataclass(eq=False, slots=True)
class Write:
    page: CachedPage
    group: int
    stamp: int
    copy: Halves | None = None  # the page's bytes, once they are out of the pool


class Writer:
    """A queue of pages to write. They wait in the pool, unlocked, so a slow disk takes no room from requests.

    A page that is evicted before its turn is copied aside, or dropped if the copies would exceed `_MOST_COPIED_BYTES`.
    """

    def __init__(self, folder: CacheFolder, names: PageNames, pages: Pages) -> None:
        self.dropped = 0
        self._folder = folder
        self._names = names
        self._pages = pages
        self._changed = threading.Condition()  # never held during disk I/O
        self._queue: OrderedDict[CachedPage, Write] = OrderedDict()  # a write stays here until it is done
        self._copied_bytes = 0
        self._clears = 0  # asked for, and not finished
        self._closed = False
        self._warned_at = -math.inf
        self._thread = threading.Thread(target=self._run, name="tercel-disk-writer", daemon=True)
        self._thread.start()

    @property
    def pending(self) -> int:
        return len(self._queue) + self._clears

    @property
    def clearing(self) -> bool:
        return self._clears > 0

    def add(self, writes: Iterable[Write]) -> None:
        with self._changed:
            for write in writes:
                waiting = self._queue.setdefault(write.page, write)
                waiting.stamp = max(waiting.stamp, write.stamp)
                self._queue.move_to_end(write.page)  # behind its text's earlier pages, which it could evict otherwise
            self._changed.notify()

    def rescue(self, page: CachedPage) -> None:
        """Copy a queued page out of the pool, or drop its write. Call this before the page's memory is reused."""
        with self._changed:
            write = self._queue.get(page)
            if write is None or write.copy is not None:
                return
            if page.on_disk or self._copied_bytes + self._pages.bytes_of(write.group) > _MOST_COPIED_BYTES:
                self.dropped += not page.on_disk
                self._forget(write)
            else:
                self._hold(write, self._pages.export_page(write.group, page.number))

    def clear(self) -> None:
        """Drop the queued writes, and have the thread delete this engine's files."""
        with self._changed:
            self._queue.clear()
            self._copied_bytes = 0
            self._clears += 1
            self._changed.notify()

    def close(self, timeout: float) -> None:
        """Finish the queued writes, or give up after `timeout` seconds."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(timeout)
        with self._changed:
            self._queue.clear()

    def _run(self) -> None:
        self._attempt(self._folder.tidy)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.pending or self._closed)
                write = None if self._clears else next(iter(self._queue.values()), None)
            if write:
                self._serve(write)
            elif self._clears:
                self._attempt(lambda: self._folder.clear(self._names.prefix))
                with self._changed:
                    self._clears -= 1
            else:
                return

    def _serve(self, write: Write) -> None:
        stamp = write.stamp
        succeeded = self._attempt(lambda: self._save(write, stamp))
        with self._changed:
            self.dropped += not succeeded
            if self._queue.get(write.page) is write and write.stamp == stamp:  # a newer stamp needs another turn
                self._forget(write)

    def _save(self, write: Write, stamp: int) -> None:
        page = write.page
        name = self._names.file(page.node.digest, write.group)
        # A page that was computed replaces its file, which may be damaged.
        if page.on_disk and self._folder.renew(name, stamp):
            return
        page.on_disk = False
        if (data := self._bytes_of(write)) is not None:
            page.on_disk = self._folder.write(name, data, stamp)

    def _bytes_of(self, write: Write) -> Halves | None:
        """The page's bytes, or None if its write has been dropped.

        The copy is made without the lock, so that the engine never waits for it. If the page was evicted meanwhile,
        that copy may be corrupt, and is discarded.
        """
        if write.copy is None:
            data = self._pages.export_page(write.group, write.page.number)
            with self._changed:
                if self._queue.get(write.page) is write and write.copy is None:
                    self._hold(write, data)
        return write.copy

    def _hold(self, write: Write, data: Halves) -> None:
        write.copy = data
        self._copied_bytes += data.nbytes

    def _forget(self, write: Write) -> None:
        del self._queue[write.page]
        if write.copy is not None:
            self._copied_bytes -= write.copy.nbytes

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except OSError as error:
            if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                logger.warning("The prompt cache cannot write to %s: %s", self._folder.path, error)
            return False
        return True
