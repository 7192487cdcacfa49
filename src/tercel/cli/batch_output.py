"""A batch's output file. Answers finish in any order, and are written in the order of the input."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from tercel.cli.batch_files import append_whole, json_line, locked, open_to_append, writing
from tercel.cli.batch_journal import Journal
from tercel.core.errors import TercelError
from tercel.protocol.fields import Object


class AnswerFile:
    """Writes answers to a file, which always holds this run's first answers and nothing else.

    Each answer goes to a journal beside the file first, and is copied to the file once all earlier ones are there.
    """

    def __init__(self, path: Path, identity: Object, total: int) -> None:
        self._path = path
        self._backup = path.with_name(f"{path.name}.before-unfinished-run")
        self._total = total
        self._written = 0  # answers
        self._size = 0  # their bytes
        with writing(path), contextlib.ExitStack() as files:
            self._file = files.enter_context(FileIO(path, "a"))
            # The journal and the backup get the file's permissions, so that they keep its answers as private.
            self._permissions = path.stat().st_mode & 0o666 | 0o600
            self._journal = files.enter_context(contextlib.closing(Journal(path, identity, total, self._permissions)))
            self._journal.warn_of_others()
            if not self._continue_file():
                self._back_up()
                self._empty()
            self._files = files.pop_all()
        self.errors = self._journal.errors

    def missing(self) -> list[int]:
        return [index for index in range(self._total) if index not in self._journal]

    def add(self, index: int, answer: Object, error: str | None) -> None:
        self._journal.add(index, answer, error)
        self._catch_up()

    def finish(self) -> None:
        """Complete the file, and drop the journal and the backup once the file is safely on the disk."""
        with writing(self._path):
            if not self._is_untouched():
                self._file = self._files.enter_context(open_to_append(self._path, self._permissions))
                self._empty()
            self._catch_up()
            os.fsync(self._file.fileno())
            self._backup.unlink(missing_ok=True)
            self._journal.path.unlink(missing_ok=True)

    def what_is_kept(self) -> str:
        earlier = f", and its earlier content is in {self._backup.name}" if self._backup.exists() else ""
        return f"{self._journal.what_is_kept()}. {self._path.name} has the first {self._written} answers{earlier}"

    def close(self) -> None:
        self._files.close()

    def _continue_file(self) -> bool:
        """Count the journal's answers that the file already has. Return False if the file holds anything else."""
        with self._path.open("rb") as file:
            while self._written in self._journal:
                expected = self._line(self._written)
                found = file.read(len(expected))
                if found != expected:
                    if not expected.startswith(found):
                        return False
                    self._file.truncate(self._size)  # a kill may have cut its last line short
                    return True
                self._size += len(expected)
                self._written += 1
            return not file.read(1)

    def _back_up(self) -> None:
        """Copy the file before it is emptied, since it may hold a finished run's answers.

        The file is not renamed, because open readers and hard links would then follow the backup.
        """
        if self._backup.exists():  # no run has finished since that backup, so the file has only journalled answers
            return
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            partial.touch(self._permissions)
            shutil.copyfile(self._path, partial)
            partial.rename(self._backup)
        finally:
            partial.unlink(missing_ok=True)

    def _empty(self) -> None:
        self._file.truncate(0)
        self._written = 0
        self._size = 0

    def _catch_up(self) -> None:
        """Copy answers from the journal to the file, up to the first one that is missing."""
        while self._written in self._journal:
            with writing(self._path):
                line = self._line(self._written)
                append_whole(self._file, line)
            self._size += len(line)
            self._written += 1

    def _is_untouched(self) -> bool:
        """Whether nobody has deleted, replaced or emptied the file during the run."""
        status = os.fstat(self._file.fileno())
        return self._path.exists() and os.path.samestat(self._path.stat(), status) and status.st_size == self._size

    def _line(self, index: int) -> bytes:
        return json_line(self._journal.answer(index))


@contextlib.contextmanager
def claim_file(output: Path | None) -> Iterator[Path | None]:
    """Lock the output against other runs, and yield its real path. Yield None if it must be written as a stream."""
    if output is None or _is_stream(output):
        yield None
        return
    path = Path(os.path.realpath(output))
    with contextlib.ExitStack() as lock:
        can_add_files = True
        with writing(path):
            path.parent.stat()  # fail for a missing folder, which taking the lock would create
            try:
                lock.enter_context(locked(path))
            except TimeoutError:
                raise TercelError(f"another run is writing to {path}") from None
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS) or not os.access(path, os.W_OK):
                    raise
                can_add_files = False
        yield path if can_add_files else None


def _is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device, or a name such as /dev/stdout for a file that the caller has opened."""
    try:
        status = path.stat()
    except OSError:
        return False
    if path.is_dir():
        raise TercelError(f"--output {path} is a folder")
    if not path.is_file() or path.parent.resolve() == Path("/dev/fd").resolve():
        return True
    standard = [name for name in map(Path, ("/dev/stdout", "/dev/stderr")) if name.exists()]
    return any(os.path.samestat(status, name.stat()) for name in standard)
