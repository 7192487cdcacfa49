"""The files of the prompt cache, within a size limit that holds across processes.

A file has one cache group's page: a header with a checksum, and then the page's bytes. It appears under its name only
when it is whole. Nothing is synced, since a file that a power cut has torn fails its checksum.

A file's modification time is its *stamp*, and the file with the oldest is deleted first. Whoever adds or evicts files
holds a lock on the *ledger*, a file that has their total size. A killed process can only leave that total too high,
and the next count of the files corrects it. Reading takes no lock.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from tercel.backends.base import Halves
from tercel.cache.disk.privacy import FORMAT_VERSION, make_private

_MAGIC = b"TERCELKV" + struct.pack("<Q", FORMAT_VERSION)
_HEADER_BYTES = len(_MAGIC) + 16
_TOTAL = struct.Struct("<Q")
_SUFFIX = ".kv"
_BLOCK_BYTES = 4096
_VICTIMS_PER_COUNT = 4096
# This much of the file system, or this share of a small one, is left free for others.
_SPARE_BYTES = 10**9
_SPARE_SHARE = 0.05


class DamagedFile(OSError):
    """A file that does not hold what was written under its name."""


class CacheFolder:
    """Reads, writes and evicts the folder's files. Its methods may raise `OSError`.

    Any thread may call `has`, `read` and `stamps`. The other methods must all be called from one thread.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.used = 0  # bytes, when the ledger was last held
        self._limit = limit
        self._unfinished = path / "unfinished"
        self._victims: list[tuple[int, str]] = []  # stamps and names from the last count, the oldest last

    def has(self, name: str) -> bool:
        return os.path.isfile(self._file(name))

    def read(self, name: str, out: Halves) -> None:
        """Fill `out` with the file's page. A damaged file is deleted, so that it spoils one request only."""
        with open(self._file(name), "rb") as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            header = file.read(_HEADER_BYTES)
            is_whole = file.readinto(out.data) == out.nbytes
        if not (is_ours and is_whole and header == _header(name, out)):
            os.unlink(self._file(name))
            raise DamagedFile(f"{self._file(name)} was damaged, and has been deleted")

    def stamps(self, prefix: str) -> set[int]:
        """The stamps of the files whose names start with `prefix`."""
        return {_stamp_of(status) for name, status in self._files() if name.startswith(prefix)}

    def renew(self, name: str, stamp: int) -> bool:
        """Raise the file's stamp to this one. Returns False if there is no such file."""
        try:
            if _stamp_of(os.stat(self._file(name))) < stamp:
                os.utime(self._file(name), ns=(stamp, stamp))
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, data: Halves, stamp: int) -> bool:
        """Add or replace a file. Returns False if only files with later stamps could make room for it."""
        size = _on_disk(_HEADER_BYTES + data.nbytes)
        if size > self._limit:
            return False
        with self._ledger() as ledger:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._file(name))
                stamp = max(stamp, _stamp_of(status))
                self._delete(name, status)
            if not self._make_room(size, stamp):
                return False
            os.pwrite(ledger, _TOTAL.pack(self.used + size), 0)
            self._create(name, data, stamp)
            self.used += size
        return True

    def tidy(self) -> None:
        """Delete a killed process's unfinished file, and evict down to the limit, which may have been higher before."""
        with self._ledger():
            self._unfinished.unlink(missing_ok=True)
            self._count()
            while self.used > self._limit and self._evict_oldest(before=time.time_ns()):
                pass

    def clear(self, prefix: str) -> None:
        """Delete the files whose names start with this."""
        with self._ledger():
            self._unfinished.unlink(missing_ok=True)
            for name, status in self._files():
                if name.startswith(prefix):
                    self._delete(name, status)
            self._count()

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """Lock the ledger, and keep its total in `used` meanwhile."""
        make_private(self.path)  # the user may have deleted the folder
        ledger = _open_private(f"{self.path}/ledger", os.O_RDWR | os.O_CREAT)
        with os.fdopen(ledger):  # closing it ends the lock
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                (self.used,) = _TOTAL.unpack(os.pread(ledger, _TOTAL.size, 0))
            except struct.error:
                self._count()
            try:
                yield ledger
            finally:
                os.pwrite(ledger, _TOTAL.pack(max(self.used, 0)), 0)

    def _create(self, name: str, data: Halves, stamp: int) -> None:
        self._unfinished.unlink(missing_ok=True)
        try:
            with open(self._unfinished, "xb", opener=_open_private) as file:
                file.write(_header(name, data))
                file.write(data.data)
            os.utime(self._unfinished, ns=(stamp, stamp))
            os.rename(self._unfinished, self._file(name))
        except OSError:
            self._unfinished.unlink(missing_ok=True)
            raise

    def _make_room(self, size: int, stamp: int) -> bool:
        disk = shutil.disk_usage(self.path)
        spare = min(_SPARE_BYTES, _SPARE_SHARE * disk.total)
        most = min(self._limit, self.used + disk.free - spare)
        while self.used + size > most and self._evict_oldest(before=stamp):
            pass
        if self.used + size > most and most < self._limit:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        return self.used + size <= most

    def _evict_oldest(self, before: int) -> bool:
        """Delete the oldest file, or list the oldest files anew if the list is used up.

        Returns False if the folder is empty, or if its oldest file's stamp is not earlier than `before`.
        """
        while self._victims:
            stamp, name = self._victims[-1]
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._file(name))
                if _stamp_of(status) <= stamp:  # else it has been used since the count
                    if stamp >= before:
                        return False
                    self._delete(name, status)
                    return True
            self._victims.pop()
        self._count()
        return bool(self._victims)

    def _delete(self, name: str, status: os.stat_result) -> None:
        os.unlink(self._file(name))
        self.used -= _on_disk(status.st_size)

    def _count(self) -> None:
        """Add up the files' sizes, and note the oldest files."""
        total = 0
        stamps = []
        for name, status in self._files():
            total += _on_disk(status.st_size)
            stamps.append((_stamp_of(status), name))
        self.used = total
        self._victims = heapq.nsmallest(_VICTIMS_PER_COUNT, stamps)[::-1]

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.name.endswith(_SUFFIX) and entry.is_file():
                    with contextlib.suppress(FileNotFoundError):  # a reader has found it damaged
                        yield entry.name.removesuffix(_SUFFIX), entry.stat()

    def _file(self, name: str) -> str:
        return f"{self.path}/{name}{_SUFFIX}"


def _header(name: str, data: Halves) -> bytes:
    """A file's header. The checksum covers the name too, so that a file cannot pass for another."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(data.data)
    return _MAGIC + checksum.digest()


def _stamp_of(status: os.stat_result) -> int:
    """A file's stamp. A file from the future, after the clock was set back, counts as the oldest."""
    return status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
